"""Pipeline stages, tensor ranks, experts and FP8, disaggregated. All ranks share one GPU."""

from dataclasses import replace

import pytest

from baton.messages import Token
from benchmarks.model_specs import change_spec
from model_engine.config.expert_spec import ExpertSpec
from model_engine.quantization.fp8 import BLOCK_FP8
from tests.gpu.sizes import by_size
from tests.gpu.workers import LENGTHS, ON_GPU, SMALL_CHUNK, SPEC, gpu_worker, make_requests
from tests.support.pipeline import (
    Pipeline,
    count_kv_bytes,
    layout,
    split_pipeline,
)
from tests.support.verifying import results_of, run_verify

MAX_RANKS = by_size(4, tiny=2)  # the stand-in libnccl joins only two


def test_pipeline_stages_and_other_blocks_change_no_bit():
    requests = make_requests(15, LENGTHS)
    context = gpu_worker(max_num_tokens=SMALL_CHUNK, pipeline_parallel_size=2)
    generation = gpu_worker(tokens_per_block=64, pipeline_parallel_size=3)
    with Pipeline(layout(mixed=[gpu_worker()]), **ON_GPU) as mixed:
        reference = mixed.run(requests)
    with split_pipeline(context, generation, **ON_GPU) as split:
        assert split.run(requests) == reference
        assert split.stats("generation-0").prefill_tokens == 0


@pytest.mark.parametrize(
    ("quantization", "tensor_size"), [(None, 1), (BLOCK_FP8, 1), (BLOCK_FP8, 2)]
)
def test_experts_and_fp8_split_and_after_a_failover_equal_mixed(quantization, tensor_size):
    spec = change_spec(
        SPEC,
        model_type="mixtral",
        experts=ExpertSpec(num_experts=16, top_k=4, intermediate_size=384),
        quantization=quantization,
    )
    requests = make_requests(18, LENGTHS)
    options = ON_GPU | {"spec": spec}
    worker = gpu_worker(kv_dtype="fp8", tensor_parallel_size=tensor_size)
    with Pipeline(layout(mixed=[worker]), **options) as mixed:
        reference = [mixed.run([tokenized])[0] for tokenized in requests]
    with Pipeline(
        layout([replace(worker, max_num_tokens=SMALL_CHUNK)], [worker, worker]), **options
    ) as split:
        assert split.run(requests) == reference
        assert 2 * split.stats("context-0").kv_bytes_sent == count_kv_bytes(requests, spec)
        global_ids = split.submit(requests)
        split.kill_at(lambda event: isinstance(event, Token) and event.position == 3)
        assert split.tokens(global_ids) == reference


def test_tensor_ranks_sum_in_one_order_while_kv_moves():
    requests = make_requests(16, LENGTHS)
    wide = gpu_worker(tensor_parallel_size=MAX_RANKS)
    with Pipeline(layout(mixed=[wide]), **ON_GPU) as mixed:
        reference = [mixed.run([tokenized])[0] for tokenized in requests]
    with split_pipeline(replace(wide, max_num_tokens=SMALL_CHUNK), wide, **ON_GPU) as split:
        assert split.run(requests) == reference
        assert split.stats("generation-0").prefill_tokens == 0


@pytest.mark.parametrize("deterministic", [True, False])
def test_tensor_2_to_4_gives_the_single_workers_greedy_tokens_in_float32(deterministic):
    requests = make_requests(17, LENGTHS[:12])[::2]
    single = gpu_worker(dtype="float32")
    context = replace(single, tensor_parallel_size=MAX_RANKS // 2)
    generation = replace(single, tensor_parallel_size=MAX_RANKS)
    with Pipeline(layout(mixed=[single]), **ON_GPU) as mixed:
        reference = mixed.run(requests)
    with split_pipeline(context, generation, deterministic=deterministic, **ON_GPU) as split:
        assert split.run(requests) == reference


@pytest.mark.parametrize(("tensor_size", "agreement"), [(1, "equal"), (2, "close")])
def test_verify_passes_and_names_the_versions(tensor_size, agreement):
    verdict = run_verify(
        layout([gpu_worker(tensor_parallel_size=tensor_size)], [gpu_worker()]), **ON_GPU
    )
    assert (verdict.faults, results_of(verdict)) == (
        [],
        {"context-0 -> generation-0": ("intact", agreement)},
    )
    assert verdict.workers[0].inventories[0]["NCCL"].startswith("2.")
