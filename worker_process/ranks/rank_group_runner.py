"""Runs each step on all the ranks of a worker."""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace

from baton.messages import SamplingParams
from model_engine.step_plan import Chunk, Outcome, SamplingMetadata, StepPlan
from worker_process.ranks.rank import Rank
from worker_process.ranks.rank_group import RankGroup
from worker_process.ranks.rpc import results_of
from worker_process.ranks.table_deltas import TableEncoder

_SOME_DRAW = SamplingMetadata(SamplingParams())


class RankGroupRunner:
    """The leader is the last stage, so the earlier ones work on the steps that it has yet to collect."""

    def __init__(self, team: RankGroup, num_stages: int) -> None:
        self._rank_group = team
        self._own = team.leader.runner
        self.steps_ahead = max(self._own.steps_ahead, num_stages - 1)
        self._launched: deque[list[Future[None]]] = deque()
        self._tables = TableEncoder()

    def launch(self, plan: StepPlan) -> None:
        theirs = replace(plan, chunks=list(map(_for_followers, plan.chunks)))
        tables = self._tables.encode([chunk.block_tables for chunk in plan.chunks])
        self._launched.append(self._rank_group.post_to_followers(Rank.step, theirs, tables))
        for done in self._launched[-1]:
            done.add_done_callback(self._notice_failure)
        self._own.launch(plan)

    def collect(self) -> list[Outcome]:
        outcomes = self._own.collect()
        results_of(self._launched.popleft())
        return outcomes

    def _notice_failure(self, done: Future[None]) -> None:
        """`collect` would not, while it waits for that rank in a collective."""
        if isinstance(error := done.exception(), Exception):
            self._rank_group.fail(error)


def _for_followers(chunk: Chunk) -> Chunk:
    """They need to know which rows are drawn from, but not how, which can take a number for every token ID."""
    extras = chunk.extras and replace(chunk.extras, fork_sampling_metadata=())
    return replace(
        chunk,
        block_tables=[],
        sampling_metadata=chunk.sampling_metadata and _SOME_DRAW,
        extras=extras,
    )
