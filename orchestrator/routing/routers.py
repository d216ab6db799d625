"""The routers that a section can name."""

from collections.abc import Sequence
from itertools import count
from typing import Protocol

from baton.config import RouterConfig
from orchestrator.requests.workers import WorkerRecord
from orchestrator.routing.cache_aware import CacheAware
from orchestrator.routing.prompt import Prompt


class Router(Protocol):
    def pick(self, candidates: Sequence[WorkerRecord], prompt: Prompt) -> WorkerRecord: ...


class RoundRobin:
    def __init__(self) -> None:
        self._turns = count(1)
        self._last_turn: dict[WorkerRecord, int] = {}

    def pick(self, candidates: Sequence[WorkerRecord], prompt: Prompt) -> WorkerRecord:
        # By who has waited longest, which stays fair when the candidates vary.
        worker = min(candidates, key=lambda each: self._last_turn.get(each, 0))
        self._last_turn[worker] = next(self._turns)
        return worker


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
