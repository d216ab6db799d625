"""A worker as a Ray actor."""

from collections.abc import Iterator
from typing import Any

import ray

from orchestrator.supervision import wire
from worker_process.worker import Worker, WorkerSettings

_REPORTS_PER_CALL = 1000  # Ray keeps some state for each item until its call ends


class WorkerActor:
    def __init__(self, settings: WorkerSettings) -> None:
        self._name = settings.name
        self._worker = Worker(settings, ray.util.get_node_ip_address())

    def __repr__(self) -> str:
        return self._name  # Ray puts this before each line that the worker logs

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)

    def submit(self, commands: bytes) -> None:
        self._worker.submit(wire.decode_commands(commands))

    def reports(self) -> Iterator[bytes]:
        for _ in range(_REPORTS_PER_CALL):
            yield wire.encode_report(self._worker.next_report())
