"""When the scheduler proposes draft tokens, with fake models that mostly say 1."""

from collections import deque

import pytest

from baton.config import SpeculativeConfig
from baton.messages import LogitsRules, RequestKey, TokenizedRequest
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest
from model_engine.scheduler.scheduler import Scheduler
from model_engine.spec_decode.draft_length import StepCosts
from model_engine.spec_decode.draft_model import DraftModelProposer
from model_engine.spec_decode.lookahead import LookaheadProposer
from model_engine.spec_decode.speculator import Speculator

CONFIG = SpeculativeConfig(
    decoding_type="DraftTarget", speculative_model="draft", max_draft_len=3, adaptive=False
)


class Loop:
    def __init__(self, overlap_scheduling):
        cache = KvCacheManager(999, 4)
        self.draft_cache = KvCacheManager(999, 4)
        costs = StepCosts({1: 1.0, 8: 2.0})
        proposer = DraftModelProposer(
            CONFIG, self.draft_cache, costs, costs, 9, max_positions=999, max_num_tokens=64
        )
        self.scheduler = Scheduler(
            cache, 8, 64, overlap_scheduling, speculator=Speculator(cache, 8, proposer)
        )
        self.depth = 1 + overlap_scheduling
        self.in_flight = deque()

    def add(self, *arguments, **settings):
        request = EngineRequest(RequestKey(0, 0), TokenizedRequest(*arguments, **settings), [[]])
        self.scheduler.add(request)
        return request

    def launch(self):
        while len(self.in_flight) < self.depth and (plan := self.scheduler.schedule()):
            self.in_flight.append(plan)
            if plan.is_for_draft_model:
                self._finish()

    def step(self):
        """Runs the target's next step, and returns its chunks."""
        self.launch()
        return self._finish()

    def _finish(self):
        plan = self.in_flight.popleft()
        self.scheduler.apply([1 for chunk in plan.chunks for _ in chunk.all_sampling_metadata])
        return plan.chunks


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_requests_that_came_apart_share_their_steps_and_their_drafting(overlap_scheduling):
    loop = Loop(overlap_scheduling)
    for first in range(3):
        loop.add([first, 2, 3], 200)
        loop.step()
        loop.step()
        loop.launch()  # so that the next one comes during a step
    loop.step()
    for _ in range(5):
        assert [chunk.is_draft for chunk in loop.step()] == [False, True, True, True] * 3


def test_the_draft_model_frees_an_ended_request_while_prompts_keep_the_worker_busy():
    loop = Loop(overlap_scheduling=False)
    request = loop.add([2] * 20, 200)
    loop.step()
    loop.step()
    assert loop.draft_cache.counts().in_use
    loop.add([3] * 500, 1)
    loop.step()
    loop.scheduler.end(request)
    loop.step()
    assert loop.draft_cache.counts().in_use == 0


def test_a_post_processor_is_never_shown_a_draft_token():
    loop = Loop(overlap_scheduling=False)
    loop.add([2, 3], 200, logits_rules=LogitsRules(post_processors=["mine"]))
    assert [len(loop.step()) for _ in range(4)] == [1] * 4


def test_lookaheads_window_finds_what_the_sequence_has_never_had():
    """The model counts upwards, so no n-gram of the prompt or the output ever comes again."""
    cache = KvCacheManager(999, 4)
    config = SpeculativeConfig(decoding_type="Lookahead", adaptive=False)
    scheduler = Scheduler(
        cache, 8, 64, speculator=Speculator(cache, 8, LookaheadProposer(config, 999))
    )
    scheduler.add(EngineRequest(RequestKey(0, 0), TokenizedRequest([40, 30, 20, 10, 0], 50), [[]]))
    steps = []
    while plan := scheduler.schedule():
        tokens = scheduler.apply([chunk.token_ids[-1] + 1 for chunk in plan.chunks])
        steps.append([token.token_id for token in tokens])
    assert [token_id for step in steps for token_id in step] == list(range(1, 51))
    assert max(map(len, steps)) >= 4
    assert len(steps) < 35


@pytest.mark.parametrize(("period", "proposes"), [(7, True), (999, False)])
def test_where_rows_are_costly_lookahead_still_tries_the_ngrams_that_come_again(period, proposes):
    cache = KvCacheManager(999, 4)
    config = SpeculativeConfig(decoding_type="Lookahead")
    speculator = Speculator(cache, 8, LookaheadProposer(config, 999), StepCosts({1: 1.0, 8: 2.0}))
    scheduler = Scheduler(cache, 8, 64, speculator=speculator)
    scheduler.add(EngineRequest(RequestKey(0, 0), TokenizedRequest([0], 100), [[]]))
    while plan := scheduler.schedule():
        scheduler.apply([(chunk.token_ids[-1] + 1) % period for chunk in plan.chunks])
    if proposes:
        assert speculator.num_accepted > 50
    else:
        assert speculator.num_checked == 0
