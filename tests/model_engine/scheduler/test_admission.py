"""Admission, chunked prefill and preemption on a worker that is overloaded, with no model."""

from collections import defaultdict
from itertools import count

import pytest

from baton.config import DynamicBatchConfig, SchedulerConfig
from baton.messages import Failed, Preempted, RequestKey, TokenizedRequest
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, RequestStatus
from model_engine.scheduler.scheduler import Scheduler


class Engine:
    def __init__(
        self, num_blocks=1000, batch=8, budget=64, policy="MAX_UTILIZATION", block=4, **config
    ):
        self.scheduler = Scheduler(
            KvCacheManager(num_blocks, block),
            batch,
            budget,
            config=SchedulerConfig(capacity_scheduler_policy=policy, **config),
        )
        self.steps = 0
        self.token_steps = defaultdict(list)  # the steps that gave a token, by global ID
        self._ids = count(1)

    def new(self, length, max_tokens=1, priority=0.5, output=(), **options):
        global_id = next(self._ids)
        tokenized = TokenizedRequest([global_id] * length, max_tokens, priority=priority)
        return EngineRequest(RequestKey(global_id, 0), tokenized, [list(output)], **options)

    def add(self, *arguments, **options):
        request = self.new(*arguments, **options)
        self.scheduler.add(request)
        return request

    def step(self):
        """Runs a step, and returns how many prompt tokens it computed, by global ID."""
        self.steps += 1
        chunks = self.scheduler.schedule().chunks
        for token in self.scheduler.apply([0 for chunk in chunks if chunk.sampling_metadata]):
            self.token_steps[token.key.global_id].append(self.steps)
        return {chunk.token_ids[0]: len(chunk.token_ids) for chunk in chunks if chunk.token_ids[0]}

    def finish(self, *requests):
        while not all(request.is_finished for request in requests):
            self.step()

    def flood(self, until, length, at_once, max_tokens=1, limit=1000):
        """Keeps `at_once` new requests in the engine, and returns how many of them finished."""
        flood = []
        while not until():
            assert self.steps < limit
            num_live = sum(not request.is_finished for request in flood)
            flood += [self.add(length, max_tokens) for _ in range(at_once - num_live)]
            self.step()
        return sum(request.is_finished for request in flood)


def has_blocks(request):
    return bool(request.sequences[0].block_tables)


def test_three_turns_go_to_the_highest_priority_and_the_fourth_to_the_oldest():
    engine = Engine(batch=1)
    priorities = (0, 0.1, 0.5, 0.9, 0.9, 1, 0.5, 0.5, 0.5)
    engine.finish(*[engine.add(5, priority=priority) for priority in priorities])
    assert list(engine.token_steps) == [6, 4, 5, 1, 3, 7, 8, 2, 9]


def test_local_requests_and_reservations_wait_in_one_queue():
    engine = Engine(batch=1)
    running = engine.add(5, max_tokens=2)
    local = engine.add(5)
    engine.step()
    urgent, patient = (engine.new(5, 2, priority, output=[0]) for priority in (1, 0.5))
    assert engine.scheduler.reserve(urgent) == engine.scheduler.reserve(patient) == []
    engine.finish(running)
    assert engine.scheduler.reserve_waiting() == [urgent]
    engine.scheduler.end(urgent)
    assert engine.scheduler.reserve_waiting() == []
    engine.finish(local)
    assert engine.scheduler.reserve_waiting() == [patient]


def test_preemption_takes_the_lowest_priority_then_the_newest_and_spares_the_oldest():
    engine = Engine(num_blocks=16)
    requests = [engine.add(4, max_tokens=60, priority=priority) for priority in (0, 0.2, 0.2, 1)]
    engine.step()
    preempted = []
    while requests[0].status is not RequestStatus.FINISHED:
        assert has_blocks(requests[0])
        preempted += [
            request.key.global_id
            for request in requests
            if not has_blocks(request) and request.key.global_id not in preempted
        ]
        engine.step()
    assert preempted == [3, 2, 4]
    assert engine.token_steps[1] == list(range(1, 61))


@pytest.mark.parametrize(
    ("policy", "recomputes"), [("MAX_UTILIZATION", True), ("GUARANTEED_NO_EVICT", False)]
)
def test_only_max_utilization_admits_more_than_can_finish(policy, recomputes):
    engine = Engine(num_blocks=12, policy=policy)
    requests = [engine.add(8, max_tokens=16) for _ in range(3)]
    assert len(engine.step()) == (3 if recomputes else 2)
    engine.finish(*requests)
    assert (engine.scheduler.prefill_tokens > 24) == recomputes


def test_a_static_batch_takes_all_that_fit_and_ends_before_the_next_begins():
    engine = Engine(batch=3, budget=8, policy="STATIC_BATCH")
    requests = [engine.add(8, max_tokens) for max_tokens in (1, 9, 2, 1)]
    engine.step()
    assert [has_blocks(request) for request in requests[1:]] == [True, True, False]
    remote = engine.new(4, max_tokens=2, output=[0])
    assert engine.scheduler.reserve(remote) == []
    engine.finish(requests[1])
    assert 4 not in engine.token_steps
    assert engine.scheduler.reserve_waiting() == [remote]
    assert has_blocks(requests[3])


def test_prompts_of_similar_length_are_served_in_order():
    engine = Engine(budget=32)
    engine.add(80)
    engine.add(30)
    assert [engine.step() for _ in range(3)] == [{1: 32}, {1: 32}, {1: 16, 2: 16}]


def test_much_shorter_prompts_get_half_of_a_step_even_behind_another_long_one():
    engine = Engine(num_blocks=2000)
    for length in (2000, 2000, 200, 20):
        engine.add(length)
    assert engine.step() == {1: 32, 3: 16, 4: 16}


def test_a_prompt_of_128000_tokens_is_computed_once_and_a_flood_at_most_doubles_its_steps():
    engine = Engine(num_blocks=8100, batch=64, budget=2048, block=16)
    long = engine.add(128_000)
    ended = engine.flood(until=lambda: long.status is RequestStatus.FINISHED, length=128, at_once=8)
    assert engine.steps <= 2 * 128_000 / 2048
    assert ended >= 8 * (engine.steps - 1)
    assert engine.scheduler.prefill_tokens == 128_000 + 128 * ended


def test_decodes_do_not_shut_out_an_earlier_prompt():
    engine = Engine(budget=2)
    engine.add(40)
    engine.step()
    for _ in range(2):
        [stream] = engine.scheduler.reserve(engine.new(3, max_tokens=100, output=[0]))
        engine.scheduler.start_reserved(stream, 3)
    assert engine.step() == {1: 1}


@pytest.mark.parametrize("policy", ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
def test_short_requests_overtake_one_that_waits_for_blocks_and_cannot_starve_it(policy):
    engine = Engine(num_blocks=40, batch=32, policy=policy)
    first = engine.add(40, max_tokens=30)
    engine.step()
    long = engine.add(120, max_tokens=2)
    ended = engine.flood(until=lambda: has_blocks(long), length=4, at_once=12, max_tokens=3)
    assert ended > 12
    assert first.status is RequestStatus.FINISHED
    assert engine.steps <= 30 + 3  # the first request's steps, and those of one round of backfill


def test_no_block_that_met_non_finite_logits_stays_a_hit():
    scheduler = Scheduler(
        KvCacheManager(32, 4), max_batch_size=8, max_num_tokens=64, overlap_scheduling=True
    )
    ids = count()

    def add(prompt, max_tokens=1):
        request = EngineRequest(
            RequestKey(next(ids), 0), TokenizedRequest(prompt, max_tokens), [[]]
        )
        scheduler.add(request)
        return request

    add([1] * 9)
    add([2] * 9)
    scheduler.schedule()
    scheduler.apply([0, 0])
    assert scheduler.cache.counts().cached == 4

    add([1] * 15, max_tokens=5)
    scheduler.schedule()
    sharer = add([1] * 8 + [3] * 9)
    scheduler.schedule()
    [failed] = scheduler.apply([None])
    assert isinstance(failed, Failed)
    scheduler.end(sharer)
    scheduler.apply([0, 0])
    assert (scheduler.cache.counts().in_use, scheduler.cache.counts().cached) == (0, 2)

    tokens = []
    for _ in range(2):
        add([1] * 15)
        scheduler.schedule()
        tokens += scheduler.apply([0])
    assert [token.cached_tokens for token in tokens] == [0, 12]


def test_with_equal_progress_prompts_share_each_step_and_leave_nothing_unused():
    engine = Engine(context_chunking_policy="EQUAL_PROGRESS")
    for length in (100, 100, 4, 30):
        engine.add(length)
    assert [engine.step() for _ in range(3)] == [
        {1: 20, 2: 20, 3: 4, 4: 20},
        {1: 27, 2: 27, 4: 10},
        {1: 32, 2: 32},
    ]


def test_a_tuned_batch_is_what_the_pool_holds_so_none_is_preempted():
    def count_preemptions(**tuning):
        engine = Engine(num_blocks=30, dynamic_batch_config=DynamicBatchConfig(**tuning))
        engine.finish(engine.add(4, max_tokens=36))
        engine.finish(*[engine.add(4, max_tokens=36) for _ in range(8)])
        events = engine.scheduler.stats.take_events()
        return sum(isinstance(event, Preempted) for event in events)

    assert count_preemptions() > count_preemptions(enable_batch_size_tuning=True) == 0


def test_a_tuned_budget_follows_the_latest_requests():
    tuning = DynamicBatchConfig(
        enable_max_num_tokens_tuning=True, dynamic_batch_moving_average_window=1
    )
    engine = Engine(budget=128, dynamic_batch_config=tuning)
    chunks = []
    for length, max_tokens in ((4, 40), (50, 10), (200, 1)):
        engine.finish(engine.add(length, max_tokens))
        probe = engine.add(200)
        chunks += engine.step().values()
        engine.finish(probe)
    assert chunks == [32, 64, 128]
