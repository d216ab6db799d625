"""The requests that have no blocks yet, and whose turn it is."""

from bisect import bisect_left, insort
from collections.abc import Callable, Container
from enum import Enum, auto
from typing import Any

from model_engine.request import EngineRequest

OLDEST_EVERY = 4


class Kind(Enum):
    LOCAL = auto()  # computed here, and waits for no other worker
    AWAITED = auto()  # a prompt that another worker is sure to pull
    REMOTE = auto()  # its KV comes from another worker


def by_age(request: EngineRequest) -> Any:
    return request.key


def by_priority(request: EngineRequest) -> Any:
    return -request.task.priority, request.key


Order = Callable[[EngineRequest], Any]


class Turns:
    """Most turns go to the highest priority. The others go to the oldest request, so that none starves."""

    def __init__(self) -> None:
        self._taken = 0

    @property
    def order(self) -> Order:
        return by_age if self._taken % OLDEST_EVERY == OLDEST_EVERY - 1 else by_priority

    def advance(self) -> None:
        self._taken += 1


class SortedRequests:
    def __init__(self, order: Order) -> None:
        self.requests: list[EngineRequest] = []
        self._order = order

    def add(self, request: EngineRequest) -> None:
        insort(self.requests, request, key=self._order)

    def remove(self, request: EngineRequest) -> None:
        start = bisect_left(self.requests, self._order(request), key=self._order)
        del self.requests[self.requests.index(request, start)]


_Lane = tuple[Kind, int]  # with the power of two that its requests' lengths do not exceed


class WaitingQueue:
    """One queue, indexed by kind and length, so that a look-up costs the same however many requests wait."""

    def __init__(self) -> None:
        self._lanes: dict[_Lane, dict[Order, SortedRequests]] = {}
        self._lane_of: dict[EngineRequest, _Lane] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def kind_of(self, request: EngineRequest) -> Kind:
        return self._lane_of[request][0]

    def add(self, request: EngineRequest, kind: Kind) -> None:
        lane = self._lane_of[request] = kind, 1 << (request.num_tokens - 1).bit_length()
        if lane not in self._lanes:
            self._lanes[lane] = {order: SortedRequests(order) for order in (by_age, by_priority)}
        for each in self._lanes[lane].values():
            each.add(request)

    def discard(self, request: EngineRequest) -> None:
        if lane := self._lane_of.pop(request, None):
            for each in self._lanes[lane].values():
                each.remove(request)
            if not self._lanes[lane][by_age].requests:
                del self._lanes[lane]

    def first(self, order: Order, kinds: Container[Kind], max_length: int | None = None) -> EngineRequest | None:
        """`max_length` is rounded down to a power of two."""
        firsts = (
            lane[order].requests[0]
            for (kind, length), lane in self._lanes.items()
            if kind in kinds and (max_length is None or length <= max_length)
        )
        return min(firsts, key=order, default=None)
