"""Which worker gets a request."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Protocol

from baton.config import Role
from baton.errors import InvalidRequestError, UnavailableError
from orchestrator.requests.workers import State, WorkerRecord


class Router(Protocol):
    def pick(self, candidates: Sequence[WorkerRecord]) -> WorkerRecord: ...


class RoundRobin:
    def __init__(self) -> None:
        self._turns = count(1)
        self._last_turn: dict[WorkerRecord, int] = {}

    def pick(self, candidates: Sequence[WorkerRecord]) -> WorkerRecord:
        # By who has waited longest, which stays fair when the candidates vary.
        worker = min(candidates, key=lambda each: self._last_turn.get(each, 0))
        self._last_turn[worker] = next(self._turns)
        return worker


class LeastLoaded:
    """Ties go to the first worker, so that light traffic finds a warm cache."""

    def pick(self, candidates: Sequence[WorkerRecord]) -> WorkerRecord:
        return min(candidates, key=lambda worker: len(worker.requests))


ROUTERS: dict[str, type[Router]] = {"round_robin": RoundRobin, "load_balancing": LeastLoaded}


class Pool:
    """The workers that are meant for one phase: that role's own, then the mixed ones."""

    def __init__(self, phase: Role, workers: Sequence[WorkerRecord], router: Router) -> None:
        self._workers = [worker for role in (phase, Role.MIXED) for worker in workers if worker.role is role]
        self._phase, self._router = phase, router

    def index_of(self, worker: WorkerRecord | None) -> int | None:
        return self._workers.index(worker) if worker in self._workers else None

    def ready_worker(self, index: int) -> WorkerRecord:
        if not 0 <= index < len(self._workers):
            raise InvalidRequestError(
                f"worker must be from 0 to {len(self._workers) - 1} for {self._phase}, not {index}"
            )
        if (worker := self._workers[index]).state is not State.READY:
            raise UnavailableError(f"{worker.name} is {worker.state}")
        return worker

    def pick(self, able: list[WorkerRecord], is_preferred: Callable[[WorkerRecord], bool] = bool) -> WorkerRecord:
        """While none of its own is able, a worker of the other role stands in."""
        candidates = [worker for worker in self._workers if worker in able] or able
        return self._router.pick(list(filter(is_preferred, candidates)) or candidates)
