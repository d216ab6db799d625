"""The waiting queue: the requests that have no blocks yet, and their order of admission."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

from baton.messages import RequestKey
from model_engine.request import EngineRequest, RequestStatus

_OLDEST_EVERY = 4  # one turn in this many goes to the oldest request

# A sort key for requests: `by_age` or `by_priority`.
Order = Callable[[EngineRequest], Any]
# The worker that will pull a request's KV, if one is sure to: its `awaited_by`.
Destination = str | None


def by_age(request: EngineRequest) -> RequestKey:
    """Sorts the oldest first, since global IDs grow with time."""
    return request.key


def by_priority(request: EngineRequest) -> tuple[float, RequestKey]:
    """Sorts the highest priority first, and within a priority the oldest."""
    return -request.tokenized.priority, request.key


class TurnOrder:
    """Gives most turns to the highest priority, and the others to the oldest, so none starves.

    Each destination counts only the turns that it was open for. Otherwise the oldest request's turn
    could always come while back-pressure has closed its destination.
    """

    def __init__(self) -> None:
        self._turns_since_oldest: Counter[Destination] = Counter()

    def order(self, destinations: Collection[Destination]) -> Order:
        """Returns the order for the next turn among these open destinations."""
        for destination in destinations:
            if self._turns_since_oldest[destination] >= _OLDEST_EVERY - 1:
                return by_age
        return by_priority

    def advance(self, destinations: Collection[Destination]) -> None:
        """Counts a turn that was taken."""
        was_oldest = self.order(destinations) is by_age
        for destination in destinations:
            if was_oldest:
                self._turns_since_oldest[destination] = 0
            else:
                self._turns_since_oldest[destination] += 1


class SortedRequests:
    """A list of requests that stays sorted."""

    def __init__(self, order: Order) -> None:
        self.requests: list[EngineRequest] = []
        self._order = order

    def add(self, request: EngineRequest) -> None:
        insort(self.requests, request, key=self._order)

    def remove(self, request: EngineRequest) -> None:
        start = bisect_left(self.requests, self._order(request), key=self._order)
        del self.requests[self.requests.index(request, start)]


class _BucketKey(NamedTuple):
    """What the requests in one bucket of the queue have in common."""

    status: RequestStatus
    destination: Destination
    max_length: int  # their length, rounded up to a power of two


class WaitingQueue:
    """One queue for all waiting and preempted requests.

    It is kept in sorted buckets, so that a look-up costs the same however many requests wait.
    """

    def __init__(self) -> None:
        self._buckets: dict[_BucketKey, dict[Order, SortedRequests]] = {}
        self._bucket_keys: dict[EngineRequest, _BucketKey] = {}

    def __len__(self) -> int:
        return len(self._bucket_keys)

    def destinations(self) -> set[Destination]:
        return {key.destination for key in self._buckets}

    def add(self, request: EngineRequest) -> None:
        max_length = 1 << (request.num_tokens - 1).bit_length()
        key = _BucketKey(request.status, request.awaited_by, max_length)
        self._bucket_keys[request] = key
        if key not in self._buckets:
            self._buckets[key] = {order: SortedRequests(order) for order in (by_age, by_priority)}
        for sorted_requests in self._buckets[key].values():
            sorted_requests.add(request)

    def discard(self, request: EngineRequest) -> None:
        if key := self._bucket_keys.pop(request, None):
            bucket = self._buckets[key]
            for sorted_requests in bucket.values():
                sorted_requests.remove(request)
            if not bucket[by_age].requests:
                del self._buckets[key]

    def first(
        self,
        order: Order,
        statuses: Container[RequestStatus],
        destinations: Container[Destination],
        max_length: int | None = None,
    ) -> EngineRequest | None:
        """Returns the first matching request. `max_length` is rounded down to a power of two."""
        firsts = (
            bucket[order].requests[0]
            for key, bucket in self._buckets.items()
            if key.status in statuses
            and key.destination in destinations
            and (max_length is None or key.max_length <= max_length)
        )
        return min(firsts, key=order, default=None)
