"""LoRA and prompt tuning against peft, and their caches. test_features.py has every layout."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton import Adapter, InvalidRequestError, OutputConfig, PromptTable
from baton.config import LoraConfig
from baton.messages import DropLora, RequestCommand
from tests.support.features import PROMPT, by_sequence, completion, lora, prompt_table
from tests.support.models import GEMMA, VOCAB_SIZE, save_tiny_model
from tests.support.pipeline import worker
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


ALL = {"target_modules": "all-linear"}
TUNINGS = {
    "all": peft.LoraConfig(r=16, lora_alpha=8, **ALL),
    "some": peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"], layers_to_transform=[1]),
    "stabilised": peft.LoraConfig(r=40, lora_alpha=2, use_rslora=True, **ALL),
    "patterns": peft.LoraConfig(
        r=4,
        rank_pattern={"q_proj": 18},
        alpha_pattern={"^model.layers.0.mlp.up_proj": 1, "0.self_attn.o_proj": 2},
        **ALL,
    ),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=19),
}


def save_tuning(folder, config, destination):
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), replace(config)
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.1, generator=generator)
    model.save_pretrained(destination)
    return str(destination)


def peft_logits(folder, adapter, token_ids, num_tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.inference_mode():
        return model(
            torch.tensor([token_ids]), attention_mask=torch.ones(1, len(token_ids))
        ).logits[0, -num_tokens:]


@pytest.mark.parametrize(
    ("family", "shape", "ranks"),
    [
        ("llama", {}, {}),
        ("qwen2", {}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("llama", {}, {"tensor_parallel_size": 4}),
        ("gemma3_text", GEMMA, {}),
    ],
    ids=["llama", "qwen2 on 2 x 2 ranks", "more ranks than KV heads", "gemma"],
)
def test_adapters_in_one_batch_agree_with_peft_across_the_split(tmp_path, family, shape, ranks):
    folder = save_tiny_model(tmp_path / "model", family, **shape)
    adapters = {
        name: save_tuning(folder, config, tmp_path / name) for name, config in TUNINGS.items()
    }
    roles = {
        "context": [worker(dtype="float32", max_num_tokens=30)],
        "generation": [worker(dtype="float32", **ranks)],
    }
    names = [None, *adapters]
    output = OutputConfig(generation_logits=True)
    with Serving(folder, adapters=adapters, lora_config=LoraConfig(), **roles) as split:
        results = [
            responses[0].result
            for responses in split.serve(completion(adapter=name, output=output) for name in names)
        ]
    assert len({tuple(result.output_token_ids[0]) for result in results}) == len(names)
    for name, result in zip(names, results, strict=True):
        [tokens] = result.output_token_ids
        expected = peft_logits(folder, adapters.get(name), PROMPT + tokens[:-1], len(tokens))
        np.testing.assert_allclose(
            np.asarray(result.generation_logits[0]), expected, atol=2e-4, err_msg=name
        )


@pytest.fixture(scope="module")
def split(folder):
    with Serving(folder, context=[worker()], generation=[worker()]) as serving:
        yield serving


def complete(serving, **fields):
    """Returns a completion's tokens, and how many prompt tokens came from the prefix cache."""
    [result] = serving.results(completion(**fields))
    return result.output_token_ids, result.usage.cached_tokens


def test_a_table_of_real_embeddings_is_those_tokens(folder, split):
    embeddings = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        .get_input_embeddings()
        .weight
    )
    table = PromptTable(width=64, data=embeddings[PROMPT[10:30]].detach().numpy().tobytes())
    in_the_middle = [*PROMPT[:10], *range(VOCAB_SIZE, VOCAB_SIZE + 20), *PROMPT[30:]]
    assert (
        complete(split, input_token_ids=in_the_middle, prompt_table=table)[0] == complete(split)[0]
    )
    assert (
        complete(split, input_token_ids=PROMPT[30:], prompt_table=table)[0]
        == complete(split, input_token_ids=PROMPT[10:])[0]
    )


def test_blocks_are_reused_up_to_the_first_virtual_token_that_differs(split):
    ids = [*PROMPT[:20], *range(VOCAB_SIZE, VOCAB_SIZE + 20), *PROMPT[:10]]
    table = prompt_table(7)
    # Only the last row differs, and that row is in the third block.
    other = replace(table, data=table.data[:-256] + bytes(256))
    cold, cached = complete(split, input_token_ids=ids, prompt_table=table, cache_salt="tables")
    assert (
        cached,
        complete(split, input_token_ids=ids, prompt_table=table, cache_salt="tables"),
    ) == (0, (cold, 48))
    other_cold, _ = complete(split, input_token_ids=ids, prompt_table=other, cache_salt="another")
    assert complete(split, input_token_ids=ids, prompt_table=other, cache_salt="tables") == (
        other_cold,
        32,
    )
    assert other_cold != cold


def test_two_adapters_under_one_name_and_then_the_base_model_each_equal_their_cold_run(split):
    registry = split.input_processor.adapters
    adapters = [lora(11), lora(12)]
    cold = [
        complete(split, adapter=adapter, cache_salt=f"cold {index}")[0]
        for index, adapter in enumerate([*adapters, None])
    ]
    assert cold[0] != cold[1] != cold[2]
    for adapter, expected in zip(adapters, cold, strict=False):
        registry.load("same", adapter.config, adapter.weights)
        assert complete(split, adapter="same", cache_salt="shared") == (expected, 0)
    assert complete(split, cache_salt="shared") == (cold[2], 0)
    # The prefix cache knows an adapter by its content, whatever its name.
    assert complete(split, adapter=adapters[0], cache_salt="shared") == (cold[0], 32)


def test_a_request_outlives_the_unloading_of_its_adapter_and_a_death(split):
    adapter = lora(13)
    split.input_processor.adapters.load("leaving", adapter.config, adapter.weights)
    expected = by_sequence(split.serve([completion(adapter=adapter)])[0])
    global_id = split.start(completion(adapter="leaving"))
    split.input_processor.adapters.unload("leaving")
    split.restore(split.kill_at(lambda event: getattr(event, "position", 0) == 3))
    assert by_sequence(split.finish(global_id)) == expected
    with pytest.raises(InvalidRequestError, match="no adapter with the name 'leaving'"):
        split.start(completion(adapter="leaving"))


def test_more_adapters_than_slots_and_host_memory_take_turns(folder, split, monkeypatch):
    requests = [
        completion(adapter=lora(20 + index % 5), max_tokens=5 + index) for index in range(15)
    ]
    expected = [by_sequence(split.serve([request])[0]) for request in requests]
    config = LoraConfig(max_loras=2, host_cache_size=3 * len(lora(0).weights))
    with Serving(folder, mixed=[worker()], lora_config=config) as mixed:
        sent = []
        submit = mixed.workers["mixed-0"].submit
        monkeypatch.setattr(
            mixed.workers["mixed-0"], "submit", lambda batch: (sent.extend(batch), submit(batch))
        )
        assert list(map(by_sequence, mixed.serve(requests))) == expected
        assert any(isinstance(command, DropLora) for command in sent)

        sent.clear()
        [again] = mixed.serve([replace(requests[-1], adapter=Adapter(task_id=24))])
        assert by_sequence(again) == expected[-1]
        assert [
            command.tokenized.lora.weights
            for command in sent
            if isinstance(command, RequestCommand)
        ] == [b""]
        with pytest.raises(
            InvalidRequestError,
            match="task ID 20 is unknown under this cache_salt, or has been evicted",
        ):
            mixed.start(completion(adapter=Adapter(task_id=20)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"prompt_table": PromptTable(width=32, data=bytes(256))},
            "prompt_table.width is 32, but this model's is 64",
        ),
        (
            {"prompt_table": PromptTable(width=64, data=bytes(300))},
            "prompt_table.data has 300 bytes",
        ),
        ({"prompt_table": PromptTable(width=64, data=b"\xff" * 256)}, "only finite numbers"),
        (
            {"prompt_table": prompt_table(0), "input_token_ids": [VOCAB_SIZE + 20]},
            "neither real nor virtual",
        ),
        ({"prompt_table": prompt_table(0), "input_token_ids": [-1]}, "token ID -1 in the prompt"),
        ({"prompt_table": prompt_table(0, rows=2000)}, "maximum context length"),
        (
            {"prompt_table": prompt_table(0), "output": OutputConfig(prompt_log_probs=0)},
            "prompt_log_probs cannot",
        ),
        ({"adapter": Adapter(task_id=404)}, "task ID 404 is unknown"),
        ({"adapter": "/etc"}, "no adapter with the name '/etc'"),
    ],
)
def test_refusals(split, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        split.start(completion(**fields))
