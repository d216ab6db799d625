"""The capacity policies: how many free KV blocks a worker must have to admit one more request.

They are the values of `capacity_scheduler_policy`, and have TensorRT-LLM's names.
"""

from collections.abc import Collection
from typing import Protocol

from baton.config import CapacitySchedulerPolicy
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest


class Capacity(Protocol):
    """What Admission asks of a capacity policy."""

    # A static batch is admitted before its first step, whatever that step's token budget, and no
    # request joins it later.
    is_static_batch: bool

    def blocks_claimed(self, request: EngineRequest) -> int:
        """Returns the most blocks that a request keeps from others, or needs to be admitted."""

    def spare_blocks(self, newcomer: EngineRequest, batch: Collection[EngineRequest]) -> int:
        """Returns how many blocks must still be free once the newcomer has its own."""


class MaxUtilization:
    """Admits what fits now. If the pool runs out later, a request is preempted."""

    is_static_batch = False

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def blocks_claimed(self, request: EngineRequest) -> int:
        return _first_sequence_blocks(self._cache, request) + self._blocks_to_fork(request) + 1

    def spare_blocks(self, newcomer: EngineRequest, batch: Collection[EngineRequest]) -> int:
        # Each sequence is left a block, or its next token could preempt the newcomer at once.
        return sum(request.tokenized.num_sequences for request in batch) + self._blocks_to_fork(
            newcomer
        )

    def _blocks_to_fork(self, request: EngineRequest) -> int:
        """Returns how many more blocks a request needs once its other sequences have forked."""
        if request.tokenized.num_sequences == 1 or not request.decodes:
            return 0
        longest = max(len(sequence.token_ids) for sequence in request.all_sequences)
        longest = max(longest, len(request.tokenized.prompt_token_ids) + 1)
        total = self._cache.blocks_for_request(request.tokenized, longest)
        return total - _first_sequence_blocks(self._cache, request)


class GuaranteedNoEvict:
    """Admits a request only if the whole batch can reach `max_tokens`, so none is preempted."""

    is_static_batch = False

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def blocks_claimed(self, request: EngineRequest) -> int:
        if not request.decodes:
            return _first_sequence_blocks(self._cache, request)
        tokenized = request.tokenized
        max_length = len(tokenized.prompt_token_ids) + tokenized.max_tokens
        return self._cache.blocks_for_request(tokenized, max_length)

    def spare_blocks(self, newcomer: EngineRequest, batch: Collection[EngineRequest]) -> int:
        num_claimed = sum(map(self.blocks_claimed, (newcomer, *batch)))
        num_owned = sum(map(_count_owned_blocks, batch))
        return num_claimed - num_owned - _first_sequence_blocks(self._cache, newcomer)


class StaticBatch(GuaranteedNoEvict):
    """Admits as GuaranteedNoEvict does, but starts a new batch only when the last has finished."""

    is_static_batch = True


def _first_sequence_blocks(cache: KvCacheManager, request: EngineRequest) -> int:
    return cache.blocks_for(len(request.sequences[0].token_ids))


def _count_owned_blocks(request: EngineRequest) -> int:
    """Counts a request's blocks in the first cache group. One that sequences share counts once."""
    tables = [sequence.block_tables[0] for sequence in request.sequences]
    return len(tables[0] if len(tables) == 1 else set().union(*tables))


CAPACITY_POLICIES: dict[CapacitySchedulerPolicy, type[MaxUtilization | GuaranteedNoEvict]] = {
    "MAX_UTILIZATION": MaxUtilization,
    "GUARANTEED_NO_EVICT": GuaranteedNoEvict,
    "STATIC_BATCH": StaticBatch,
}
