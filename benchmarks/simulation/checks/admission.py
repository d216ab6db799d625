"""Checks admission: a request is accepted exactly when it fits the cluster's limits.

It also checks that a request goes only to workers that can take it, and that no step passes its
worker's limits.
"""

from collections import Counter

from baton.errors import BatonError, InvalidRequestError, OverloadedError, UnavailableError
from baton.messages import Generate, Reserve, WorkerCommand
from baton.request import Request
from baton.response import Response
from benchmarks.simulation.checks.violation import require
from model_engine.kv_cache.sliding_window import NO_BLOCK, distinct_blocks
from model_engine.step_plan import StepPlan
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.simulator.cluster import SimulatedCluster
from orchestrator.simulator.worker import SimulatedWorker


class AdmissionCheck:
    """A second count of the running and parked requests, to check the dispatcher's against."""

    def __init__(self, cluster: SimulatedCluster, seen: Counter[str]) -> None:
        # These map global IDs to prompt lengths. A parked request is between its two phases.
        self.parked: dict[int, int] = {}
        self._running: dict[int, int] = {}
        self._config = cluster.config
        self._dispatcher = cluster.dispatcher
        self._seen = seen
        self._workers = {name: worker for name, _, worker in cluster.config.workers()}
        hooks = cluster.hooks
        hooks.submitted.add(self._on_submitted)
        hooks.refused.add(self._on_refused)
        hooks.cancelled.add(lambda global_id: self.parked.pop(global_id, None))
        hooks.responded.add(self._on_response)
        hooks.commanded.add(self._on_commands)
        hooks.launched.add(self._on_launch)

    def _fits(self, lengths: dict[int, int], length: int) -> bool:
        """Returns whether one more prompt of this length fits the queue's limits beside these."""
        config = self._config
        return (
            len(lengths) < config.max_queue_size
            and sum(lengths.values()) + length <= config.max_queue_tokens
        )

    def _expected_refusal(self, entry: NewRequest | Request) -> type[BatonError] | None:
        """Returns the error that the request must be refused with, or None if it must be taken."""
        if isinstance(entry, Request):
            assert entry.context_phase_params
            is_parked = entry.context_phase_params.global_id in self.parked
            return None if is_parked else InvalidRequestError
        workers = self._dispatcher.workers.values()
        has_worker = any(worker.state is WorkerState.READY for worker in workers)
        if self._dispatcher.is_draining or not has_worker:
            return UnavailableError
        if not self._fits(self._running, len(entry.tokenized.prompt_token_ids)):
            return OverloadedError
        return None

    def _on_submitted(self, entry: NewRequest | Request, global_id: int) -> None:
        expected = self._expected_refusal(entry)
        require(expected is None, "{} was admitted, not refused with {}", global_id, expected)
        if isinstance(entry, NewRequest):
            self._running[global_id] = len(entry.tokenized.prompt_token_ids)
            self._seen["requests"] += 1
        else:
            self._running[global_id] = self.parked.pop(global_id)

    def _on_refused(self, entry: NewRequest | Request, error: BatonError) -> None:
        expected = self._expected_refusal(entry)
        require(type(error) is expected, "a request was wrongly refused: {!r}", error)
        self._seen[f"refusal: {type(error).__name__}"] += 1

    def _on_response(self, response: Response) -> None:
        """Ends a phase. A context result is parked, which pushes out the oldest if need be."""
        if response.is_final:
            length = self._running.pop(response.global_id)
            if response.result and response.result.context_phase_params:
                while not self._fits(self.parked, length):
                    del self.parked[next(iter(self.parked))]
                    self._seen["context result pushed out"] += 1
                self.parked[response.global_id] = length

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        worker = self._dispatcher.workers[name]
        require(worker.is_alive, "{} was sent commands while it was {}", name, worker.state)
        for command in commands:
            if isinstance(command, Reserve | Generate):
                tokenized = command.tokenized
                seq_len = len(tokenized.prompt_token_ids) + tokenized.max_tokens
                fits = seq_len <= worker.info.max_seq_len or tokenized.max_tokens == 1
                require(fits, "{} is too long for {}", command.key, name)
                self._seen["a context worker generates"] += not worker.role.runs_decode

    def _on_launch(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        limits = self._workers[worker.name]
        num_tokens = sum(len(chunk.token_ids) for chunk in plan.chunks)
        num_draft_tokens = sum(chunk.is_draft for chunk in plan.chunks)
        num_sequences = len(plan.chunks) - num_draft_tokens
        max_num_tokens = limits.max_num_tokens or num_tokens
        require(
            num_sequences <= limits.max_batch_size and num_tokens <= max_num_tokens,
            "a step on {} has {} chunks and {} tokens",
            worker.name,
            len(plan.chunks),
            num_tokens,
        )
        self._seen["steps"] += 1
        self._seen["steps with draft tokens"] += num_draft_tokens > 0
        state_group = worker.engine.kv_format.state_group
        self._seen["steps with a state"] += state_group is not None
        tables = [table for chunk in plan.chunks for table in chunk.block_tables[:state_group]]
        self._seen["steps behind a window"] += any(NO_BLOCK in table for table in tables)
        self._seen["steps round a ring"] += any(
            len(distinct_blocks(table)) < len(table) - table.count(NO_BLOCK) for table in tables
        )
        self._seen["steps with overlap scheduling"] += any(
            chunk.prev_sample_index is not None for chunk in plan.chunks
        )
