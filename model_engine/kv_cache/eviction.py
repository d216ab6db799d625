"""The eviction order of a prefix cache: by retention priority, then least recently used."""

import heapq
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

from baton.messages import BlockHash
from baton.request import DEFAULT_RETENTION_PRIORITY

_TICKS_PER_PRIORITY = 1 << 56  # so many that the priority always outweighs the last use

T = TypeVar("T")


class KeyedHeap(Generic[T]):
    """A priority queue whose items can be removed, or given another key."""

    def __init__(self) -> None:
        self._records: dict[T, tuple[float, int, T]] = {}
        self._heap: list[tuple[float, int, T]] = []  # the records, and outdated ones
        self._tie_breakers = count()

    def __len__(self) -> int:
        return len(self._records)

    def put(self, item: T, key: float) -> None:
        """Adds an item, or changes its key."""
        record = (key, next(self._tie_breakers), item)
        self._records[item] = record
        heapq.heappush(self._heap, record)
        if len(self._heap) > 2 * len(self._records) + 16:
            self._heap = sorted(self._records.values())

    def discard(self, item: T) -> None:
        self._records.pop(item, None)

    def peek(self) -> tuple[float, T]:
        """Returns the lowest key and its item."""
        while True:
            record = self._heap[0]
            key, _, item = record
            if self._records.get(item) is record:
                return key, item
            heapq.heappop(self._heap)


@dataclass(eq=False, slots=True)
class CachedBlock:
    """A full block in the prefix cache, whether or not a sequence is using it."""

    hash: BlockHash
    parent: BlockHash | None  # the block before it, if it is useless without that one
    location: int  # a block of the pool, or a slot of the host tier
    on_host: bool = False
    priority: int = DEFAULT_RETENTION_PRIORITY
    last_used: int = 0  # a tick of its pool
    eviction_order: "EvictionOrder | None" = None  # that it waits in; None while it is in use


class EvictionOrder:
    """One tier's evictable blocks: the lowest priority goes first, and within it the LRU block.

    Only leaves are evicted: a block never goes before a child of it that is in the same tier.
    """

    def __init__(self) -> None:
        self._members: dict[BlockHash, CachedBlock] = {}
        self._num_children: dict[BlockHash | None, int] = {}  # among the members, by parent
        self._leaves: KeyedHeap[CachedBlock] = KeyedHeap()

    def __len__(self) -> int:
        return len(self._members)

    def has_child_of(self, cached: CachedBlock) -> bool:
        return cached.hash in self._num_children

    def add(self, cached: CachedBlock) -> None:
        cached.eviction_order = self
        self._members[cached.hash] = cached
        self._num_children[cached.parent] = self._num_children.get(cached.parent, 0) + 1
        if cached.parent in self._members:
            self._leaves.discard(self._members[cached.parent])
        self.update_rank(cached)

    def remove(self, cached: CachedBlock) -> None:
        cached.eviction_order = None
        del self._members[cached.hash]
        self._leaves.discard(cached)
        num_siblings = self._num_children.pop(cached.parent) - 1
        if num_siblings:
            self._num_children[cached.parent] = num_siblings
        elif cached.parent in self._members:
            self.update_rank(self._members[cached.parent])

    def update_rank(self, member: CachedBlock) -> None:
        """Sorts a member in by its current priority and last use, if it is a leaf."""
        if member.hash not in self._num_children:
            self._leaves.put(member, member.priority * _TICKS_PER_PRIORITY + member.last_used)

    def pop(self) -> CachedBlock:
        """Removes and returns the next block to evict."""
        _, cached = self._leaves.peek()
        self.remove(cached)
        return cached
