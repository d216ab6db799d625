"""The workers that are meant for one phase: that role's own, then the mixed ones."""

from collections.abc import Container, Sequence

from baton.config import Role
from baton.errors import InvalidRequestError, UnavailableError
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.routers import Router
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState


class WorkerPool:
    def __init__(self, phase: Role, own_router: Router, mixed_router: Router) -> None:
        self._phase = phase
        self._own_router = own_router
        self._mixed_router = mixed_router

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        self._workers = [
            worker
            for role in (self._phase, Role.MIXED)
            for worker in workers
            if worker.role is role
        ]
        self._router = (
            self._own_router
            if any(each.role is self._phase for each in workers)
            else self._mixed_router
        )

    def index_of(self, worker: WorkerRecord | None) -> int | None:
        return self._workers.index(worker) if worker in self._workers else None

    def ready_worker(self, index: int) -> WorkerRecord:
        if not 0 <= index < len(self._workers):
            raise InvalidRequestError(
                f"worker must be from 0 to {len(self._workers) - 1} for {self._phase}, not {index}"
            )
        if (worker := self._workers[index]).state is not WorkerState.READY:
            raise UnavailableError(f"{worker.name} is {worker.state}")
        return worker

    def pick(
        self,
        able: list[WorkerRecord],
        prompt: HashedPrompt,
        preferred: Container[WorkerRecord] = (),
    ) -> WorkerRecord:
        """While none of its own is able, a worker of the other role stands in."""
        candidates = list(filter(set(able).__contains__, self._workers)) or able
        return self._router.pick(
            list(filter(preferred.__contains__, candidates)) or candidates, prompt
        )
