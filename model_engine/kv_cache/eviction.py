"""Which cached block goes next."""

import heapq
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

from baton.messages import BlockHash
from baton.request import DEFAULT_RETENTION_PRIORITY

T = TypeVar("T")


class KeyedHeap(Generic[T]):
    def __init__(self) -> None:
        self._records: dict[T, tuple[float, int, T]] = {}
        self._heap: list[tuple[float, int, T]] = []  # those, and outdated ones
        self._tie_breakers = count()

    def __len__(self) -> int:
        return len(self._records)

    def put(self, item: T, key: float) -> None:
        self._records[item] = record = (key, next(self._tie_breakers), item)
        heapq.heappush(self._heap, record)
        if len(self._heap) > 2 * len(self._records) + 16:
            self._heap = sorted(self._records.values())

    def discard(self, item: T) -> None:
        self._records.pop(item, None)

    def first(self) -> tuple[float, T]:
        while self._records.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0], self._heap[0][2]


_TICKS_PER_PRIORITY = 1 << 56


@dataclass(eq=False, slots=True)
class CachedBlock:
    """A full block that prompts can hit."""

    hash: BlockHash
    parent: BlockHash | None
    place: int  # a block of the pool, or a slot on the host
    on_host: bool = False
    priority: int = DEFAULT_RETENTION_PRIORITY
    last_used: int = 0  # a tick of its pool
    order: "EvictionOrder | None" = None  # unless it is in use


class EvictionOrder:
    """The lowest priority, and within it the longest unused. But none goes before a block that continues it."""

    def __init__(self) -> None:
        self._members: dict[BlockHash, CachedBlock] = {}
        self._num_children: dict[BlockHash | None, int] = {}  # among the members
        self._leaves: KeyedHeap[CachedBlock] = KeyedHeap()

    def __len__(self) -> int:
        return len(self._members)

    def continues(self, entry: CachedBlock) -> bool:
        return entry.hash in self._num_children

    def add(self, entry: CachedBlock) -> None:
        entry.order, self._members[entry.hash] = self, entry
        self._num_children[entry.parent] = self._num_children.get(entry.parent, 0) + 1
        if entry.parent in self._members:
            self._leaves.discard(self._members[entry.parent])
        self.rank(entry)

    def remove(self, entry: CachedBlock) -> None:
        entry.order = None
        del self._members[entry.hash]
        self._leaves.discard(entry)
        if num_siblings := self._num_children.pop(entry.parent) - 1:
            self._num_children[entry.parent] = num_siblings
        elif entry.parent in self._members:
            self.rank(self._members[entry.parent])

    def rank(self, member: CachedBlock) -> None:
        if member.hash not in self._num_children:
            self._leaves.put(member, member.priority * _TICKS_PER_PRIORITY + member.last_used)

    def pop(self) -> CachedBlock:
        _, entry = self._leaves.first()
        self.remove(entry)
        return entry
