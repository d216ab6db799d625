"""Hands out the blocks of one cache group."""

from collections import OrderedDict
from collections.abc import Sequence

from baton.messages import BlockCounts
from model_engine.kv_cache.prefix_index import BlockHash, PrefixIndex


class BlockPool:
    """A block is in use, cached or empty. Cached ones are taken last, the longest unused first."""

    def __init__(self, num_blocks: int) -> None:
        self.index = PrefixIndex()
        self._owners = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that host pages are touched only when needed
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._distrusted: set[int] = set()  # all in use

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    def counts(self) -> BlockCounts:
        total = len(self._owners)
        return BlockCounts(total=total, in_use=total - self.num_free, cached=len(self._cached))

    def num_free_among(self, blocks: Sequence[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            self.index.remove(block)
        self._owners[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._owners[block] += 1

    def publish(self, table: Sequence[int], first: int, hashes: Sequence[BlockHash]) -> None:
        """Makes hits of a table's blocks from `first` on."""
        if not self._distrusted or self._distrusted.isdisjoint(table):
            for index, block_hash in enumerate(hashes, first):
                self.index.add(block_hash, table[index])

    def distrust(self, blocks: Sequence[int]) -> None:
        self._distrusted.update(blocks)
        for block in blocks:
            if block in self.index:
                self.index.remove(block)

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is useful without its tail, so it should outlive it.
        for block in reversed(blocks):
            self._owners[block] -= 1
            if self._owners[block] > 0:
                continue
            if block in self.index:
                self._cached[block] = None
            else:
                self._distrusted.discard(block)
                self._empty.append(block)
