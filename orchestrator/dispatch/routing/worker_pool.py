"""The workers that are meant for one phase, context (prefill) or generation (decode)."""

from collections.abc import Container, Sequence

from baton.config import Role
from baton.errors import InvalidRequestError, UnavailableError
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.routers import Router
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState


class WorkerPool:
    """One phase's workers and their router. The role's own workers come first, then mixed ones.

    A client names a worker by its index in that order. The router is that of the role's section,
    or of the mixed section while the role has no workers.
    """

    def __init__(self, phase: Role, own_router: Router, mixed_router: Router) -> None:
        self._phase = phase
        self._own_router = own_router
        self._mixed_router = mixed_router

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        """Selects the pool's workers from all those of the cluster."""
        own = [worker for worker in workers if worker.role is self._phase]
        mixed = [worker for worker in workers if worker.role is Role.MIXED]
        self._workers = own + mixed
        self._router = self._own_router if own else self._mixed_router

    def index_of(self, worker: WorkerRecord | None) -> int | None:
        return self._workers.index(worker) if worker in self._workers else None

    def get_ready_worker(self, index: int) -> WorkerRecord:
        """Returns the worker that a client has named, or raises if it is unknown or not ready."""
        if not 0 <= index < len(self._workers):
            raise InvalidRequestError(
                f"worker must be from 0 to {len(self._workers) - 1} for {self._phase}, not {index}"
            )
        worker = self._workers[index]
        if worker.state is not WorkerState.READY:
            raise UnavailableError(f"{worker.name} is {worker.state}")
        return worker

    def pick(
        self,
        able: list[WorkerRecord],
        prompt: HashedPrompt,
        preferred: Container[WorkerRecord] = (),
    ) -> WorkerRecord:
        """Has the router pick one of the `able` workers, from the `preferred` ones if any is able.

        While no worker of this pool is able, a worker of the other role stands in.
        """
        candidates = list(filter(set(able).__contains__, self._workers)) or able
        candidates = list(filter(preferred.__contains__, candidates)) or candidates
        return self._router.pick(candidates, prompt)
