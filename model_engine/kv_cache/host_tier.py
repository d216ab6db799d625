"""Keeps one cache group's evicted blocks in slots of host memory. A block is in one tier at a time."""

from collections.abc import Callable, Sequence

from baton.messages import BlockCounts
from model_engine.kv_cache.eviction import CachedBlock, EvictionOrder
from model_engine.kv_cache.prefix_index import PrefixIndex


class HostTier:
    """A slot is free as soon as its copy is queued, because any later copy into it runs after that one."""

    def __init__(
        self,
        index: PrefixIndex,
        num_slots: int,
        min_priority: int,
        copy: Callable[[bool, int, int], None],
    ) -> None:
        """`copy` queues one: whether to the host, the block, and the slot."""
        self.num_slots = num_slots
        self._index = index
        self._min_priority = min_priority
        self._copy = copy
        self._empty = list(reversed(range(num_slots)))
        self._cached = EvictionOrder()

    def counts(self) -> BlockCounts:
        return BlockCounts(total=self.num_slots, cached=len(self._cached))

    def offload(self, entry: CachedBlock) -> None:
        """Takes a block that the pool has evicted, unless all that is here is worth more."""
        if not self.num_slots or (
            entry.priority < self._min_priority and not self._cached.continues(entry)
        ):
            self._index.remove(entry)
            return
        self._cached.add(entry)
        if not self._empty:
            self._index.remove(evicted := self._cached.pop())
            if evicted is entry:
                return
            self._empty.append(evicted.place)
        slot = self._empty.pop()
        self._copy(True, entry.place, slot)
        self._index.move(entry, slot)

    def onboard(self, entries: Sequence[CachedBlock], take_block: Callable[[], int]) -> None:
        for entry in entries:  # first, or taking the blocks could evict them
            self._cached.remove(entry)
        # one by one, so that each leaves its slot to the block that the next one evicts
        for entry in entries:
            self._copy(False, block := take_block(), entry.place)
            self._vacate(entry, block)

    def supersede(self, entry: CachedBlock, block: int) -> None:
        """For one that has been computed again."""
        self._cached.remove(entry)
        self._vacate(entry, block)

    def _vacate(self, entry: CachedBlock, block: int) -> None:
        self._empty.append(entry.place)
        self._index.move(entry, block)
