"""A bounded set of requests."""

from collections import defaultdict
from collections.abc import Iterator

from baton.errors import InvalidRequestError, OverloadedError
from orchestrator.requests.flight import Flight


class Roster:
    """Flights by global ID, oldest first, under a limit on their number and one on their prompts' tokens."""

    def __init__(self, max_requests: int, max_tokens: int) -> None:
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._flights: dict[int, Flight] = {}
        self._num_tokens = 0
        self.get = self._flights.get

    def __len__(self) -> int:
        return len(self._flights)

    def __iter__(self) -> Iterator[Flight]:
        return iter(self._flights.values())

    def add(self, flight: Flight) -> None:
        self._flights[flight.key.global_id] = flight
        self._num_tokens += len(flight.task.prompt)

    def discard(self, flight: Flight) -> None:
        if self._flights.pop(flight.key.global_id, None):
            self._num_tokens -= len(flight.task.prompt)

    def has_room_for(self, num_requests: int, num_tokens: int) -> bool:
        return len(self) + num_requests <= self._max_requests and self._num_tokens + num_tokens <= self._max_tokens

    def oldest_of_largest_owner(self) -> Flight:
        shares: dict[str | None, float] = defaultdict(float)
        for flight in self:
            shares[flight.owner] += 1 / self._max_requests + len(flight.task.prompt) / self._max_tokens
        largest = max(shares, key=shares.__getitem__)
        return next(flight for flight in self if flight.owner == largest)

    def require_room_for(self, num_requests: int, num_tokens: int, num_entering: int = 0) -> None:
        """`num_entering` other requests are about to be added. A call that could never fit is wrong, not early."""
        if num_requests > self._max_requests:
            raise InvalidRequestError(
                f"the call has {num_requests} requests, and max_queue_size is {self._max_requests}"
            )
        if num_tokens > self._max_tokens:
            raise InvalidRequestError(
                f"the call has {num_tokens} prompt tokens, and max_queue_tokens is {self._max_tokens}"
            )
        if not self.has_room_for(num_entering + num_requests, 0):
            raise OverloadedError(
                f"{len(self) + num_entering} requests are in flight, and {num_requests} more would pass "
                f"max_queue_size ({self._max_requests})"
            )
        if not self.has_room_for(0, num_tokens):
            raise OverloadedError(
                f"{self._num_tokens} prompt tokens are in flight, and {num_tokens} more would pass "
                f"max_queue_tokens ({self._max_tokens})"
            )
