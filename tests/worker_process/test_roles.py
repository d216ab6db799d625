"""Two workers' roles and schedulers, given commands by hand, with no model and no real clock."""

import gc
import random
from collections import deque
from dataclasses import replace

import pytest

from baton.config import SchedulerConfig
from baton.messages import (
    BlocksAllocated,
    Cancel,
    Generate,
    KvFormat,
    KvReceived,
    KvUnavailable,
    Offer,
    PeerMessage,
    Prefill,
    Recomputing,
    RequestKey,
    Reserve,
    Token,
    TokenizedRequest,
)
from kv_transfer.plan import TransferPlanner
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest
from model_engine.scheduler.capacity_policy import CAPACITY_POLICIES
from model_engine.scheduler.scheduler import Scheduler
from worker_process.core import WorkerCore

PEER = {"a": "b", "b": "a"}


class FakeLinkEnd:
    def __init__(self, epoch, block):
        self.epoch = epoch
        self.posted = deque()
        self.planner = TransferPlanner(KvFormat(block), KvFormat(block))
        self.post_transfer = self.posted.append
        self.close = self.posted.clear

    def drop(self, transfer):
        transfer.dropped = True


class TwoWorkers:
    """Workers a and b, each with a link to the other."""

    def __init__(self, num_blocks=64, batch=4, budget=64, block=4, policy="MAX_UTILIZATION"):
        self.cores = {}
        self.events = []
        self.now = 0
        self.block = block
        for name in PEER:
            scheduler = Scheduler(
                KvCacheManager(num_blocks, block),
                batch,
                budget,
                config=SchedulerConfig(capacity_scheduler_policy=policy),
            )
            self.cores[name] = WorkerCore(name, scheduler, lambda: self.now, 60, 30)
        for name in PEER:
            self.link(name, epoch=0)

    def link(self, sender, epoch):
        self.cores[sender].context.add_link(PEER[sender], FakeLinkEnd(epoch, self.block))
        self.cores[PEER[sender]].generation.add_link(sender, FakeLinkEnd(epoch, self.block))

    def cut(self, sender):
        self.cores[sender].context.close_link(PEER[sender])
        self.cores[PEER[sender]].generation.close_link(sender)
        self.relay()

    def send(self, name, *commands):
        for command in commands:
            self.cores[name].handle(command)
        self.relay()

    def relay(self):
        while events := [
            event for core in self.cores.values() for event in core.take_report().events
        ]:
            self.events += events
            for event in events:
                if isinstance(event, PeerMessage):
                    self.cores[event.recipient].handle(event)

    def step(self, name):
        if plan := self.cores[name].schedule():
            self.cores[name].apply([0 for chunk in plan.chunks if chunk.sampling_metadata])
        has_events = self.cores[name].has_events
        self.relay()
        return bool(plan) or has_events

    def move_kv_chunk(self, sender):
        context = self.cores[sender].context
        generation = self.cores[PEER[sender]].generation
        transfer_table = context.transfer_tables.get(PEER[sender])
        if transfer_table is None or not transfer_table.link.posted:
            return False
        context.on_transferred(PEER[sender], transfer_table.link.posted.popleft())
        generation.on_transferred(sender, generation.transfer_tables[sender].link.posted.popleft())
        self.relay()
        return True

    def run(self):
        while sum(action(name) for name in PEER for action in (self.step, self.move_kv_chunk)):
            pass

    def ids(self, kind):
        return [event.key.global_id for event in self.events if isinstance(event, kind)]

    def finished(self):
        return [
            event.key.global_id
            for event in self.events
            if isinstance(event, Token) and event.finish_reason
        ]

    def prefilled(self):
        return [core.stats().prefill_tokens for core in self.cores.values()]

    def in_use(self):
        return [core.stats().kv_blocks.in_use for core in self.cores.values()]


def make_job(global_id, length, max_tokens=3):
    return RequestKey(global_id, 0), TokenizedRequest([global_id] * length, max_tokens)


@pytest.mark.parametrize("policy", CAPACITY_POLICIES)
def test_unpulled_prompts_stop_more_of_their_kind_but_not_the_workers_own_requests(policy):
    pair = TwoWorkers(batch=2, policy=policy)
    jobs = [make_job(global_id, 8) for global_id in range(1, 6)]
    pair.send(
        "a", *(Prefill(*job, awaited_by="b") for job in jobs), Generate(*make_job(9, 8), [[]])
    )
    pair.run()
    assert set(pair.ids(Token)) == {1, 2, 9}
    assert pair.finished() == [9]

    pair.now += 1000
    pair.cores["a"].check_deadlines()
    for job in jobs:
        pair.send("b", Generate(*job, [[0]], "a"))
        pair.run()
    assert pair.finished() == [9, 1, 2, 3, 4, 5]
    assert (pair.prefilled(), pair.in_use()) == ([48, 0], [0, 0])


def test_each_step_of_a_recompute_but_the_last_is_announced():
    pair = TwoWorkers(budget=8)
    for global_id, output in [(1, []), (2, [0, 0])]:
        pair.send("a", Generate(*make_job(global_id, 30, max_tokens=5), [output]))
        pair.run()
    assert pair.ids(Recomputing) == [2, 2, 2]


def test_a_worker_that_pulls_nothing_stops_only_the_prompts_that_are_meant_for_it():
    pair = TwoWorkers(batch=2)
    jobs = [make_job(global_id, 8) for global_id in range(1, 13)]
    destinations = zip(jobs, ["frozen", "b"] * 6, strict=True)
    pair.send("a", *(Prefill(*job, awaited_by) for job, awaited_by in destinations))
    for job in jobs[1::2]:
        pair.run()
        pair.send("b", Generate(*job, [[0]], "a"))
    pair.run()
    assert sorted(pair.finished()) == [2, 4, 6, 8, 10, 12]
    assert (pair.prefilled()[1], set(pair.ids(Token)) - set(pair.finished())) == (0, {1, 3})


def test_the_oldest_gets_its_turn_though_full_workers_take_turns_to_pull():
    pair = TwoWorkers(batch=1)
    urgent = [
        (key, replace(tokenized, priority=1))
        for key, tokenized in (make_job(global_id, 8) for global_id in range(2, 40))
    ]
    pair.send("a", *(Prefill(*job, "xy"[job[0].global_id % 2]) for job in urgent))
    pair.run()
    pair.send("a", Prefill(*make_job(1, 8), "x"))
    for worker in "xy" * 4:
        held = {
            "x" if global_id == 1 else "xy"[global_id % 2]: global_id
            for global_id in pair.ids(Token)
        }
        pair.send("a", Cancel(RequestKey(held[worker], 0)))
        pair.run()
    assert 1 in pair.ids(Token)


@pytest.mark.parametrize(("length", "max_tokens"), [(16, 1), (4, 12)], ids=["to begin", "to grow"])
def test_uncollected_prompts_are_dropped_oldest_first(length, max_tokens):
    pair = TwoWorkers(num_blocks=8, batch=1)
    jobs = [make_job(global_id, 8) for global_id in (1, 2, 3)]
    pair.send("a", *(Prefill(*job) for job in jobs))
    pair.run()
    assert pair.in_use() == [6, 0]
    pair.send("a", Generate(*make_job(9, length, max_tokens), [[]]))
    pair.run()
    assert (pair.finished(), pair.in_use()) == ([9], [4, 0])

    pair.now += 60
    pair.send("b", *(Generate(*job, [[0]], "a") for job in jobs[:2]))
    pair.run()
    assert (pair.ids(KvUnavailable), pair.ids(KvReceived)) == ([1], [2])
    pair.cores["a"].check_deadlines()
    assert pair.in_use() == [0, 0]


@pytest.mark.parametrize("policy", CAPACITY_POLICIES)
def test_workers_that_are_full_of_prompts_for_each_other_do_not_deadlock(policy):
    pair = TwoWorkers(num_blocks=8, policy=policy)
    jobs = {"a": make_job(1, 24), "b": make_job(2, 24)}
    for name, job in jobs.items():
        pair.send(name, Prefill(*job, awaited_by=PEER[name]))
    pair.run()
    for name, job in jobs.items():
        pair.send(PEER[name], Generate(*job, [[0]], name))
    pair.run()
    assert (sorted(pair.finished()), pair.ids(KvReceived), pair.in_use()) == ([1, 2], [1], [0, 0])


def test_a_short_transfer_waits_for_two_kv_chunks_of_a_long_one():
    pair = TwoWorkers(num_blocks=8100, budget=8192, block=16)
    long = make_job(1, 128_000)
    short = make_job(2, 20)
    pair.send("a", Prefill(*long, awaited_by="b"), Prefill(*short, awaited_by="b"))
    pair.run()
    pair.send("b", Generate(*long, [[0]], "a"), Generate(*short, [[0]], "a"))
    pair.run()
    assert pair.ids(Offer) == [1, 1, 2] + [1] * 123
    offers = [event for event in pair.events if isinstance(event, Offer)]
    assert {offer.kv_chunk.end - offer.kv_chunk.start for offer in offers} == {1024, 32}
    assert (pair.finished(), pair.prefilled()) == ([2, 1], [128_020, 0])


@pytest.mark.parametrize("has_reserved", [False, True])
def test_only_the_prompt_is_pulled_for_a_request_that_has_many_tokens(has_reserved):
    pair = TwoWorkers()
    resumed = make_job(1, 10, max_tokens=30)
    pair.send("a", Prefill(*resumed, awaited_by="b"))
    pair.run()
    if has_reserved:
        pair.send("b", Reserve(*resumed, "a"))
    pair.send("b", Generate(*resumed, [[0] * 28], "a"))
    pair.run()
    assert [event.position for event in pair.events if isinstance(event, Token)] == [0, 28, 29]
    assert (pair.prefilled(), pair.in_use()) == ([10, 0], [0, 0])


@pytest.mark.parametrize("source", ["a", None])
@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_link_that_closes_during_a_prefill_leaves_no_hold(source, is_rebuilt):
    pair = TwoWorkers(budget=8)
    first = make_job(1, 30)
    second = make_job(2, 30)
    pair.send("a", Prefill(*first, awaited_by="b"))
    pair.step("a")
    pair.send("b", Reserve(*first, "a"))
    pair.move_kv_chunk("a")
    pair.cut("a")
    assert pair.ids(KvUnavailable) == [1]
    if is_rebuilt:
        pair.link("a", epoch=1)
    pair.run()
    assert pair.in_use()[0] == 0
    pair.send("b", Generate(*first, [[0]], source))
    pair.run()
    assert (pair.finished(), pair.prefilled()) == ([1], [30, 22])

    pair.send("a", Prefill(*second, awaited_by="b"))
    pair.run()
    pair.send("b", Generate(*second, [[0]], "a"))
    pair.run()
    assert pair.finished() == [1, 2]
    assert pair.ids(KvReceived) == [2] * is_rebuilt
    assert pair.in_use() == [0, 0]


def test_a_reservation_that_hit_its_whole_prompt_can_continue_without_a_first_token():
    pair = TwoWorkers()
    key, tokenized = make_job(1, 8)
    pair.send("b", Generate(RequestKey(0, 0), tokenized, [[]]))
    pair.run()
    pair.send("b", Reserve(key, tokenized, "a"), Generate(key, tokenized, [[]]))
    pair.run()
    assert (pair.finished(), pair.in_use()) == ([0, 1], [0, 0])


@pytest.mark.parametrize("policy", CAPACITY_POLICIES)
@pytest.mark.slow
def test_nothing_is_kept_of_a_request_that_ended_or_was_cancelled_in_any_state(policy):
    rng = random.Random(0)
    pair = TwoWorkers(num_blocks=24, budget=8, policy=policy)
    jobs = {}
    num_handled = 0
    cancelled = set()
    epoch = 0
    for turn in range(12_000):
        name = rng.choice("ab")
        if turn < 6000 and rng.random() < 0.2:
            key, tokenized = make_job(len(jobs) + 1, rng.randint(1, 40), rng.randint(1, 4))
            jobs[key.global_id] = name, tokenized
            awaited_by = PEER[name] if rng.random() < 0.8 else None
            pair.send(name, Prefill(key, tokenized, awaited_by))
        if jobs and turn < 6000 and rng.random() < 0.08:
            global_id = max(1, len(jobs) - rng.randrange(6))
            cancelled.add(global_id)
            for worker in PEER:
                pair.send(worker, Cancel(RequestKey(global_id, 0)))
        if rng.random() < 0.005:
            pair.cut(name)
            epoch += 1
            pair.link(name, epoch)
        pair.step(name)
        pair.move_kv_chunk(rng.choice("ab"))
        new_events = pair.events[num_handled:]
        num_handled = len(pair.events)
        for event in new_events:
            source, tokenized = jobs[event.key.global_id]
            if event.key.global_id in cancelled:
                continue
            if isinstance(event, BlocksAllocated) and tokenized.max_tokens > 1:
                pair.send(PEER[source], Reserve(event.key, tokenized, source))
            elif isinstance(event, Token) and event.position == 0 and not event.finish_reason:
                pair.send(PEER[source], Generate(event.key, tokenized, [[0]], source))
    assert cancelled | set(pair.finished()) == set(jobs)
    assert pair.in_use() == [0, 0]
    assert kept_by(pair.cores) == []


def kept_by(cores):
    """Returns the requests and keys that can be reached from the workers' state."""
    seen = {}
    frontier = list(cores.values())
    while frontier:
        value = frontier.pop()
        is_code = callable(value) and not hasattr(value, "__self__")
        if id(value) not in seen and not is_code:
            seen[id(value)] = value
            frontier += [value.__self__] if callable(value) else gc.get_referents(value)
    return [
        value
        for value in seen.values()
        if isinstance(value, EngineRequest | RequestKey | TokenizedRequest)
    ]
