"""A worker as a Ray actor."""

from typing import Any

import ray

from orchestrator.garbage import lighter_collections
from orchestrator.supervision.wire import Invitation
from orchestrator.supervision.worker_end import WorkerEnd
from worker_process.worker import Worker, WorkerSettings


class WorkerActor:
    def __init__(self, settings: WorkerSettings) -> None:
        self._name, self._node = settings.name, ray.util.get_node_ip_address()
        self._worker = Worker(settings, self._node)

    def __repr__(self) -> str:
        return self._name  # Ray puts this before each line that the worker logs

    def call(self, method: str, *arguments: Any) -> Any:
        with lighter_collections():
            return getattr(self._worker, method)(*arguments)

    def listen(self) -> Invitation:
        self._end = WorkerEnd(self._node)
        return self._end.invitation

    def serve(self) -> None:
        """Lasts as long as the worker does, so its error tells the orchestrator what happened."""
        with lighter_collections():
            self._end.serve(self._worker)
