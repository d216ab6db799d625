"""The limits on a whole call, and a cache of the work that the call's requests share.

A call is one HTTP request or one gRPC `Enqueue`. It can have thousands of prompts with the same
settings, so a limit on each prompt alone would not bound it.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from baton.errors import InvalidRequestError
from baton.request import Request

MAX_CALL_SEQUENCES = 65_536
MAX_CALL_LOG_PROBS = 4_000_000  # of the output tokens, top log-probs included
# This is below the cluster's limit on bulk (see memory_estimate.py), so that one call cannot shut
# out all others.
MAX_CALL_BULK_BYTES = 384 << 20
# A call with several prompts may fill the whole queue if max_queue_tokens is at most this.
_SMALL_QUEUE_TOKENS = 1 << 20

T = TypeVar("T")


class SharedWork:
    """A cache, for one call, of what is computed from settings that its requests have in common."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[Any, object]] = {}

    def compute_once(self, name: str, settings: tuple[object, ...], work: Callable[[], T]) -> T:
        """Returns `work()`, computed once for this `name` and these `settings`.

        The result must depend on `settings` alone. They are compared by identity: that is quick,
        and equality would confuse a JSON schema's 1 with its true.
        """
        key = (name, *map(_identity, settings))
        if key not in self._results:
            # The settings are kept alive, so that no other object gets one of their IDs.
            self._results[key] = (work(), settings)
        return self._results[key][0]


def _identity(setting: object) -> int:
    """Returns `id(setting)`, or 0 for an empty list or dict.

    Each request makes its own empty containers for the fields that it leaves out, and those must
    count as the same setting.
    """
    return 0 if isinstance(setting, list | dict) and not setting else id(setting)


class CallTotals:
    """The running totals of one call's prompt tokens, log-probs and bulk, each with a limit."""

    def __init__(self, max_prompt_tokens: int = sys.maxsize) -> None:
        """`max_prompt_tokens` is the cluster's `max_queue_tokens`."""
        self._max_single_prompt_tokens = max_prompt_tokens
        # A call with several prompts can stay in the queue for long, so it must leave a quarter of
        # the queue to others.
        self._max_multi_prompt_tokens = max(
            max_prompt_tokens * 3 // 4, min(max_prompt_tokens, _SMALL_QUEUE_TOKENS)
        )
        self._num_requests = 0
        self._num_prompt_tokens = 0
        self._num_log_probs = 0
        self._bulk_bytes: Counter[str] = Counter()

    def add(
        self, num_prompt_tokens: int, num_log_probs: int, bulk_bytes: Mapping[str, int]
    ) -> None:
        """Counts one more request, and raises InvalidRequestError if a total passes its limit.

        `bulk_bytes` is keyed by the request field that causes them.
        """
        self._num_requests += 1
        self._num_prompt_tokens += num_prompt_tokens
        self._num_log_probs += num_log_probs
        self._bulk_bytes.update(bulk_bytes)
        is_first = self._num_requests == 1
        max_tokens = self._max_single_prompt_tokens if is_first else self._max_multi_prompt_tokens
        if self._num_prompt_tokens > max_tokens:
            raise self._limit_error(
                problem=f"the prompts have {self._num_prompt_tokens} tokens",
                limit=f"{max_tokens} (it follows from max_queue_tokens)",
                advice="shorten the prompt",
            )
        if self._num_log_probs > MAX_CALL_LOG_PROBS:
            raise self._limit_error(
                problem=f"log_probs could come to {self._num_log_probs} values",
                limit=str(MAX_CALL_LOG_PROBS),
                advice="lower max_tokens, or the number of likeliest tokens",
            )
        if self._bulk_bytes.total() > MAX_CALL_BULK_BYTES:
            [(field, _)] = self._bulk_bytes.most_common(1)
            total_mib = self._bulk_bytes.total() >> 20
            raise self._limit_error(
                problem=f"the requests would hold over {total_mib} MiB, most of it for {field}",
                limit=f"{MAX_CALL_BULK_BYTES >> 20} MiB",
                advice="ask for less of that",
            )

    def _limit_error(self, problem: str, limit: str, advice: str) -> InvalidRequestError:
        if self._num_requests > 1:
            advice += f", or send at most {self._num_requests - 1} prompts in a call"
        return InvalidRequestError(f"{problem}, and the limit for one call is {limit}: {advice}")


def check_sequence_count(requests: Sequence[Request]) -> None:
    """Refuses a call with too many sequences, before any of them is set up."""
    num_sequences = sum(
        max(request.sampling.beam_width, request.sampling.num_return_sequences or 1)
        for request in requests
    )
    # A single request has a lower limit of its own.
    if len(requests) > 1 and num_sequences > MAX_CALL_SEQUENCES:
        raise InvalidRequestError(
            f"num_return_sequences and beam_width come to {num_sequences} sequences, and the limit "
            f"for one call is {MAX_CALL_SEQUENCES}: send fewer requests in a call"
        )
