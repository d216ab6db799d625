"""A request is taken exactly when it fits the limits, and is sent only to workers that can take it."""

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
    def __init__(self, cluster: SimulatedCluster, seen: Counter[str]) -> None:
        # Each one's prompt length, by global ID.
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
        config = self._config
        return (
            len(lengths) < config.max_queue_size
            and sum(lengths.values()) + length <= config.max_queue_tokens
        )

    def _due_refusal(self, entry: NewRequest | Request) -> type[BatonError] | None:
        if isinstance(entry, Request):
            assert entry.context_phase_params
            return (
                None if entry.context_phase_params.global_id in self.parked else InvalidRequestError
            )
        has_worker = any(
            each.state is WorkerState.READY for each in self._dispatcher.workers.values()
        )
        if self._dispatcher.is_draining or not has_worker:
            return UnavailableError
        return (
            None
            if self._fits(self._running, len(entry.tokenized.prompt_token_ids))
            else OverloadedError
        )

    def _on_submitted(self, entry: NewRequest | Request, global_id: int) -> None:
        due = self._due_refusal(entry)
        require(due is None, "{} was admitted, not refused with {}", global_id, due)
        is_new = isinstance(entry, NewRequest)
        self._running[global_id] = (
            len(entry.tokenized.prompt_token_ids)
            if isinstance(entry, NewRequest)
            else self.parked.pop(global_id)
        )
        self._seen["requests"] += is_new

    def _on_refused(self, entry: NewRequest | Request, error: BatonError) -> None:
        require(
            type(error) is self._due_refusal(entry), "a request was wrongly refused: {!r}", error
        )
        self._seen[f"refusal: {type(error).__name__}"] += 1

    def _on_response(self, response: Response) -> None:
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
                fits = (
                    len(command.tokenized.prompt_token_ids) + command.tokenized.max_tokens
                    <= worker.process.max_seq_len
                )
                require(
                    fits or command.tokenized.max_tokens == 1,
                    "{} is too long for {}",
                    command.key,
                    name,
                )
                self._seen["a context worker generates"] += not worker.role.runs_decode

    def _on_launch(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        limits = self._workers[worker.name]
        num_tokens = sum(len(chunk.token_ids) for chunk in plan.chunks)
        num_guesses = sum(chunk.is_draft for chunk in plan.chunks)
        fits = len(plan.chunks) - num_guesses <= limits.max_batch_size and num_tokens <= (
            limits.max_num_tokens or num_tokens
        )
        require(
            fits,
            "a step on {} has {} chunks and {} tokens",
            worker.name,
            len(plan.chunks),
            num_tokens,
        )
        self._seen["steps"] += 1
        self._seen["steps with guesses"] += num_guesses > 0
        tables = [table for chunk in plan.chunks for table in chunk.block_tables]
        self._seen["steps behind a window"] += any(NO_BLOCK in table for table in tables)
        self._seen["steps round a ring"] += any(
            len(distinct_blocks(each)) < len(each) - each.count(NO_BLOCK) for each in tables
        )
        self._seen["steps that look ahead"] += any(
            chunk.prev_sample_index is not None for chunk in plan.chunks
        )
