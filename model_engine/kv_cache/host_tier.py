"""The host tier's bookkeeping: KV offloading from a block pool to slots in host memory.

The memory itself is in host_tensors.py.
"""

from collections.abc import Callable, Sequence

from baton.messages import BlockCounts
from model_engine.kv_cache.eviction import CachedBlock, EvictionOrder
from model_engine.kv_cache.prefix_index import PrefixIndex


class HostTier:
    """Keeps the blocks that one cache group's pool has evicted. A block is in one tier at a time.

    A slot is free as soon as the copy out of it is queued, because a later copy runs after that.
    """

    def __init__(
        self,
        index: PrefixIndex,
        num_slots: int,
        secondary_offload_min_priority: int,
        queue_move: Callable[[bool, int, int], None],
    ) -> None:
        """`queue_move` takes `to_host`, a block and a slot."""
        self.num_slots = num_slots
        self._index = index
        self._min_priority = secondary_offload_min_priority
        self._queue_move = queue_move
        self._empty = list(reversed(range(num_slots)))
        self._cached = EvictionOrder()

    def counts(self) -> BlockCounts:
        return BlockCounts(total=self.num_slots, cached=len(self._cached))

    def offload(self, cached: CachedBlock) -> None:
        """Moves a block that the pool has evicted to the host, or drops it from the prefix cache.

        It is dropped if its priority is too low and no block here needs it as a parent, or if the
        tier is full of blocks that are worth more.
        """
        is_wanted = cached.priority >= self._min_priority or self._cached.has_child_of(cached)
        if not (self.num_slots and is_wanted):
            self._index.remove(cached)
            return
        self._cached.add(cached)
        if not self._empty:
            evicted = self._cached.pop()
            self._index.remove(evicted)
            if evicted is cached:
                return
            self._empty.append(evicted.location)
        slot = self._empty.pop()
        self._queue_move(True, cached.location, slot)  # to the host
        self._index.switch_tier(cached, slot)

    def onboard(self, hits: Sequence[CachedBlock], take_block: Callable[[], int]) -> None:
        """Moves blocks from the host back into the pool."""
        # They all leave the eviction order first, or taking pool blocks could evict them.
        for cached in hits:
            self._cached.remove(cached)
        # They move one by one, so that each leaves its slot to the block that the next one evicts.
        for cached in hits:
            block = take_block()
            self._queue_move(False, block, cached.location)  # from the host
            self._vacate(cached, block)

    def supersede(self, cached: CachedBlock, block: int) -> None:
        """Frees the slot of a block that has been computed again, in the pool's `block`."""
        self._cached.remove(cached)
        self._vacate(cached, block)

    def drop(self, cached: CachedBlock) -> None:
        """Takes a block out of the host tier and the prefix cache."""
        self._cached.remove(cached)
        self._empty.append(cached.location)
        self._index.remove(cached)

    def _vacate(self, cached: CachedBlock, block: int) -> None:
        self._empty.append(cached.location)
        self._index.switch_tier(cached, block)
