"""Where each request is, going by the messages alone, so that faults can be aimed and counted."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton import messages
from baton.messages import RequestKey, WorkerCommand, WorkerReport
from baton.response import Response
from model_engine.step_plan import StepPlan
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.worker import SimulatedWorker


class Stage(StrEnum):
    QUEUED = "queued"
    PREFILL = "in prefill"
    HELD = "held"
    TRANSFER = "in transfer"
    DECODE = "decoding"


@dataclass
class Place:
    key: RequestKey
    stage: Stage = Stage.QUEUED
    workers: list[str] = field(default_factory=list)


class Stages:
    def __init__(self, hooks: ClusterHooks) -> None:
        self.places: dict[int, Place] = {}  # by global ID
        self._global_ids: dict[int, int] = {}  # by seed
        hooks.commanded.add(self._on_commands)
        hooks.launched.add(self._on_launch)
        hooks.published.add(self._on_news)
        hooks.responded.add(self._on_response)

    def on(self, *worker_names: str) -> list[Stage]:
        """Of the requests that involve all these workers."""
        return [
            each.stage
            for each in self.places.values()
            if all(name in each.workers for name in worker_names)
        ]

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        for command in commands:
            if isinstance(command, messages.Prefill | messages.Reserve | messages.Generate):
                global_id = self._global_ids[command.tokenized.sampling.seed] = (
                    command.key.global_id
                )
                if global_id not in self.places or self.places[global_id].key != command.key:
                    self.places[global_id] = Place(command.key)
                self.places[global_id].workers.append(name)

    def _on_launch(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        for chunk in plan.chunks:
            place = (
                self.places.get(self._global_ids[chunk.sampling_metadata.sampling.seed])
                if chunk.sampling_metadata
                else None
            )
            if place and place.stage is Stage.QUEUED:
                place.stage = Stage.PREFILL

    def _on_news(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, messages.LinkMessage):
                continue
            if (place := self.places.get(event.key.global_id)) is None or place.key != event.key:
                continue
            if isinstance(event, messages.BlocksAllocated):
                place.stage = Stage.PREFILL
            elif isinstance(event, messages.Offer):
                place.stage = Stage.TRANSFER
            elif isinstance(event, messages.KvReceived) or (
                isinstance(event, messages.Token) and event.position
            ):
                place.stage = Stage.DECODE
                place.workers = [worker.name]
            elif isinstance(event, messages.Token) and place.stage is Stage.PREFILL:
                place.stage = Stage.HELD

    def _on_response(self, response: Response) -> None:
        if response.is_final and not (response.result and response.result.context_phase_params):
            self.places.pop(response.global_id, None)
