"""Which worker gets a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from baton.config import Role
from baton.errors import InvalidRequestError, UnavailableError
from baton.messages import WorkerStats


@dataclass(eq=False)
class WorkerRecord:
    """What the orchestrator knows of a worker."""

    name: str
    role: Role
    pid: int = 0
    node: str = ""
    alive: bool = True
    stats: WorkerStats = field(default_factory=WorkerStats)
    requests: set[int] = field(default_factory=set)  # global IDs that it is working on, or is due to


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
    """The workers that can do one phase: that role's own, then the mixed ones."""

    def __init__(self, phase: Role, workers: Sequence[WorkerRecord], router: Router) -> None:
        self.workers = [worker for role in (phase, Role.MIXED) for worker in workers if worker.role is role]
        self._phase, self._router = phase, router

    @property
    def can_serve(self) -> bool:
        return any(worker.alive for worker in self.workers)

    def require_available(self, index: int | None = None) -> None:
        if index is None:
            if not self.can_serve:
                raise UnavailableError(f"no {self._phase} worker is alive")
        elif not 0 <= index < len(self.workers):
            raise InvalidRequestError(
                f"worker must be from 0 to {len(self.workers) - 1} for {self._phase}, not {index}"
            )
        elif not self.workers[index].alive:
            raise UnavailableError(f"{self.workers[index].name} is dead")

    def pick(self, after: WorkerRecord | None = None) -> WorkerRecord:
        """`after` has the prompt's KV, so it and the workers that it has links to are preferred."""
        alive = [worker for worker in self.workers if worker.alive]
        reachable = [worker for worker in alive if after and (worker is after or after.role.sends_to(worker.role))]
        return self._router.pick(reachable or alive)
