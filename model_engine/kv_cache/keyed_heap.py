"""A priority queue whose items can be taken out or given another key."""

import heapq
from itertools import count
from typing import Generic, TypeVar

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
