"""MoE, FP8 and int8 models and FP8 KV give one output mixed, split, sharded and on failover."""

from dataclasses import replace
from functools import partial

import pytest

from baton.config import SpeculativeConfig
from baton.messages import Token
from benchmarks.model_specs import change_spec
from model_engine.config.expert_spec import ExpertSpec
from tests.support.features import FEATURES, PLAIN, by_sequence
from tests.support.fp8_checkpoints import save_fp8
from tests.support.models import MIXTRAL, QWEN_MOE, save_tiny_model
from tests.support.pipeline import (
    TINY_SPEC,
    Pipeline,
    count_kv_bytes,
    layout,
    varied_requests,
    worker,
)
from tests.support.serving import Serving
from tests.support.verifying import results_of, run_verify

pytestmark = pytest.mark.slow


_SOME_EXPERTS = QWEN_MOE | {"mlp_only_layers": [0], "intermediate_size": 96}
# The family, its shape, the checkpoint's layout, the cluster's quantization, and the KV's dtype.
CASES = {
    "mixtral": ("mixtral", MIXTRAL, None, None, "auto"),
    "qwen3-moe in fp8 with fp8 kv": ("qwen3_moe", _SOME_EXPERTS, "block-scaled", None, "fp8"),
    "llama in compressed-tensors": (
        "llama",
        {"intermediate_size": 96},
        "compressed by channel",
        None,
        "auto",
    ),
    "mixtral in int8": ("mixtral", MIXTRAL, None, "int8", "auto"),
}
# The adapters of the tests change a plain MLP.
STREAMS = [replace(request, streaming=True) for request in FEATURES.values() if not request.adapter]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    family, shape, stored_as, quantization, kv_dtype = CASES[request.param]
    root = tmp_path_factory.mktemp("model")
    folder = save_tiny_model(root / "original", family, **shape)
    folder = save_fp8(folder, root, stored_as)[0] if stored_as else folder
    return partial(Serving, folder, quantization=quantization), partial(worker, kv_dtype=kv_dtype)


def test_every_feature_mixed_split_and_after_a_failover(case):
    serving, new_worker = case
    with serving(mixed=[new_worker(reuse=False)]) as mixed:
        expected = [by_sequence(mixed.serve([request])[0]) for request in STREAMS]
    context = new_worker(tokens_per_block=5, max_num_tokens=24, pipeline_parallel_size=2)
    speculating = new_worker(
        speculative_config=SpeculativeConfig(decoding_type="Lookahead", adaptive=False)
    )
    with serving(
        context=[context], generation=[new_worker(host_bytes=1 << 20), speculating]
    ) as split:
        responses = split.serve(STREAMS)
        assert all(stream[-1].result.usage.kv_bytes_moved for stream in responses)
        global_id = split.start(STREAMS[0])
        split.kill_at(lambda event: isinstance(event, Token) and event.position == 3)
        failed_over = by_sequence(split.finish(global_id))
    assert list(map(by_sequence, responses)) == expected
    assert failed_over == expected[0]


def test_tensor_ranks_give_the_single_workers_tokens_in_float32(case):
    serving, new_worker = case
    single, sharded = (new_worker(dtype="float32", tensor_parallel_size=size) for size in (1, 2))
    with serving(mixed=[single]) as mixed:
        [expected] = mixed.results(PLAIN)
    for context, generation in (
        (single, sharded),
        (replace(sharded, pipeline_parallel_size=2), single),
    ):
        with serving(context=[context], generation=[generation]) as split:
            assert split.results(PLAIN)[0].output_token_ids == expected.output_token_ids


def test_fp8_kv_moves_half_the_bytes():
    requests = varied_requests(0, [16, 100])
    in_fp8 = worker(kv_dtype="fp8")
    with Pipeline(layout([in_fp8], [in_fp8])) as split:
        split.run(requests)
        assert 2 * split.stats("generation-0").kv_bytes_received == count_kv_bytes(requests)


@pytest.mark.parametrize(("tensor_size", "agreement"), [(1, "equal"), (2, "close")])
def test_verify_passes_with_experts_and_fp8_kv(tensor_size, agreement):
    config = layout(
        [worker(kv_dtype="fp8", tensor_parallel_size=tensor_size)], [worker(kv_dtype="fp8")]
    )
    spec = change_spec(
        TINY_SPEC,
        model_type="mixtral",
        experts=ExpertSpec(num_experts=4, top_k=2, intermediate_size=32),
    )
    verdict = run_verify(config, spec=spec)
    assert results_of(verdict) == {"context-0 -> generation-0": ("intact", agreement)}
    # The limit must be the wide one, because a real model is off by more than float32's.
    assert verdict.outcomes[0].answers.endswith(("equal", "< 0.1)"))
