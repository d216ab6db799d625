"""The capacity policies: how much room a worker must have to take one more request."""

from collections.abc import Collection
from typing import Protocol

from baton.config import CapacityPolicy
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest


class Capacity(Protocol):
    admits_together: bool  # a batch is admitted before its first step, whatever that step's budget, and nobody joins it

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
        return sum(self._cache.blocks_for(len(sequence.token_ids)) for sequence in request.sequences) + 1

    def spare_blocks(self, newcomer: EngineRequest, active: Collection[EngineRequest]) -> int:
        return len(active)  # or their next tokens would preempt the newcomer at once


class GuaranteedNoEvict:
    """Admits a request only if it and all the others can reach `max_tokens`, so the pool never runs out."""

    admits_together = False

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def claim(self, request: EngineRequest) -> int:
        if not request.decodes:
            return self._blocks_for_known_tokens(request)
        return len(request.sequences) * self._cache.blocks_for(len(request.task.prompt) + request.task.max_tokens)

    def spare_blocks(self, newcomer: EngineRequest, active: Collection[EngineRequest]) -> int:
        owned = sum(len(sequence.block_tables[0]) for request in active for sequence in request.sequences)
        return sum(map(self.claim, (newcomer, *active))) - owned - self._blocks_for_known_tokens(newcomer)

    def _blocks_for_known_tokens(self, request: EngineRequest) -> int:
        return sum(self._cache.blocks_for(len(sequence.token_ids)) for sequence in request.sequences)


class StaticBatch(GuaranteedNoEvict):
    """The same, but a new batch starts only when the last has ended."""

    admits_together = True


POLICIES: dict[CapacityPolicy, type[MaxUtilization | GuaranteedNoEvict]] = {
    "MAX_UTILIZATION": MaxUtilization,
    "GUARANTEED_NO_EVICT": GuaranteedNoEvict,
    "STATIC_BATCH": StaticBatch,
}
