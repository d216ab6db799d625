"""The requests that have no blocks yet, and whose turn it is."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

from model_engine.request import EngineRequest, RequestStatus

OLDEST_EVERY = 4


def by_age(request: EngineRequest) -> Any:
    return request.key


def by_priority(request: EngineRequest) -> Any:
    return -request.tokenized.priority, request.key


Order = Callable[[EngineRequest], Any]


Line = str | None  # the worker that awaits a request, if any does


class Turns:
    """Most turns go to the highest priority. The others go to the oldest request, so that none starves.

    Each line counts only the turns that it was open for, or the oldest's turn could always come while it is stopped.
    """

    def __init__(self) -> None:
        self._since_oldest: Counter[Line] = Counter()

    def order(self, lines: Collection[Line]) -> Order:
        return (
            by_age
            if any(self._since_oldest[line] >= OLDEST_EVERY - 1 for line in lines)
            else by_priority
        )

    def advance(self, lines: Collection[Line]) -> None:
        was_oldest = self.order(lines) is by_age
        for line in lines:
            self._since_oldest[line] = 0 if was_oldest else self._since_oldest[line] + 1


class SortedRequests:
    def __init__(self, order: Order) -> None:
        self.requests: list[EngineRequest] = []
        self._order = order

    def add(self, request: EngineRequest) -> None:
        insort(self.requests, request, key=self._order)

    def remove(self, request: EngineRequest) -> None:
        start = bisect_left(self.requests, self._order(request), key=self._order)
        del self.requests[self.requests.index(request, start)]


class _Lane(NamedTuple):
    status: RequestStatus
    line: Line
    max_length: int  # a power of two


class WaitingQueue:
    """One queue, indexed by status, line and length, so that a look-up costs the same however many requests wait."""

    def __init__(self) -> None:
        self._lanes: dict[_Lane, dict[Order, SortedRequests]] = {}
        self._lane_of: dict[EngineRequest, _Lane] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def lines(self) -> set[Line]:
        return {lane.line for lane in self._lanes}

    def add(self, request: EngineRequest) -> None:
        lane = self._lane_of[request] = _Lane(
            request.status, request.awaited_by, 1 << (request.num_tokens - 1).bit_length()
        )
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

    def first(
        self,
        order: Order,
        statuses: Container[RequestStatus],
        lines: Container[Line],
        max_length: int | None = None,
    ) -> EngineRequest | None:
        """`max_length` is rounded down to a power of two."""
        firsts = (
            orders[order].requests[0]
            for lane, orders in self._lanes.items()
            if lane.status in statuses
            and lane.line in lines
            and (max_length is None or lane.max_length <= max_length)
        )
        return min(firsts, key=order, default=None)
