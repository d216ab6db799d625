"""Tracks each request's stage from the messages alone, so that faults can be aimed and counted."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton import messages
from baton.messages import RequestKey, WorkerCommand, WorkerReport
from baton.response import Response
from model_engine.step_plan import StepPlan
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.worker import SimulatedWorker


class Stage(StrEnum):
    """How far a request has come. Its value is part of the names in the coverage report."""

    QUEUED = "queued"
    PREFILL = "in prefill"
    HELD = "held"
    TRANSFER = "in transfer"
    DECODE = "decoding"


@dataclass
class RequestLocation:
    """The stage of a request's latest attempt, and the workers that the attempt involves."""

    key: RequestKey
    stage: Stage = Stage.QUEUED
    workers: list[str] = field(default_factory=list)


class StageTracker:
    """The location of every request that has not ended."""

    def __init__(self, hooks: ClusterHooks) -> None:
        self.locations: dict[int, RequestLocation] = {}  # by global ID
        self._global_ids: dict[int, int] = {}  # by seed
        hooks.commanded.add(self._on_commands)
        hooks.launched.add(self._on_launch)
        hooks.published.add(self._on_published)
        hooks.responded.add(self._on_response)

    def on(self, *worker_names: str) -> list[Stage]:
        """Returns the stages of the requests that involve all of these workers."""
        return [
            location.stage
            for location in self.locations.values()
            if all(name in location.workers for name in worker_names)
        ]

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        for command in commands:
            if isinstance(command, messages.Prefill | messages.Reserve | messages.Generate):
                global_id = command.key.global_id
                self._global_ids[command.tokenized.sampling.seed] = global_id
                if global_id not in self.locations or self.locations[global_id].key != command.key:
                    self.locations[global_id] = RequestLocation(command.key)
                self.locations[global_id].workers.append(name)

    def _on_launch(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        for chunk in plan.chunks:
            if chunk.sampling_metadata:
                global_id = self._global_ids[chunk.sampling_metadata.sampling.seed]
                location = self.locations.get(global_id)
                if location and location.stage is Stage.QUEUED:
                    location.stage = Stage.PREFILL

    def _on_published(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, messages.LinkMessage):
                continue
            location = self.locations.get(event.key.global_id)
            if location is None or location.key != event.key:
                continue
            if isinstance(event, messages.BlocksAllocated):
                location.stage = Stage.PREFILL
            elif isinstance(event, messages.Offer):
                location.stage = Stage.TRANSFER
            elif isinstance(event, messages.KvReceived) or (
                isinstance(event, messages.Token) and event.position
            ):
                location.stage = Stage.DECODE
                location.workers = [worker.name]
            elif isinstance(event, messages.Token) and location.stage is Stage.PREFILL:
                location.stage = Stage.HELD

    def _on_response(self, response: Response) -> None:
        if response.is_final and not (response.result and response.result.context_phase_params):
            self.locations.pop(response.global_id, None)
