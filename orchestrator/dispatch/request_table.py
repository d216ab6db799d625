"""The table of admitted requests, whose limits are the cluster's admission control."""

from collections import defaultdict
from collections.abc import Iterator

from baton.errors import InvalidRequestError, OverloadedError
from orchestrator.dispatch.request_state import RequestState

# Bulk is the memory that requests hold besides their tokens. orchestrator.inputs.memory_estimate
# says what counts.
MAX_BULK_BYTES = 512 << 20


class RequestTable:
    """Requests by global ID, oldest first, with limits on their number, prompt tokens and bulk.

    `add` enforces no limit, so check first.
    """

    def __init__(self, max_queue_size: int, max_queue_tokens: int) -> None:
        self._max_queue_size = max_queue_size
        self._max_queue_tokens = max_queue_tokens
        self._req_states: dict[int, RequestState] = {}
        self._num_tokens = 0
        self._bulk_bytes = 0
        self.get = self._req_states.get  # the dict's own method, as it is called for every token

    def __len__(self) -> int:
        return len(self._req_states)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(self._req_states.values())

    def add(self, req_state: RequestState) -> None:
        self._req_states[req_state.key.global_id] = req_state
        self._num_tokens += len(req_state.tokenized.prompt_token_ids)
        self._bulk_bytes += req_state.bulk_bytes

    def discard(self, req_state: RequestState) -> None:
        if self._req_states.pop(req_state.key.global_id, None):
            self._num_tokens -= len(req_state.tokenized.prompt_token_ids)
            self._bulk_bytes -= req_state.bulk_bytes

    def oldest_of_largest_owner(self) -> RequestState:
        """Returns the oldest request of the client that has the largest share of the limits."""
        shares: dict[str | None, float] = defaultdict(float)
        for req_state in self:
            token_share = len(req_state.tokenized.prompt_token_ids) / self._max_queue_tokens
            shares[req_state.owner] += 1 / self._max_queue_size + token_share
            shares[req_state.owner] += req_state.bulk_bytes / MAX_BULK_BYTES
        largest = max(shares, key=shares.__getitem__)
        return next(req_state for req_state in self if req_state.owner == largest)

    def has_capacity_for(
        self, num_requests: int = 0, num_tokens: int = 0, bulk_bytes: int = 0
    ) -> bool:
        return (
            len(self) + num_requests <= self._max_queue_size
            and self._num_tokens + num_tokens <= self._max_queue_tokens
            and self._bulk_bytes + bulk_bytes <= MAX_BULK_BYTES
        )

    def require_capacity_for(
        self, num_requests: int, num_tokens: int, num_tokenizing: int = 0
    ) -> None:
        """Raises OverloadedError if a call cannot fit now, InvalidRequestError if it never can.

        `num_tokenizing` counts other requests that are about to be added.
        """
        if num_requests > self._max_queue_size:
            raise InvalidRequestError(
                f"the call has {num_requests} requests, "
                f"and max_queue_size is {self._max_queue_size}"
            )
        if num_tokens > self._max_queue_tokens:
            raise InvalidRequestError(
                f"the call has {num_tokens} prompt tokens, "
                f"and max_queue_tokens is {self._max_queue_tokens}"
            )
        if not self.has_capacity_for(num_requests=num_tokenizing + num_requests):
            raise OverloadedError(
                f"{len(self) + num_tokenizing} requests are in flight, "
                f"and {num_requests} more would pass max_queue_size ({self._max_queue_size})"
            )
        if not self.has_capacity_for(num_tokens=num_tokens):
            raise OverloadedError(
                f"{self._num_tokens} prompt tokens are in flight, "
                f"and {num_tokens} more would pass max_queue_tokens ({self._max_queue_tokens})"
            )

    def require_capacity_for_bulk(self, num_bytes: int) -> None:
        """Raises as `require_capacity_for` does, if a call's bulk does not fit."""
        if not self.has_capacity_for(bulk_bytes=num_bytes):
            error_type = InvalidRequestError if num_bytes > MAX_BULK_BYTES else OverloadedError
            raise error_type(
                f"the call holds {num_bytes >> 20} MiB beside its tokens, such as logits, biases, "
                f"grammars or images; {self._bulk_bytes >> 20} MiB are in flight, "
                f"and the limit is {MAX_BULK_BYTES >> 20} MiB"
            )
