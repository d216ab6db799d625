"""The routers that a section can name."""

from collections.abc import Sequence
from typing import Protocol

from baton.config import RouterConfig
from orchestrator.requests.workers import WorkerRecord
from orchestrator.routing.cache_aware import CacheAware
from orchestrator.routing.prompt import Prompt
from orchestrator.routing.rota import Rota


class Router(Protocol):
    def pick(self, candidates: Sequence[WorkerRecord], prompt: Prompt) -> WorkerRecord: ...


class RoundRobin:
    def __init__(self) -> None:
        self._rota = Rota()

    def pick(self, candidates: Sequence[WorkerRecord], prompt: Prompt) -> WorkerRecord:
        return self._rota.take_turn(self._rota.in_order(candidates)[0])


class LeastLoaded:
    """Ties go to the first worker, so that light traffic finds a warm cache."""

    def pick(self, candidates: Sequence[WorkerRecord], prompt: Prompt) -> WorkerRecord:
        return min(candidates, key=lambda worker: len(worker.requests))


def new_router(config: RouterConfig, miss_cost: int) -> Router:
    match config.type:
        case "round_robin":
            return RoundRobin()
        case "load_balancing":
            return LeastLoaded()
        case "kv_cache_aware":
            return CacheAware(miss_cost)
