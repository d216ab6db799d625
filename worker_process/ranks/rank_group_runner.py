"""Runs each step on all the ranks of a sharded worker. follower_runner.py is the other end."""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace

from baton.messages import SamplingParams
from model_engine.step_plan import Chunk, Outcome, SamplingMetadata, StepPlan
from worker_process.ranks.rank import Rank
from worker_process.ranks.rank_group import RankGroup
from worker_process.ranks.rpc import wait_for_results
from worker_process.ranks.table_deltas import TableEncoder

_PLACEHOLDER_SAMPLING = SamplingMetadata(SamplingParams())


class RankGroupRunner:
    """A StepRunner that sends each step plan to the followers, and then runs it on the leader.

    The leader is in the last pipeline stage, so the earlier stages work on the steps that it has
    yet to collect.
    """

    def __init__(self, rank_group: RankGroup, num_stages: int) -> None:
        self._rank_group = rank_group
        self._leader_runner = rank_group.leader.runner
        self.steps_ahead = max(self._leader_runner.steps_ahead, num_stages - 1)
        self._launched: deque[list[Future[None]]] = deque()  # each step's replies, oldest first
        self._table_encoder = TableEncoder()

    def launch(self, plan: StepPlan) -> None:
        follower_plan = replace(plan, chunks=list(map(_strip_for_followers, plan.chunks)))
        deltas = self._table_encoder.encode([chunk.block_tables for chunk in plan.chunks])
        replies = self._rank_group.enqueue_on_followers(Rank.enqueue_step, follower_plan, deltas)
        self._launched.append(replies)
        for reply in replies:
            reply.add_done_callback(self._report_failure)
        self._leader_runner.launch(plan)

    def collect(self) -> list[Outcome]:
        outcomes = self._leader_runner.collect()
        wait_for_results(self._launched.popleft())
        return outcomes

    def _report_failure(self, reply: Future[None]) -> None:
        """Fails the worker if a follower's step failed.

        `collect` would never see the error, while it waits for that rank in a collective.
        """
        error = reply.exception()
        if isinstance(error, Exception):
            self._rank_group.on_failure(error)


def _strip_for_followers(chunk: Chunk) -> Chunk:
    """Returns a chunk without its block tables, which go as deltas, and its sampling settings.

    Followers need to know which rows are sampled from, but not how. A logit bias can be as large as
    the vocabulary.
    """
    return replace(
        chunk,
        block_tables=[],
        sampling_metadata=chunk.sampling_metadata and _PLACEHOLDER_SAMPLING,
        extras=chunk.extras and replace(chunk.extras, fork_sampling_metadata=()),
    )
