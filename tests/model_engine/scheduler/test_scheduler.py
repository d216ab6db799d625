"""The scheduler and cache manager with no model: seeded random traffic, then single decisions."""

import random
import zlib
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from baton.config import SchedulerConfig
from baton.messages import (
    BeamSettings,
    BeamStep,
    Failed,
    KvFormat,
    RequestKey,
    SlidingWindow,
    TokenizedRequest,
    WorkerInfo,
    count_state_blocks,
)
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.sliding_window import NO_BLOCK, build_window_policies, distinct_blocks
from model_engine.kv_cache.state_policy import StatePolicy
from model_engine.request import EngineRequest, RequestStatus
from model_engine.scheduler.capacity_policy import CAPACITY_POLICIES
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import BeamCandidate, SampledToken
from orchestrator.dispatch.decoding_history import BeamHistory

END = 0
QUEUED = (RequestStatus.WAITING, RequestStatus.WAITING_TO_RESERVE, RequestStatus.PREEMPTED)
IN_BATCH = (RequestStatus.RESERVED, RequestStatus.WAITING_FOR_REMOTE_KV, RequestStatus.RUNNING)


def next_token(token_ids, sequence_index):
    return zlib.crc32(bytes([sequence_index, *token_ids])) % 16


def expected_output(tokenized, sequence_index):
    output = []
    while len(output) < tokenized.max_tokens and not set(output[-1:]) & set(tokenized.end_ids):
        output.append(next_token(tokenized.prompt_token_ids + output, sequence_index))
    return output


def candidates_after(token_ids, count):
    gains = {token_id: -zlib.crc32(bytes([*token_ids, token_id])) / 2**30 for token_id in range(8)}
    best = sorted(gains, key=gains.get, reverse=True)[:count]
    return [BeamCandidate(SampledToken(token_id), gains[token_id]) for token_id in best]


def expected_beam_steps(tokenized):
    """Returns the steps of a beam search that runs alone, with blocks to spare."""
    scheduler = Scheduler(KvCacheManager(999, 1), 8, 999)
    runner = SlotRunner(1)
    scheduler.add(EngineRequest(RequestKey(0, 0), tokenized, [[]]))
    steps = []
    while scheduler.schedule():
        steps += scheduler.apply(runner.run(newest_step(scheduler)))
    return steps


def summarize(step):
    extensions = [(parent, score, token.token_id) for parent, score, token in step.extensions]
    return step.is_last, extensions


def newest_step(scheduler):
    return [(sequence, chunk) for _, sequence, chunk in scheduler._in_flight[-1]]


class SlotRunner:
    """A fake runner. In a token's KV slot it stores the cache salt and all the tokens up to it.

    With a state group, it appends each token that it computes to the state that it finds there. So
    a state is wrong for good once a token is left out or computed twice.
    """

    def __init__(self, tokens_per_block, windows=(None,), has_state=False):
        self.has_state = has_state
        self.states = {}
        self.tokens_per_block = tokens_per_block
        self.windows = windows
        self.slots = {}
        self.sampled = []

    def write(self, sequence, tables, positions):
        self.slots.update(self._entries(sequence, tables, positions))

    def check(self, sequence, tables, positions, seen_from=None):
        if seen_from is None:
            seen_from = len(positions) - 1
        expected = self._entries(sequence, tables, positions, seen_from)
        assert {slot: self.slots.get(slot) for slot in expected} == expected
        if self.has_state:
            state = self.states[tables[-1][positions[-1] // self.tokens_per_block]]
            assert state == [sequence.tokenized.cache_salt, *sequence.token_ids[: len(positions)]]

    def receive_state(self, sequence):
        prompt = sequence.tokenized.prompt_token_ids
        block = sequence.block_tables[-1][(len(prompt) - 1) // self.tokens_per_block]
        self.states[block] = [sequence.tokenized.cache_salt, *prompt]

    def advance_states(self, work):
        """No chunk may read a state that another of the step writes, whatever their order."""
        size = self.tokens_per_block
        users = defaultdict(set)
        written = set()
        for number, (sequence, chunk) in enumerate(work):
            table = chunk.block_tables[-1]
            state = [sequence.tokenized.cache_salt]
            if chunk.start:
                state = self.states[table[(chunk.start - 1) // size]]
                users[table[(chunk.start - 1) // size]].add(number)
            for position in range(chunk.start, chunk.start + len(chunk.token_ids)):
                block = table[position // size]
                state = self.states[block] = [*state, sequence.token_ids[position]]
                users[block].add(number)
                written.add(block)
        assert NO_BLOCK not in users
        assert all(len(users[block]) == 1 for block in written)

    def run(self, work):
        work = [
            (
                SimpleNamespace(tokenized=sequence.tokenized, token_ids=list(sequence.token_ids)),
                chunk,
            )
            for sequence, chunk in work
        ]
        for chunk in [chunk for _, chunk in work if chunk.extras and chunk.extras.copy_from_blocks]:
            for group, (source, table) in enumerate(
                zip(chunk.extras.copy_from_blocks, chunk.block_tables, strict=True)
            ):
                target = table[chunk.start // self.tokens_per_block]
                if group == len(self.windows):
                    self.states[target] = self.states[source]
                elif source != NO_BLOCK:
                    for offset in range(self.tokens_per_block):
                        self.slots[group, target, offset] = self.slots.get((group, source, offset))
        for sequence, chunk in work:
            end = chunk.start + len(chunk.token_ids)
            token_ids = (
                chunk.token_ids
                if chunk.prev_sample_index is None
                else [self.sampled[chunk.prev_sample_index]]
            )
            sequence.token_ids[chunk.start : end] = token_ids
            self.write(sequence, chunk.block_tables, range(chunk.start, end))
        if self.has_state:
            self.advance_states(work)
        sampled = self.sampled = []
        for sequence, chunk in work:
            end = chunk.start + len(chunk.token_ids)
            self.check(sequence, chunk.block_tables, range(end), chunk.start)
            token_ids = sequence.token_ids[:end]
            for metadata in chunk.all_sampling_metadata:
                assert metadata.position == end
                if metadata.extras:
                    sampled.append(candidates_after(token_ids, metadata.extras.num_candidates))
                else:
                    sampled.append(next_token(token_ids, metadata.sequence_index))
        return sampled

    def _entries(self, sequence, tables, positions, seen_from=0):
        """Returns what each slot should hold, unless a window hides it from `seen_from`."""
        salt = sequence.tokenized.cache_salt
        token_ids = sequence.token_ids
        size = self.tokens_per_block
        tables = tables[:-1] if self.has_state else tables
        return {
            (group, table[position // size], position % size): (salt, token_ids[: position + 1])
            for group, (window, table) in enumerate(zip(self.windows, tables, strict=True))
            for position in positions
            if not (window and window.num_sinks <= position <= seen_from - window.size)
        }


class Simulation:
    """One scheduler under random traffic. A step runs as late as it can: when it is applied."""

    def __init__(self, seed, depth, overlap_scheduling, has_state):
        rng = self.rng = random.Random(seed)
        self.depth = depth
        self.budget = rng.choice([1, 3, 8, 64])
        self.batch_size = rng.choice([1, 3, 8])
        self.num_blocks = rng.randint(4, 12)
        tokens_per_block = rng.choice([1, 2, 4])
        wide = SlidingWindow(rng.randint(5, 9), 1)
        narrow = SlidingWindow(rng.randint(1, 4), rng.choice([0, 3]))
        windows = rng.choice([[None], [None, None], [None, narrow], [wide, narrow]])
        window_policies = build_window_policies(
            windows, tokens_per_block, self.batch_size, self.budget
        )
        if window_policies[-1].max_in_use < 25:  # so that its pool is the smaller
            self.num_blocks += window_policies[-1].max_in_use
        pool_sizes = [policy.pool_size(self.num_blocks) for policy in window_policies]
        if has_state:
            window_policies.append(StatePolicy(tokens_per_block, self.batch_size))
            pool_sizes.append(rng.choice([2, 4, 5, 7, 20]))
        self.cache = KvCacheManager(
            pool_sizes, tokens_per_block, rng.random() < 0.8, window_policies
        )
        self.policy = rng.choice([*CAPACITY_POLICIES, "MAX_UTILIZATION"])
        self.scheduler = Scheduler(
            self.cache,
            self.batch_size,
            self.budget,
            overlap_scheduling,
            SchedulerConfig(capacity_scheduler_policy=self.policy),
        )
        self.runner = SlotRunner(tokens_per_block, windows, has_state)
        self.requests = []
        self.reserved = []
        self.held = []
        self.in_flight = deque()
        self.outputs = {}
        self.cut_short = set()
        self.seen = Counter()
        self.steps_to_come = {}
        self.stopped = set()
        self.have_sampled = set()

    def run(self):
        actions = [
            self.arrive,
            self.cancel,
            self.stop,
            self.receive,
            self.release,
            self.schedule,
            self.apply,
        ]
        for action in self.rng.choices(actions, weights=[3, 0.5, 0.5, 1, 1, 10, 7], k=300):
            action()
            self.check_accounts()
            self.check_statuses()
        for _ in range(10_000):
            if not self.live() and not self.in_flight:
                break
            for action in [self.receive, self.release, *[self.schedule] * self.depth, self.apply]:
                action()
        assert not self.live(), "a request never ended"
        assert self.cache.counts().in_use == 0
        assert self.scheduler.schedule() is None
        for request in self.requests:
            assert request in self.cut_short or not self.steps_to_come.get(request.key)
            for index, output in enumerate(self.outputs.get(request.key, [])):
                expected = expected_output(request.tokenized, index)
                is_short = request in self.cut_short or (request, index) in self.stopped
                assert output == (expected[: len(output)] if is_short else expected)

    def live(self):
        return [request for request in self.requests if not request.is_finished]

    def arrive(self):
        rng = self.rng
        remote = self.rng.random() < 0.3
        num_sequences = rng.choice([1, 1, 1, 2, 3])
        if count_state_blocks(num_sequences) > self.cache.num_state_blocks:
            return  # the orchestrator refuses it
        size = self.cache.tokens_per_block
        length = rng.randint(1, (self.num_blocks - num_sequences + 1) * size - 1)
        pools = {
            "num_blocks": self.num_blocks,
            "sliding_window_pools": self.cache.sliding_window_pools(),
        }
        worker_info = WorkerInfo(max_seq_len=999, kv_format=KvFormat(size), **pools)
        shared = rng.randint(0, length)
        prompt = [1] * shared + rng.choices([1, 2], k=length - shared)
        max_tokens = rng.randint(1, worker_info.max_output_tokens(length, num_sequences))
        tokenized = TokenizedRequest(
            prompt,
            max_tokens,
            end_ids=[END],
            cache_salt=rng.choice(["", "", "other"]),
            num_sequences=num_sequences,
        )
        beams = BeamSettings() if num_sequences > 1 and rng.random() < 0.5 else None
        tokenized = replace(tokenized, priority=rng.choice([0, 0.5, 1]), beam_settings=beams)
        key = RequestKey(len(self.requests), 0)
        decodes = rng.random() < 0.7 or (remote and num_sequences > 1)
        awaited_by = None if decodes else rng.choice([None, None, "a", "b"])
        request = EngineRequest(key, tokenized, [[]], decodes, awaited_by)
        begin = self.begin_beams if beams else self.begin_sequences
        begin(request, has_begun=remote)
        self.requests.append(request)
        if remote and (num_sequences == 1 or rng.random() < 0.7):
            self.reserved += self.scheduler.reserve(request)
        else:
            self.scheduler.add(request)

    def begin_sequences(self, request, has_begun):
        whole = [
            expected_output(request.tokenized, index)
            for index in range(request.tokenized.num_sequences)
        ]
        outputs = [ids[: self.rng.randint(1, len(ids))] if has_begun else [] for ids in whole]
        finished = [index for index, ids in enumerate(whole) if outputs[index] == ids]
        if len(finished) == len(whole):
            outputs = [[] for _ in whole]
            finished = []
        self.outputs[request.key] = outputs
        request.continue_from(outputs, finished)

    def begin_beams(self, request, has_begun):
        steps = self.steps_to_come[request.key] = deque(expected_beam_steps(request.tokenized))
        history = BeamHistory(request.tokenized, num_returned=request.tokenized.num_sequences)
        for _ in range(self.rng.randrange(len(steps)) if has_begun else 0):
            history.add(steps.popleft())
        command = history.build_generate(request.key, None)
        request.continue_from(command.output_token_ids, beam_scores=command.beam_scores)

    def stop(self):
        """Stops a sequence as a stop string does, once it has had a token from this scheduler."""
        several = [
            request
            for request in self.live()
            if request.decodes and len(self.outputs.get(request.key, [])) > 1
        ]
        if begun := [request for request in several if request in self.have_sampled]:
            request = self.rng.choice(begun)
            index = self.rng.randrange(request.tokenized.num_sequences)
            self.stopped.add((request, index))
            self.scheduler.stop_sequence(request, index)
            self.seen["stopped"] += 1

    def cancel(self):
        if live := self.live():
            request = self.rng.choice(live)
            self.seen["ended in flight"] += request.num_chunks_in_flight > 0
            self.cut_short.add(request)
            self.scheduler.end(request)

    def receive(self):
        """Delivers all, some or none of a reserved request's remote KV."""
        request = self.reserved.pop(0) if self.reserved else None
        if request and not request.is_finished:
            (sequence,) = request.sequences
            length = len(request.tokenized.prompt_token_ids)
            received = self.rng.choice([length, self.rng.randint(0, length)])
            self.runner.write(
                sequence, sequence.block_tables, range(sequence.num_computed, received)
            )
            if self.cache.has_state and received == length:
                self.runner.receive_state(sequence)
            self.scheduler.start_reserved(request, received)
            self.seen["received"] += 1

    def release(self):
        """Ends a hold, after checking that its KV is still intact."""
        request = self.held.pop(0) if self.held else None
        if request and not request.is_finished:
            (sequence,) = request.sequences
            end = (
                len(request.tokenized.prompt_token_ids)
                if request.unforked
                else sequence.num_computed
            )
            self.runner.check(sequence, sequence.block_tables, range(end))
            self.scheduler.end(request)
            self.seen["released"] += 1

    def schedule(self):
        if len(self.in_flight) == self.depth:
            return
        self.reserved += self.scheduler.reserve_waiting()
        running = list(self.scheduler.running)
        plan = self.scheduler.schedule()
        for preempted in set(running) - set(self.scheduler.running):
            assert preempted.status is RequestStatus.PREEMPTED
            assert preempted.decodes
            assert self.policy == "MAX_UTILIZATION"
            self.seen["preempted"] += 1
        if plan:
            assert 0 < sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.budget
            for chunk in plan.chunks:
                self.seen["overlapped"] += chunk.prev_sample_index is not None
                self.seen["copied"] += bool(chunk.extras and chunk.extras.copy_from_blocks)
            self.in_flight.append(newest_step(self.scheduler))

    def apply(self):
        if not self.in_flight:
            return
        ended = {request.key for request in self.requests if request.is_finished}
        outputs = self.scheduler.apply(self.runner.run(self.in_flight.popleft()))
        for output in outputs:
            request = self.requests[output.key.global_id]
            assert output.key not in ended
            assert request not in self.held
            if isinstance(output, BeamStep):
                self.take_beam_step(request, output)
            else:
                self.take_token(request, output)
            assert output.cached_tokens <= len(request.tokenized.prompt_token_ids)
            self.seen["hit"] += output.cached_tokens > 0
        for request in dict.fromkeys(self.requests[output.key.global_id] for output in outputs):
            self.have_sampled.add(request)
            if not request.is_finished and not request.decodes:
                self.scheduler.hold(request, on_dropped=partial(self.on_dropped, request))
                self.held.append(request)
                self.cut_short.add(request)

    def take_token(self, request, token):
        output = self.outputs[token.key][token.sequence_index]
        assert token.position == len(output)
        output.append(token.token_id)
        is_complete = output == expected_output(request.tokenized, token.sequence_index)
        assert bool(token.finish_reason) == is_complete

    def take_beam_step(self, request, step):
        assert summarize(step) == summarize(self.steps_to_come[step.key].popleft())
        self.seen["beam step"] += 1

    def on_dropped(self, request):
        self.seen["hold dropped"] += 1
        self.scheduler.end(request)

    def check_accounts(self):
        tables = [
            sequence.block_tables for request in self.requests for sequence in request.sequences
        ]
        owned = {
            (group, block)
            for block_tables in tables
            for group, table in enumerate(block_tables)
            for block in distinct_blocks(table)
        }
        borrowers = [
            sequence
            for request in self.requests
            for sequence in request.sequences
            if sequence.borrowed_blocks
        ]
        owned |= {
            pair
            for sequence in borrowers
            for pair in enumerate(sequence.borrowed_blocks)
            if pair[1] != NO_BLOCK
        }
        assert self.cache.counts().in_use == len(owned)
        active = [request for request in self.live() if request not in self.held]
        assert sum(bool(request.sequences[0].block_tables) for request in active) <= self.batch_size

    def check_statuses(self):
        """Checks that each request is in the one queue that its status names."""
        admission = self.scheduler._admission
        expected = defaultdict(list)
        for request, bucket in admission._queue._bucket_keys.items():
            expected[request].append(bucket.status)
        for status, requests in [
            (RequestStatus.RUNNING, self.scheduler.running),
            (RequestStatus.RESERVED, self.scheduler._reserved),
            (RequestStatus.WAITING_FOR_REMOTE_KV, set(self.reserved) & set(admission._batch)),
            (RequestStatus.HELD, admission._holds.awaited + admission._holds.leased),
        ]:
            for request in requests:
                expected[request].append(status)
        assert expected == {request: [request.status] for request in self.live()}
        for request in expected:
            is_queued = request.status in QUEUED
            assert is_queued == (request in admission._queue._bucket_keys)
            assert is_queued != bool(request.sequences[0].block_tables)
            assert (request in admission._batch) == (request.status in IN_BATCH)


@pytest.mark.parametrize(
    ("depth", "overlap_scheduling"), [(1, False), (2, False), (3, False), (2, True), (3, True)]
)
@pytest.mark.parametrize(("has_state", "num_seeds"), [(False, 150), (True, 50)])
@pytest.mark.slow
def test_random_traffic(depth, overlap_scheduling, has_state, num_seeds):
    seen = Counter()
    for seed in range(num_seeds):
        simulation = Simulation(seed, depth, overlap_scheduling, has_state)
        try:
            simulation.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += simulation.seen
    assert bool(seen.pop("overlapped", 0)) == overlap_scheduling
    assert set(seen) == {
        "ended in flight",
        "received",
        "released",
        "preempted",
        "hit",
        "hold dropped",
        "stopped",
        "copied",
        "beam step",
    }


def make_scheduler(num_blocks, max_num_tokens=64):
    return Scheduler(
        KvCacheManager(num_blocks, tokens_per_block=4),
        max_batch_size=8,
        max_num_tokens=max_num_tokens,
    )


def make_request(prompt, max_tokens=1, output=(), global_id=0, **settings):
    tokenized = TokenizedRequest(prompt, max_tokens, **settings)
    return EngineRequest(RequestKey(global_id, 0), tokenized, [list(output)])


def add(scheduler, *arguments, **settings):
    request = make_request(*arguments, **settings)
    scheduler.add(request)
    return request


def drain(scheduler):
    tokens = []
    while plan := scheduler.schedule():
        tokens += scheduler.apply([1 for chunk in plan.chunks if chunk.sampling_metadata])
    return tokens


def cached_tokens(scheduler, prompt, **settings):
    add(scheduler, prompt, **settings)
    return drain(scheduler)[0].cached_tokens


def test_a_long_prompt_does_not_stall_a_stream():
    scheduler = make_scheduler(32, max_num_tokens=8)
    add(scheduler, [1] * 40)
    scheduler.schedule()
    scheduler.apply([])
    stream = make_request([2] * 3, max_tokens=5, output=[7])
    assert scheduler.reserve(stream)
    scheduler.start_reserved(stream, 3)
    assert [chunk.token_ids for chunk in scheduler.schedule().chunks] == [[7], [1] * 7]


def test_prompts_that_fill_the_pool_exactly_both_finish():
    scheduler = make_scheduler(7)
    add(scheduler, [2] * 16, max_tokens=9)
    add(scheduler, [3] * 12, max_tokens=9)
    assert len(drain(scheduler)) == 18


def test_cache_is_shared_only_under_one_salt():
    scheduler = make_scheduler(16)
    hits = [cached_tokens(scheduler, [1] * 9, cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 8]


def test_a_preempted_request_does_not_count_its_own_blocks_as_cached():
    scheduler = make_scheduler(6)
    add(scheduler, [2] * 8, max_tokens=6)
    preempted = add(scheduler, [3] * 8, max_tokens=8)
    tokens = []
    while preempted.sequences[0].block_tables or not tokens:
        tokens += scheduler.apply([1] * len(scheduler.schedule().chunks))
    assert preempted.status is not RequestStatus.FINISHED
    assert {token.cached_tokens for token in drain(scheduler)} == {0}


def test_a_prompt_that_does_not_decode_here_is_never_preempted():
    scheduler = make_scheduler(7, max_num_tokens=4)
    stream = add(scheduler, [2] * 3, max_tokens=20)
    prompt = EngineRequest(
        RequestKey(1, 0), TokenizedRequest([3] * 20, max_tokens=2), [[]], decodes=False
    )
    scheduler.add(prompt)
    progress = []
    while not prompt.sequences[0].num_outputs:
        scheduler.apply([1 for chunk in scheduler.schedule().chunks if chunk.sampling_metadata])
        progress.append(prompt.sequences[0].num_computed)
    assert progress == sorted(progress)
    assert not stream.sequences[0].block_tables


def test_a_sequence_that_has_ended_frees_its_batch_slot():
    scheduler = make_scheduler(40)
    for global_id in (1, 2):
        add(scheduler, [1], max_tokens=9, global_id=global_id, end_ids=[END], num_sequences=4)
    scheduler.schedule()
    scheduler.apply([1] * 8)
    waiting = add(scheduler, [2] * 3, max_tokens=5)
    scheduler.schedule()
    assert waiting not in scheduler.running
    scheduler.apply([END] + [1] * 7)
    scheduler.schedule()
    assert waiting in scheduler.running


def test_a_request_whose_sequences_fill_the_batch_leaves_others_half_of_it():
    scheduler = make_scheduler(40)
    add(scheduler, [1], max_tokens=9, num_sequences=8)
    scheduler.schedule()
    scheduler.apply([1] * 8)
    others = [add(scheduler, [2], max_tokens=5) for _ in range(6)]
    scheduler.schedule()
    assert [request in scheduler.running for request in others] == [True] * 4 + [False] * 2


def test_pinned_blocks_outlast_their_request():
    scheduler = make_scheduler(8)
    request = add(scheduler, [1] * 9)
    scheduler.pin(request)
    drain(scheduler)
    assert (request.is_finished, scheduler.cache.counts().in_use) == (True, 3)
    scheduler.unpin(request)
    assert scheduler.cache.counts().in_use == 0


def test_eviction_takes_the_tail_of_the_oldest_prefix():
    scheduler = make_scheduler(6)
    hits = [
        cached_tokens(scheduler, prompt) for prompt in ([1] * 9, [2] * 9, [3] * 9, [2] * 9, [1] * 9)
    ]
    assert hits == [0, 0, 0, 8, 4]


def test_reserved_blocks_are_hits_only_once_received():
    scheduler = make_scheduler(16)
    reserved = make_request([1] * 9, max_tokens=2, output=[7])
    assert scheduler.reserve(reserved)
    assert cached_tokens(scheduler, [1] * 5) == 0
    scheduler.start_reserved(reserved, 9)
    drain(scheduler)
    assert cached_tokens(scheduler, [1] * 9) == 8


def test_a_reservation_waits_until_the_host_tier_has_copied_its_blocks():
    cache = KvCacheManager(4, tokens_per_block=4, num_host_blocks=4)
    scheduler = Scheduler(cache, max_batch_size=8, max_num_tokens=64)
    cached_tokens(scheduler, [1] * 16)
    cancelled = make_request([2] * 5, max_tokens=2, output=[7])
    remote = make_request([3] * 5, max_tokens=2, output=[7])
    assert not scheduler.reserve(cancelled)
    assert cancelled.status is RequestStatus.RESERVED
    scheduler.end(cancelled)
    assert not scheduler.reserve(remote)
    assert remote.status is RequestStatus.RESERVED
    cache.copies.num_done += len(cache.take_copies())
    assert scheduler.reserve_waiting() == [remote]
    assert remote.status is RequestStatus.WAITING_FOR_REMOTE_KV
    assert cancelled.status is RequestStatus.FINISHED


def test_a_reservation_does_not_overtake_a_waiting_request():
    scheduler = make_scheduler(16)
    add(scheduler, [1])
    remote = make_request([2])
    assert not scheduler.reserve(remote)
    drain(scheduler)
    assert scheduler.reserve_waiting() == [remote]


def test_a_sample_with_no_token_fails_only_its_request():
    scheduler = make_scheduler(16)
    add(scheduler, [1], max_tokens=3)
    add(scheduler, [2], max_tokens=3)
    scheduler.schedule()
    failed, token = scheduler.apply([None, 5])
    assert isinstance(failed, Failed)
    assert token.token_id == 5
    assert len(drain(scheduler)) == 2
    assert scheduler.cache.counts().in_use == 0


def test_newer_prompts_do_not_starve_a_reservation():
    scheduler = make_scheduler(8)
    running, remote, newer = (
        make_request([global_id] * length, max_tokens=2, global_id=global_id)
        for global_id, length in enumerate([8, 26, 2], start=1)
    )
    scheduler.add(running)
    scheduler.schedule()
    scheduler.apply([5])
    assert not scheduler.reserve(remote)
    scheduler.add(newer)
    # The newer request would fit, but it is not its turn.
    assert len(scheduler.schedule().chunks) == 1
    scheduler.apply([5])
    assert scheduler.reserve_waiting() == [remote]


@pytest.mark.parametrize("num_stages", [2, 3])
@pytest.mark.parametrize("num_recovered", [75, 110, 300])
def test_in_a_pipeline_sequences_that_are_out_of_step_hold_up_no_other_stream(
    num_stages, num_recovered
):
    scheduler = Scheduler(KvCacheManager(999, 16), 64, 256, num_stages=num_stages)
    in_flight = deque()
    turns = []
    # These sequences catch up in different steps.
    recovered = [[2 + index] * num_recovered for index in range(4)]
    tokenized = TokenizedRequest([1] * 37, max_tokens=999, num_sequences=4)
    scheduler.add(EngineRequest(RequestKey(0, 0), tokenized, recovered))
    for step in range(80):
        if step == 40:
            add(scheduler, [9] * 20, max_tokens=999, global_id=1)
        if plan := scheduler.schedule():
            in_flight.append(plan)
        if not plan or len(in_flight) == num_stages:
            chunks = in_flight.popleft().chunks
            events = scheduler.apply([7 for chunk in chunks for _ in chunk.all_sampling_metadata])
            if step > 50:
                turns += {event.key.global_id for event in events}
    assert turns.count(1) >= turns.count(0) - 1 > 2


def test_a_long_prompt_leaves_several_sequences_enough_blocks_in_a_windowed_pool():
    windows = [None, SlidingWindow(16)]
    policies = build_window_policies(windows, 4, max_batch_size=8, max_num_tokens=16)
    cache = KvCacheManager(1000, 4, window_policies=policies)
    worker_info = WorkerInfo(
        max_seq_len=4000,
        kv_format=KvFormat(4),
        num_blocks=1000,
        sliding_window_pools=cache.sliding_window_pools(),
    )
    assert cache.pools[1].num_free * 4 < 2000
    scheduler = Scheduler(cache, 8, 16)
    runner = SlotRunner(4, windows)
    request = add(
        scheduler, [1] * 2000, max_tokens=worker_info.max_output_tokens(2000, 2), num_sequences=2
    )
    assert request.tokenized.max_tokens > 300
    request.continue_from([[2] * (request.tokenized.max_tokens - 1)] * 2, [])
    runner.write = runner.check = lambda *_: None
    while scheduler.schedule():
        scheduler.apply(runner.run(newest_step(scheduler)))
    assert request.is_finished
