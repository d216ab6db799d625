"""Hands out the blocks of one cache group."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from baton.messages import BlockCounts, BlockHash
from model_engine.kv_cache.eviction import CachedBlock, EvictionOrder
from model_engine.kv_cache.host_tier import HostTier
from model_engine.kv_cache.prefix_index import PrefixIndex

_MAX_EVICTED_AHEAD = 256


class BlockPool:
    """A block is in use, cached or empty. Cached ones are taken last."""

    def __init__(
        self,
        num_blocks: int,
        index: PrefixIndex,
        num_host_blocks: int,
        offload_min_priority: int,
        queue_copy: Callable[[bool, int, int], int],
    ) -> None:
        self.index = index
        self.host = HostTier(index, num_host_blocks, offload_min_priority, self._copy)
        self._owners = [0] * num_blocks
        # taken from the right, so few host pages are touched
        self._empty = deque(reversed(range(num_blocks)))
        self._cached = EvictionOrder()
        self._distrusted: set[int] = set()  # all in use
        self._queue_copy = queue_copy
        self._tickets = [0] * num_blocks
        self._ticks = 0

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    def counts(self) -> BlockCounts:
        total = len(self._owners)
        return BlockCounts(total=total, in_use=total - self.num_free, cached=len(self._cached))

    def ticket_of(self, blocks: Sequence[int]) -> int:
        """The last copy to or from any of them."""
        return max(map(self._tickets.__getitem__, blocks), default=0) if self.host.num_slots else 0

    def num_free_after(self, hits: Iterable[CachedBlock]) -> int:
        """Once they are claimed."""
        return self.num_free - sum(entry.order is not None for entry in hits)

    def claim(self, hits: Sequence[CachedBlock]) -> list[int]:
        """Their blocks, for one more owner."""
        self.share([entry.place for entry in hits if not entry.on_host])
        self.host.onboard([entry for entry in hits if entry.on_host], self.take)
        return [entry.place for entry in hits]

    def take(self) -> int:
        block = self._empty.pop() if self._empty else self._evict()
        self._owners[block] = 1
        return block

    def evict_ahead(self) -> None:
        """Offloads a few blocks before they are needed, so that a decode need not wait for a copy."""
        wanted = min(len(self._owners) // 16, self.host.num_slots // 16, _MAX_EVICTED_AHEAD)
        while len(self._empty) < wanted and self._cached:
            self._empty.appendleft(self._evict())

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if not self._owners[block]:
                self._cached.remove(self.index.by_block[block])
            self._owners[block] += 1

    def publish(
        self,
        table: Sequence[int],
        hashes: Sequence[BlockHash],
        blocks: Iterable[int],
        are_chained: bool = True,
    ) -> None:
        """Makes hits of these entries of a table. If they `are_chained`, each is of no use without all before it."""
        if self._distrusted and not self._distrusted.isdisjoint(table):
            return
        for at in blocks:
            # two requests can compute a block at once
            if (known := self.index.by_hash.get(hashes[at])) is None:
                self.index.add(
                    CachedBlock(
                        hashes[at], hashes[at - 1] if at and are_chained else None, table[at]
                    )
                )
            elif known.on_host:
                self.host.supersede(known, table[at])

    def distrust(self, blocks: Sequence[int]) -> None:
        self._distrusted.update(blocks)
        for block in blocks:
            if block in self.index:
                self.index.remove(self.index.by_block[block])

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._owners[block] -= 1
            if self._owners[block] > 0:
                continue
            if entry := self.index.by_block.get(block):
                entry.last_used = self._ticks = self._ticks + 1
                self._cached.add(entry)
            else:
                self._distrusted.discard(block)
                self._empty.append(block)

    def _evict(self) -> int:
        entry = self._cached.pop()
        block = entry.place
        self.host.offload(entry)
        return block

    def _copy(self, to_host: bool, block: int, slot: int) -> None:
        self._tickets[block] = self._queue_copy(to_host, block, slot)
