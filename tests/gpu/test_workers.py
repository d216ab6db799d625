"""A context and a generation worker in two processes on one GPU, over NCCL, against one mixed worker."""

from dataclasses import replace

import pytest

from baton.messages import Token
from model_engine.models.expert_spec import ExpertSpec
from model_engine.models.quantization import BLOCK_FP8
from tests.support.pipeline import (
    TINY_SPEC,
    Pipeline,
    check_both_ways,
    check_host_tier,
    check_split_equals_mixed,
    kv_bytes_of,
    layout,
    split_pipeline,
    varied_tasks,
    worker,
)
from tests.support.verifying import results_of, verdict_on

SPEC = replace(
    TINY_SPEC,
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=2816,
    num_layers=4,
    num_heads=8,
    head_size=128,
    max_positions=4096,
)
ON_GPU = {"spec": SPEC, "device": "cuda", "environment": {}, "staging_bytes": 1 << 20}
LENGTHS = [1, 15, 16, 17, 33, 64, 65, 100, 127, 128, 129, 255, 300, 512, 700, 1025, 2048]


@pytest.fixture(scope="module")
def mixed():
    with Pipeline(layout(mixed=[worker(pool_tokens=32768)]), **ON_GPU) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def split():
    with split_pipeline(worker(pool_tokens=32768, max_num_tokens=200), worker(pool_tokens=32768), **ON_GPU) as pipeline:
        yield pipeline


def test_split_equals_mixed(split, mixed):
    check_split_equals_mixed(split, mixed, varied_tasks(0, LENGTHS, SPEC.vocab_size), SPEC)


def test_prompts_come_back_from_the_host_on_both_sides(mixed):
    small = worker(pool_tokens=2304, host_bytes=256 << 20, max_num_tokens=200)
    with split_pipeline(small, small, **ON_GPU) as split:
        check_host_tier(split, mixed, varied_tasks(14, LENGTHS[1:], SPEC.vocab_size), SPEC)


def test_a_greedy_probe_never_changes_under_load(split, mixed):
    [probe] = varied_tasks(1, [333], SPEC.vocab_size)
    [reference] = mixed.run([probe])
    for round_number in range(2, 12):
        load = varied_tasks(round_number, LENGTHS, SPEC.vocab_size)
        cold_probe = replace(probe, cache_salt=str(round_number))
        assert split.run([*load[:round_number], cold_probe, *load[round_number:]])[round_number] == reference


def test_links_made_while_serving_carry_kv_both_ways_at_once(mixed, monkeypatch):
    monkeypatch.setattr("orchestrator.requests.links.WORTH_WAITING_S", 120)
    tasks = varied_tasks(13, [1000, 1000], SPEC.vocab_size)
    with Pipeline(layout(mixed=[worker(), worker()]), **ON_GPU) as pair:
        check_both_ways(pair, mixed, tasks, SPEC)


def test_the_default_mode_gives_equal_answers_for_equal_steps():
    """cuBLAS sums in an order that depends on the batch, so each request runs alone and in one chunk."""
    tasks = varied_tasks(12, [40, 700], SPEC.vocab_size)
    with Pipeline(layout(mixed=[worker()], deterministic=False), **ON_GPU) as mixed:
        reference = [mixed.run([task]) for task in tasks]
    with split_pipeline(deterministic=False, **ON_GPU) as split:
        assert [split.run([task]) for task in tasks] == reference


def test_pipeline_stages_and_other_blocks_change_no_bit(mixed):
    tasks = varied_tasks(15, LENGTHS, SPEC.vocab_size)
    context = worker(pool_tokens=32768, max_num_tokens=200, pipeline_parallel_size=2)
    generation = worker(pool_tokens=32768, tokens_per_block=64, pipeline_parallel_size=3)
    with split_pipeline(context, generation, **ON_GPU) as split:
        assert split.run(tasks) == mixed.run(tasks)
        assert split.stats("generation-0").prefill_tokens == 0


@pytest.mark.parametrize(("quantization", "tensor_size"), [(None, 1), (BLOCK_FP8, 1), (BLOCK_FP8, 2)])
def test_experts_and_fp8_split_and_after_a_failover_equal_mixed(quantization, tensor_size):
    spec = replace(SPEC, experts=ExpertSpec(count=16, per_token=4, intermediate_size=384), quantization=quantization)
    tasks, options = varied_tasks(18, LENGTHS, SPEC.vocab_size), ON_GPU | {"spec": spec}
    each = worker(pool_tokens=32768, kv_dtype="fp8", tensor_parallel_size=tensor_size)
    with Pipeline(layout(mixed=[each]), **options) as mixed:
        reference = [mixed.run([task])[0] for task in tasks]
    with Pipeline(layout([replace(each, max_num_tokens=200)], [each, each]), **options) as split:
        assert split.run(tasks) == reference
        assert 2 * split.stats("context-0").kv_bytes_sent == kv_bytes_of(tasks, spec)
        global_ids = split.submit(tasks)
        split.kill_at(lambda event: isinstance(event, Token) and event.position == 3)
        assert split.tokens(global_ids) == reference


def test_tensor_ranks_sum_in_one_order_while_kv_moves():
    tasks, wide = varied_tasks(16, LENGTHS, SPEC.vocab_size), worker(pool_tokens=32768, tensor_parallel_size=4)
    with Pipeline(layout(mixed=[wide]), **ON_GPU) as mixed:
        reference = [mixed.run([task])[0] for task in tasks]
    with split_pipeline(replace(wide, max_num_tokens=200), wide, **ON_GPU) as split:
        assert split.run(tasks) == reference
        assert split.stats("generation-0").prefill_tokens == 0


@pytest.mark.parametrize("deterministic", [True, False])
def test_tensor_2_to_4_gives_the_single_workers_greedy_tokens_in_float32(deterministic):
    tasks = varied_tasks(17, LENGTHS[:12], SPEC.vocab_size)[::2]
    single, two, four = (worker(dtype="float32", tensor_parallel_size=size) for size in (1, 2, 4))
    with Pipeline(layout(mixed=[single]), **ON_GPU) as mixed:
        reference = mixed.run(tasks)
    with split_pipeline(two, four, deterministic=deterministic, **ON_GPU) as split:
        assert split.run(tasks) == reference


@pytest.mark.parametrize(("tensor_size", "answers"), [(1, "equal"), (2, "close")])
def test_verify_passes_and_names_the_versions(tensor_size, answers):
    verdict = verdict_on(layout([worker(tensor_parallel_size=tensor_size)], [worker()]), **ON_GPU)
    assert (verdict.faults, results_of(verdict)) == ([], {"context-0 -> generation-0": ("intact", answers)})
    assert verdict.subjects[0].inventories[0]["NCCL"].startswith("2.")
