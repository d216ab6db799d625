"""The tensors that a worker keeps of its latest steps are transformers' own."""

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from baton import ConfigError
from baton.config import DebugConfig
from tests.support.features import PROMPT, completion
from tests.support.pipeline import worker
from tests.support.serving import Serving

NAMES = ["token_ids", "embeddings", "layers.0", "logits"]


@pytest.mark.parametrize(
    "ranks", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str
)
def test_the_latest_steps_have_the_named_tensors(folder, ranks):
    debug = DebugConfig(debug_tensor_names=NAMES, debug_tensors_max_iterations=2)
    with Serving(folder, mixed=[worker(dtype="float32", debug_config=debug, **ranks)]) as cluster:
        [tokens] = cluster.results(completion(max_tokens=4))[0].output_token_ids
        kept = safetensors.torch.load(cluster.workers["mixed-0"]._gather_debug_tensors())
    assert set(kept) == {f"{step}.{name}" for step in (2, 3) for name in NAMES}
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = oracle(torch.tensor([PROMPT + tokens[:-1]]), output_hidden_states=True)
    assert kept["3.token_ids"].tolist() == tokens[2:3]
    for name, rows in zip(NAMES[1:], [*expected.hidden_states[:2], expected.logits], strict=True):
        torch.testing.assert_close(
            torch.cat([kept[f"{step}.{name}"] for step in (2, 3)]), rows[0, -2:], atol=1e-4, rtol=0
        )


def test_an_unknown_name_is_refused_with_those_that_the_model_has(folder):
    with pytest.raises(
        ConfigError, match=r"has 'layers.2', and the model has token_ids, .* layers.1, logits"
    ):
        Serving(folder, mixed=[worker(debug_config=DebugConfig(debug_tensor_names=["layers.2"]))])


def test_weight_streaming_is_refused_on_a_cpu(folder):
    with pytest.raises(ConfigError, match="gpu_weights_percent needs a GPU"):
        Serving(folder, mixed=[worker(gpu_weights_percent=0.5)])
