"""A bounded set of requests."""

from collections import defaultdict
from collections.abc import Iterator

from baton.errors import InvalidRequestError, OverloadedError
from orchestrator.dispatch.request_state import RequestState

MAX_BULK_BYTES = 512 << 20  # orchestrator/inputs/memory_estimate.py says what counts


class RequestTable:
    """Flights by global ID, oldest first, under limits on their number, their prompts' tokens and their bulk."""

    def __init__(self, max_requests: int, max_tokens: int) -> None:
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._req_states: dict[int, RequestState] = {}
        self._num_tokens = self._bulk_bytes = 0
        self.get = self._req_states.get

    def __len__(self) -> int:
        return len(self._req_states)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(self._req_states.values())

    def add(self, req_state: RequestState) -> None:
        self._req_states[req_state.key.global_id] = req_state
        self._num_tokens += len(req_state.tokenized.prompt)
        self._bulk_bytes += req_state.bulk_bytes

    def discard(self, req_state: RequestState) -> None:
        if self._req_states.pop(req_state.key.global_id, None):
            self._num_tokens -= len(req_state.tokenized.prompt)
            self._bulk_bytes -= req_state.bulk_bytes

    def has_room_for(self, num_requests: int, num_tokens: int, bulk_bytes: int = 0) -> bool:
        return (
            len(self) + num_requests <= self._max_requests
            and self._num_tokens + num_tokens <= self._max_tokens
            and self._bulk_bytes + bulk_bytes <= MAX_BULK_BYTES
        )

    def oldest_of_largest_owner(self) -> RequestState:
        shares: dict[str | None, float] = defaultdict(float)
        for req_state in self:
            shares[req_state.owner] += (
                1 / self._max_requests + len(req_state.tokenized.prompt) / self._max_tokens
            )
            shares[req_state.owner] += req_state.bulk_bytes / MAX_BULK_BYTES
        largest = max(shares, key=shares.__getitem__)
        return next(req_state for req_state in self if req_state.owner == largest)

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

    def require_room_for_bulk(self, num_bytes: int) -> None:
        if not self.has_room_for(0, 0, num_bytes):
            error = InvalidRequestError if num_bytes > MAX_BULK_BYTES else OverloadedError
            raise error(
                f"the call holds {num_bytes >> 20} MiB beside its tokens, such as logits, biases, grammars or images; "
                f"{self._bulk_bytes >> 20} MiB are in flight, and the limit is {MAX_BULK_BYTES >> 20} MiB"
            )
