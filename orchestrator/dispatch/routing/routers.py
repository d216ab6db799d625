"""The routers that a section can name."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from baton.config import RouterConfig
from baton.messages import BlockHash
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.worker_record import WorkerRecord


class RoundRobinOrder:
    def __init__(self) -> None:
        self._turns = count(1)
        # by name, which keeps no removed worker alive
        self._last_turn: dict[str, int] = defaultdict(int)

    def in_order(self, candidates: Sequence[WorkerRecord]) -> list[WorkerRecord]:
        return sorted(candidates, key=lambda worker: self._last_turn[worker.name])

    def take_turn(self, worker: WorkerRecord) -> WorkerRecord:
        self._last_turn[worker.name] = next(self._turns)
        return worker


# All in queued prompt tokens.
REQUEST_COST = 128
# it delays this request and all behind it, and its copy takes room in the pool
COMPUTED_MISS_COST = 8
MOVED_MISS_COST = 1
LOCAL_MISS_COST = 64  # computed on a generation worker, it holds up every stream there

_MAX_PREFIXES = 4096


class CacheAwareRouter:
    """The cheapest worker by load and missing tokens. Ties go to the one that has waited longest.

    That alone would keep a prefix which all requests share on the first worker that had it. So a prefix pays rent for
    the work that it draws away from the idlest worker, and once that comes to the cost of a copy, the idlest gets one.
    A chat's turn pays only for its own prefix, which the next turn has outgrown.
    """

    def __init__(self, miss_cost: int) -> None:
        self._miss_cost = miss_cost
        self._rota = RoundRobinOrder()
        self._rents: OrderedDict[BlockHash, int] = OrderedDict()  # by a prefix's last block

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        loads = {
            each: each.load_estimate.queued_tokens + REQUEST_COST * len(each.requests)
            for each in candidates
        }
        idlest, *others = sorted(self._rota.in_order(candidates), key=loads.__getitem__)
        best = idlest
        best_cached = idlest_cached = idlest.load_estimate.cached_soon(prompt)
        for worker in others:
            to_beat = best_cached + (loads[worker] - loads[best]) // self._miss_cost
            if to_beat >= prompt.length:
                break
            if cached := worker.load_estimate.cached_soon(prompt, to_beat):
                best = worker
                best_cached = cached
        if best is not idlest:
            rent = (
                prompt.length
                - best_cached
                + REQUEST_COST * max(1, len(best.requests) - len(idlest.requests))
            )
            price = min(self._miss_cost, COMPUTED_MISS_COST) * (best_cached - idlest_cached)
            if self._buys_copy(best.load_estimate.last_hash(prompt, best_cached), rent, price):
                best = idlest
        return self._rota.take_turn(best)

    def _buys_copy(self, prefix: BlockHash, rent: int, price: int) -> bool:
        paid = self._rents.pop(prefix, 0)
        buys = paid >= price
        # once it has proved popular, copies come sooner
        self._rents[prefix] = price * 3 // 4 if buys else paid + rent
        if len(self._rents) > _MAX_PREFIXES:
            self._rents.popitem(last=False)
        return buys


class Router(Protocol):
    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord: ...


class RoundRobinRouter:
    def __init__(self) -> None:
        self._rota = RoundRobinOrder()

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        return self._rota.take_turn(self._rota.in_order(candidates)[0])


class LeastLoadedRouter:
    """Ties go to the first worker, so that light traffic finds a warm cache."""

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        return min(candidates, key=lambda worker: len(worker.requests))


def new_router(config: RouterConfig, miss_cost: int) -> Router:
    match config.type:
        case "round_robin":
            return RoundRobinRouter()
        case "load_balancing":
            return LeastLoadedRouter()
        case "kv_cache_aware":
            return CacheAwareRouter(miss_cost)
