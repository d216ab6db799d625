"""A context and a generation worker on one GPU, linked by NCCL, against one mixed worker."""

from dataclasses import replace

import pytest

from tests.gpu.sizes import by_size
from tests.gpu.workers import LENGTHS, ON_GPU, SMALL_CHUNK, SPEC, gpu_worker, make_requests
from tests.support.pipeline import (
    Pipeline,
    check_both_ways,
    check_host_tier,
    check_split_equals_mixed,
    layout,
    split_pipeline,
)


@pytest.fixture(scope="module")
def mixed():
    with Pipeline(layout(mixed=[gpu_worker()]), **ON_GPU) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def split():
    with split_pipeline(gpu_worker(max_num_tokens=SMALL_CHUNK), gpu_worker(), **ON_GPU) as pipeline:
        yield pipeline


def test_split_equals_mixed(split, mixed):
    check_split_equals_mixed(split, mixed, make_requests(0, LENGTHS), SPEC)


def test_prompts_come_back_from_the_host_on_both_sides(mixed):
    small = gpu_worker(
        pool_tokens=by_size(2304, tiny=64), host_bytes=256 << 20, max_num_tokens=SMALL_CHUNK
    )
    with split_pipeline(small, small, **ON_GPU) as split:
        check_host_tier(split, mixed, make_requests(14, LENGTHS[1:]), SPEC)


def test_a_greedy_probe_never_changes_under_load(split, mixed):
    [probe] = make_requests(1, [by_size(333, tiny=20)])
    [reference] = mixed.run([probe])
    for round_number in range(2, by_size(12, tiny=3)):
        load = make_requests(round_number, LENGTHS)
        cold_probe = replace(probe, cache_salt=str(round_number))
        outputs = split.run([*load[:round_number], cold_probe, *load[round_number:]])
        assert outputs[round_number] == reference


def test_links_made_while_serving_carry_kv_both_ways_at_once(mixed, monkeypatch):
    monkeypatch.setattr("orchestrator.dispatch.link_manager.WORTH_WAITING_S", 120)
    requests = make_requests(13, [by_size(1000, tiny=40)] * 2)
    with Pipeline(layout(mixed=[gpu_worker(), gpu_worker()]), **ON_GPU) as pair:
        check_both_ways(pair, mixed, requests, SPEC)


def test_the_default_mode_gives_equal_outputs_for_equal_steps():
    """cuBLAS's order of sums depends on the batch, so each request runs alone, in one chunk."""
    requests = make_requests(12, [40, by_size(700, tiny=20)])
    with Pipeline(layout(mixed=[gpu_worker()], deterministic=False), **ON_GPU) as mixed:
        reference = [mixed.run([tokenized]) for tokenized in requests]
    with split_pipeline(gpu_worker(), gpu_worker(), deterministic=False, **ON_GPU) as split:
        assert [split.run([tokenized]) for tokenized in requests] == reference
