"""The routing policies, which `router.type` names: round_robin, load_balancing, kv_cache_aware.

To add one, write a class with `pick`, and name it in `build_router` and in RouterConfig.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from baton.config import RouterConfig
from baton.messages import BlockHash
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.worker_record import WorkerRecord

# The cache-aware router's costs are all in units of one queued prompt token.
REQUEST_COST = 128  # of each request that a worker has
# A prompt token that a context worker lacks is computed there. That delays this request and all
# behind it, and the second copy of its KV takes capacity from the pool.
COMPUTED_MISS_COST = 8
# A prompt token that a generation worker lacks is only transferred.
MOVED_MISS_COST = 1
# With conditional disaggregation the generation worker may compute it, and delay every stream.
LOCAL_MISS_COST = 64

_MAX_PREFIXES = 4096  # whose imbalance the cache-aware router remembers


class Router(Protocol):
    """A routing policy. Each phase's WorkerPool has its own."""

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        """Returns the worker for this prompt. There is at least one candidate."""


def build_router(config: RouterConfig, miss_cost: int) -> Router:
    """Builds the policy that `config` names. `miss_cost` is one of the costs above."""
    match config.type:
        case "round_robin":
            return RoundRobinRouter()
        case "load_balancing":
            return LeastLoadedRouter()
        case "kv_cache_aware":
            return CacheAwareRouter(miss_cost)


class RoundRobinOrder:
    """Orders workers by how long ago each was picked, which stays fair when the candidates vary."""

    def __init__(self) -> None:
        self._turns = count(1)
        # The keys are names, so that this keeps no removed worker's record alive.
        self._last_turn: dict[str, int] = defaultdict(int)

    def sort(self, candidates: Sequence[WorkerRecord]) -> list[WorkerRecord]:
        """Returns the candidates, with the one that has waited longest first."""
        return sorted(candidates, key=lambda worker: self._last_turn[worker.name])

    def record_pick(self, worker: WorkerRecord) -> None:
        self._last_turn[worker.name] = next(self._turns)


class RoundRobinRouter:
    """The round_robin policy: picks the worker that has waited longest for a request."""

    def __init__(self) -> None:
        self._order = RoundRobinOrder()

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        worker = self._order.sort(candidates)[0]
        self._order.record_pick(worker)
        return worker


class LeastLoadedRouter:
    """The load_balancing policy: picks the worker with the fewest requests.

    Ties go to the first worker, so that light traffic finds a warm cache.
    """

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        return min(candidates, key=lambda worker: len(worker.requests))


class CacheAwareRouter:
    """The kv_cache_aware policy: weighs a worker's prefix cache hit against its load.

    It picks the worker with the least cost, and among equals the one that has waited longest:

        queued prompt tokens + REQUEST_COST * requests + miss_cost * uncached tokens of this prompt

    That alone would keep a prefix which all requests share on the first worker that had it. So the
    router adds up, for each prefix, the imbalance that it causes: the work that it draws away from
    the idlest worker. Once that reaches the cost of a copy, the idlest worker gets the request,
    and with it the prefix. A chat is not moved so, because each turn hits a new, longer prefix.
    """

    def __init__(self, miss_cost: int) -> None:
        self._miss_cost = miss_cost
        self._order = RoundRobinOrder()
        # The keys are the prefixes' last blocks, with the least recently used first.
        self._imbalances: OrderedDict[BlockHash, int] = OrderedDict()

    def pick(self, candidates: Sequence[WorkerRecord], prompt: HashedPrompt) -> WorkerRecord:
        loads = {
            worker: worker.load_estimate.queued_tokens + REQUEST_COST * len(worker.requests)
            for worker in candidates
        }
        idlest, *others = sorted(self._order.sort(candidates), key=loads.__getitem__)
        idlest_cached = idlest.load_estimate.predict_cached_tokens(prompt)
        best = idlest
        best_cached = idlest_cached
        for worker in others:
            # A busier worker is cheaper only if it has more than this many tokens cached.
            to_beat = best_cached + (loads[worker] - loads[best]) // self._miss_cost
            if to_beat >= prompt.length:
                break
            if cached := worker.load_estimate.predict_cached_tokens(prompt, more_than=to_beat):
                best = worker
                best_cached = cached
        if best is not idlest:
            num_extra_requests = max(1, len(best.requests) - len(idlest.requests))
            imbalance = prompt.length - best_cached + REQUEST_COST * num_extra_requests
            copy_cost = min(self._miss_cost, COMPUTED_MISS_COST) * (best_cached - idlest_cached)
            prefix = best.load_estimate.prefix_hash(prompt, best_cached)
            if self._add_imbalance(prefix, imbalance, copy_cost):
                best = idlest
        self._order.record_pick(best)
        return best

    def _add_imbalance(self, prefix: BlockHash, imbalance: int, copy_cost: int) -> bool:
        """Adds to a prefix's imbalance, or returns True if that already justifies a copy."""
        total = self._imbalances.pop(prefix, 0)
        should_copy = total >= copy_cost
        # A prefix that has proved popular keeps most of its total, so its next copy comes sooner.
        self._imbalances[prefix] = copy_cost * 3 // 4 if should_copy else total + imbalance
        if len(self._imbalances) > _MAX_PREFIXES:
            self._imbalances.popitem(last=False)
        return should_copy
