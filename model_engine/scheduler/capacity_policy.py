"""The capacity policies: how much room a worker must have to take one more request."""

from collections.abc import Collection
from typing import Protocol

from baton.config import CapacityPolicy
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest


class Capacity(Protocol):
    # a batch is admitted before its first step, whatever that step's budget, and nobody joins it
    admits_together: bool

    def claim(self, request: EngineRequest) -> int:
        """The most blocks that a request keeps from a newcomer, or needs as one, as things stand."""

    def spare_blocks(self, newcomer: EngineRequest, active: Collection[EngineRequest]) -> int:
        """How many blocks must still be free once the newcomer has its own."""


class MaxUtilization:
    """Admits what fits now. If the pool runs out later, a request is paused and computed again."""

    admits_together = False

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def claim(self, request: EngineRequest) -> int:
        return _blocks_of_first(self._cache, request) + self._blocks_to_fork(request) + 1

    def spare_blocks(self, newcomer: EngineRequest, active: Collection[EngineRequest]) -> int:
        # Or their next tokens would preempt the newcomer at once.
        return sum(request.tokenized.width for request in active) + self._blocks_to_fork(newcomer)

    def _blocks_to_fork(self, request: EngineRequest) -> int:
        if request.tokenized.width == 1 or not request.decodes:
            return 0
        longest = max(
            len(request.tokenized.prompt) + 1,
            *(len(each.token_ids) for each in request.all_sequences),
        )
        return self._cache.blocks_for_all(request.tokenized, longest) - _blocks_of_first(
            self._cache, request
        )


class GuaranteedNoEvict:
    """Admits a request only if it and all the others can reach `max_tokens`, so the pool never runs out."""

    admits_together = False

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def claim(self, request: EngineRequest) -> int:
        if not request.decodes:
            return _blocks_of_first(self._cache, request)
        return self._cache.blocks_for_all(
            request.tokenized, len(request.tokenized.prompt) + request.tokenized.max_tokens
        )

    def spare_blocks(self, newcomer: EngineRequest, active: Collection[EngineRequest]) -> int:
        owned = sum(map(_num_owned, active))
        return (
            sum(map(self.claim, (newcomer, *active)))
            - owned
            - _blocks_of_first(self._cache, newcomer)
        )


class StaticBatch(GuaranteedNoEvict):
    """The same, but a new batch starts only when the last has ended."""

    admits_together = True


def _blocks_of_first(cache: KvCacheManager, request: EngineRequest) -> int:
    return cache.blocks_for(len(request.sequences[0].token_ids))


def _num_owned(request: EngineRequest) -> int:
    tables = [sequence.block_tables[0] for sequence in request.sequences]
    return len(tables[0] if len(tables) == 1 else set().union(*tables))


POLICIES: dict[CapacityPolicy, type[MaxUtilization | GuaranteedNoEvict]] = {
    "MAX_UTILIZATION": MaxUtilization,
    "GUARANTEED_NO_EVICT": GuaranteedNoEvict,
    "STATIC_BATCH": StaticBatch,
}
