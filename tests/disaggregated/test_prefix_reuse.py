"""Prefix caching: workers neither compute nor move KV that they have, on the device or host."""

import threading
import time
from dataclasses import replace

import pytest

from baton import ConfigError
from baton.config import ConditionalDisaggConfig
from model_engine.kv_cache.host_tensors import HostTensors
from tests.support.pipeline import (
    MAX_WAIT_S,
    Pipeline,
    check_host_tier,
    count_kv_bytes,
    layout,
    new_request,
    split_pipeline,
    varied_requests,
    worker,
)
from worker_process.ranks.rank import FreeMemory

SMALL_WITH_HOST = worker(pool_tokens=160, host_bytes=1 << 20, max_num_tokens=48)


@pytest.fixture(scope="module")
def mixed():
    with Pipeline(layout(mixed=[worker(reuse=False)])) as pipeline:
        yield pipeline


def test_prompts_come_back_from_the_host_on_both_sides(mixed):
    with split_pipeline(SMALL_WITH_HOST, SMALL_WITH_HOST) as split:
        check_host_tier(split, mixed, varied_requests(0, [100, 97, 64, 130, 33, 120]))


@pytest.fixture
def may_onboard(monkeypatch):
    """Returns an event that every copy from the host tier waits for."""
    event = threading.Event()
    copy = HostTensors.copy

    def held_copy(tensors, moves):
        assert all(move.to_host for move in moves) or event.wait(MAX_WAIT_S)
        copy(tensors, moves)

    monkeypatch.setattr(HostTensors, "copy", held_copy)
    return event


def test_nothing_is_sent_before_it_is_onboarded_and_no_duplicate_begins_meanwhile(
    mixed, may_onboard
):
    [long, evicting] = varied_requests(4, [200, 500], max_tokens=2)
    context = worker(pool_tokens=512, host_bytes=1 << 20, max_num_tokens=48)
    with split_pipeline(context) as split:
        split.run([replace(long, prompt_token_ids=long.prompt_token_ids[:70], max_tokens=1)])
        split.run([replace(evicting, max_tokens=1)])
        computed = split.stats("context-0").prefill_tokens
        global_ids = split.submit([long, long])
        quiet_until = time.monotonic() + 0.3
        split.run_until(
            lambda: split.stats("context-0").kv_blocks.in_use and time.monotonic() > quiet_until
        )
        assert (
            split.stats("context-0").kv_bytes_sent,
            split.stats("context-0").requests.queued,
        ) == (0, 1)
        may_onboard.set()
        assert split.tokens(global_ids) == mixed.run([long, long])
        assert split.stats("context-0").prefill_tokens - computed < 2 * (200 - 64)


def test_questions_that_come_together_move_their_document_once(mixed):
    [document] = varied_requests(5, [320])
    questions = [
        replace(document, prompt_token_ids=[*document.prompt_token_ids, number])
        for number in range(12)
    ]
    with split_pipeline() as split:
        split.run([replace(document, max_tokens=1)])
        assert split.run(questions) == mixed.run(questions)
        assert split.stats("generation-0").kv_bytes_received == count_kv_bytes(
            [document, *[replace(document, prompt_token_ids=[0])] * 12]
        )


def test_a_stream_continues_while_another_request_is_onboarded(mixed, may_onboard):
    first, evicting, stream = varied_requests(1, [100, 145, 2])
    with Pipeline(layout(mixed=[SMALL_WITH_HOST])) as one:
        one.run([first])
        one.run([evicting])
        [streaming, waiting] = one.submit([stream, first])
        assert one.tokens([streaming]) == mixed.run([stream])
        assert waiting not in one.responses
        may_onboard.set()
        assert one.tokens([waiting]) == mixed.run([first])
        assert one.responses[waiting].result.usage.cached_tokens == 96


def test_the_next_turn_computes_only_what_is_new_and_moves_nothing(mixed):
    local = ConditionalDisaggConfig(max_local_prefill_length=40)
    turns = varied_requests(2, [100, 90], max_tokens=30)
    with Pipeline(
        layout([worker()], [worker(), worker()], conditional_disagg_config=local)
    ) as cluster:
        outputs = cluster.run(turns)
        before = [cluster.stats(name) for name in cluster.workers]
        turns = [
            replace(tokenized, prompt_token_ids=tokenized.prompt_token_ids + output + [7] * 9)
            for tokenized, output in zip(turns, outputs, strict=True)
        ]
        assert cluster.run(turns[::-1]) == mixed.run(turns[::-1])
        after = [cluster.stats(name) for name in cluster.workers]
    assert [
        new.prefill_tokens - old.prefill_tokens for old, new in zip(before, after, strict=True)
    ] == [
        0,
        139 - 128,
        129 - 112,
    ]
    assert after[0].kv_bytes_sent == before[0].kv_bytes_sent > 0


def test_timings_count_the_blocks_that_a_shared_prefix_saves():
    [first] = varied_requests(3, [70], max_tokens=30)
    second = replace(
        first, prompt_token_ids=first.prompt_token_ids[:50] + [7] * 20, reports_added_blocks=True
    )
    with split_pipeline() as split:
        split.run([first])
        [ticket] = split.dispatcher.submit([new_request(second, return_timings=True)])
        split.tokens([ticket.global_id])
    result = split.responses[ticket.global_id].result
    assert result.usage.kv_bytes_moved == count_kv_bytes(
        [replace(second, prompt_token_ids=second.prompt_token_ids[48:])]
    )
    timings = result.timings
    assert (timings.reused_blocks, timings.missed_blocks, timings.allocated_blocks) == (
        3,
        2,
        (5 - 3) + (7 - 3),
    )
    times_ms = [value for name, value in vars(timings).items() if name.endswith("_ms")]
    assert times_ms == sorted(times_ms)


def test_a_host_tier_under_one_block_is_refused():
    with pytest.raises(ConfigError, match="host_cache_size counts bytes"):
        Pipeline(layout(mixed=[worker(host_bytes=8)]))


def test_host_tiers_that_fit_only_one_at_a_time_are_refused(monkeypatch):
    monkeypatch.setattr(
        "worker_process.ranks.rank.Rank.measure_free_memory",
        lambda self: FreeMemory("node", "host", 1 << 30, 3 << 20),
    )
    with pytest.raises(ConfigError, match=r"host_cache_size comes to 4 MiB .* 3 MiB free"):
        Pipeline(layout(mixed=[worker(host_bytes=2 << 20)] * 2))
