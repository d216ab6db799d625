"""The router that weighs what a worker has cached against the work that it has."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import count

from baton.messages import BlockHash
from orchestrator.requests.workers import WorkerRecord
from orchestrator.routing.prompt import Prompt

# All in queued prompt tokens.
REQUEST_COST = 128
COMPUTED_MISS_COST = 8  # it delays this request and all behind it, and its copy takes room in the pool
MOVED_MISS_COST = 1

_PRICE_OF_COPY = 16
_RENT_WHEN_IDLE, _RENT_WHEN_BUSY = 1, 4
_MAX_PREFIXES = 4096


class CacheAware:
    """The cheapest worker by load and missing tokens. Ties go to the one that has waited longest.

    That alone would keep a prefix which all requests share on the first worker that had it. So a prefix pays rent each
    time that it draws a request away from the idlest worker, and once that comes to the price, the idlest gets a copy.
    A chat pays once for each turn's prefix, and never comes to the price.
    """

    def __init__(self, miss_cost: int) -> None:
        self._miss_cost = miss_cost
        self._turns = count(1)
        self._last_turn: dict[WorkerRecord, int] = defaultdict(int)
        self._rents: OrderedDict[BlockHash, int] = OrderedDict()  # by a prefix's last block

    def pick(self, candidates: Sequence[WorkerRecord], prompt: Prompt) -> WorkerRecord:
        loads = {each: each.outlook.queued_tokens + REQUEST_COST * len(each.requests) for each in candidates}
        idlest, *others = sorted(sorted(candidates, key=self._last_turn.__getitem__), key=loads.__getitem__)
        best, best_cached = idlest, idlest.outlook.cached_soon(prompt)
        for worker in others:
            to_beat = best_cached + (loads[worker] - loads[best]) // self._miss_cost
            if to_beat >= prompt.length:
                break
            if cached := worker.outlook.cached_soon(prompt, to_beat):
                best, best_cached = worker, cached
        if best is not idlest:
            is_busy = loads[best] > loads[idlest] or prompt.length > 2 * best_cached  # or about to be, with this prompt
            if self._buys_copy(best.outlook.last_hash(prompt, best_cached), is_busy):
                best = idlest
        self._last_turn[best] = next(self._turns)
        return best

    def _buys_copy(self, prefix: BlockHash, is_busy: bool) -> bool:
        paid = self._rents.pop(prefix, 0) + (_RENT_WHEN_BUSY if is_busy else _RENT_WHEN_IDLE)
        if paid >= _PRICE_OF_COPY:
            return True
        self._rents[prefix] = paid
        if len(self._rents) > _MAX_PREFIXES:
            self._rents.popitem(last=False)
        return False
