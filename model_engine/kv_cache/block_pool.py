"""The block pool of one cache group: reference counts, the free list and eviction.

It is the counterpart of vLLM's BlockPool. A block is only a number here.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from baton.messages import BlockCounts, BlockHash
from model_engine.kv_cache.eviction import CachedBlock, EvictionOrder
from model_engine.kv_cache.host_tier import HostTier
from model_engine.kv_cache.prefix_index import PrefixIndex

_MAX_EVICTED_AHEAD = 256  # blocks


class BlockPool:
    """Allocates one cache group's blocks.

    A block is in use, cached (free, but still a prefix cache hit) or empty. A cached block is
    evicted only when no empty one is left, or by `evict_ahead`.
    """

    def __init__(
        self,
        num_blocks: int,
        index: PrefixIndex,
        num_host_blocks: int,
        secondary_offload_min_priority: int,
        queue_move: Callable[[bool, int, int], int],
    ) -> None:
        """`queue_move` is CopyQueue.add, with this pool's group filled in."""
        self.index = index
        self.host = HostTier(index, num_host_blocks, secondary_offload_min_priority, self._move)
        self._ref_counts = [0] * num_blocks
        # Blocks are taken from the right and put back there, so that few memory pages are touched.
        self._empty = deque(reversed(range(num_blocks)))
        self._cached = EvictionOrder()
        self._invalid: set[int] = set()  # blocks in use whose KV may be corrupt
        self._queue_move = queue_move
        self._copy_tickets = [0] * num_blocks  # of each block's last copy
        self._tick = 0  # the clock for LRU eviction

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    def counts(self) -> BlockCounts:
        total = len(self._ref_counts)
        return BlockCounts(total=total, in_use=total - self.num_free, cached=len(self._cached))

    def last_copy_ticket(self, blocks: Sequence[int]) -> int:
        """Returns the ticket of the last host tier copy to or from any of these blocks, or 0."""
        if not self.host.num_slots:
            return 0
        return max(map(self._copy_tickets.__getitem__, blocks), default=0)

    def is_private(self, block: int) -> bool:
        """Whether only one sequence can read a block, so that it may overwrite it."""
        return self._ref_counts[block] == 1 and block not in self.index

    def num_free_after(self, hits: Iterable[CachedBlock]) -> int:
        """Returns how many blocks would be free after `acquire_hits`."""
        return self.num_free - sum(hit.eviction_order is not None for hit in hits)

    def acquire_hits(self, hits: Sequence[CachedBlock]) -> list[int]:
        """Adds a reference to each hit, onboarding those on the host, and returns their blocks."""
        self.share([hit.location for hit in hits if not hit.on_host])
        self.host.onboard([hit for hit in hits if hit.on_host], self.take)
        return [hit.location for hit in hits]

    def take(self) -> int:
        """Allocates a free block, with one reference."""
        block = self._empty.pop() if self._empty else self._evict()
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a reference to each block, which must be in use or cached."""
        for block in blocks:
            if not self._ref_counts[block]:
                self._cached.remove(self.index.by_block[block])
            self._ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Drops a reference to each block. If they become cached, the last is evicted first."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if cached := self.index.by_block.get(block):
                self._tick += 1
                cached.last_used = self._tick
                self._cached.add(cached)
            else:
                self._invalid.discard(block)
                self._empty.append(block)

    def cache_full_blocks(
        self,
        table: Sequence[int],
        hashes: Sequence[BlockHash],
        entries: Iterable[int],
        are_chained: bool = True,
    ) -> None:
        """Adds these entries of a block table to the prefix cache, unless it has an invalid block.

        If they `are_chained`, each is useless without all before it, and so is evicted before them.
        """
        if self._invalid and not self._invalid.isdisjoint(table):
            return
        for entry in entries:
            # The hash may be known already, because two requests can compute a block at once.
            known = self.index.by_hash.get(hashes[entry])
            if known is None:
                parent = hashes[entry - 1] if entry and are_chained else None
                self.index.add(CachedBlock(hashes[entry], parent, table[entry]))
            elif known.on_host:
                self.host.supersede(known, table[entry])

    def invalidate(self, blocks: Sequence[int]) -> None:
        """Takes blocks that are in use out of the prefix cache, and keeps them out until freed."""
        self._invalid.update(blocks)
        for block in blocks:
            if block in self.index:
                self.index.remove(self.index.by_block[block])

    def invalidate_hashes(self, hashes: Iterable[BlockHash]) -> None:
        """Takes the blocks with these hashes out of the prefix cache, wherever they are."""
        for cached in filter(None, map(self.index.by_hash.get, hashes)):
            if cached.on_host:
                self.host.drop(cached)
            else:
                blocks = [cached.location]
                self.share(blocks)
                self.invalidate(blocks)
                self.release(blocks)

    def evict_ahead(self) -> None:
        """Offloads a few blocks before they are needed, so that no decode waits for a copy."""
        num_wanted = min(len(self._ref_counts) // 16, self.host.num_slots // 16, _MAX_EVICTED_AHEAD)
        while len(self._empty) < num_wanted and self._cached:
            self._empty.appendleft(self._evict())

    def _evict(self) -> int:
        cached = self._cached.pop()
        block = cached.location  # which offloading changes
        self.host.offload(cached)
        return block

    def _move(self, to_host: bool, block: int, slot: int) -> None:
        self._copy_tickets[block] = self._queue_move(to_host, block, slot)
