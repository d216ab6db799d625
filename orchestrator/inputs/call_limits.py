"""The limits that count a whole call, and the work that its requests share.

A call is one HTTP request or one gRPC `Enqueue`. It can have thousands of prompts with the same settings, so a limit
on each prompt alone would not bound it.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from baton.errors import InvalidRequestError
from baton.request import Request

MAX_CALL_SEQUENCES = 65_536
MAX_CALL_LOG_PROBS = 4_000_000  # of the outputs, counting the likeliest tokens'
# below the cluster's limit, so that one call leaves room for others
MAX_CALL_BULK_BYTES = 384 << 20
_SMALL_QUEUE_TOKENS = 1 << 20  # a list of prompts may fill a max_queue_tokens up to this

T = TypeVar("T")


class SharedWork:
    """Remembers, for one call, what has been worked out from settings that its requests have in common."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[Any, object]] = {}

    def once(self, name: str, settings: tuple[object, ...], work: Callable[[], T]) -> T:
        """Returns `work()`, which must depend on `settings` alone.

        Settings are compared by identity: that is quick, and equality would confuse a schema's 1 with its true.
        """
        key = (name, *map(_identity, settings))
        if key not in self._results:
            # the settings are kept, so that their IDs are not reused
            self._results[key] = (work(), settings)
        return self._results[key][0]


def _identity(setting: object) -> int:
    """Empty lists and dicts are all alike, because each request makes its own for the fields that it leaves out."""
    return 0 if isinstance(setting, list | dict) and not setting else id(setting)


class CallTotals:
    """Adds up what a call's requests will hold, and raises InvalidRequestError as soon as a total passes its limit."""

    def __init__(self, max_prompt_tokens: int = sys.maxsize) -> None:
        self._max_prompt_tokens = max_prompt_tokens
        # A list can wait long for its turns, and must leave others room in the queue meanwhile.
        self._max_list_tokens = max(
            max_prompt_tokens * 3 // 4, min(max_prompt_tokens, _SMALL_QUEUE_TOKENS)
        )
        self._num_requests = 0
        self._prompt_tokens = 0
        self._log_probs = 0
        self._bulk_bytes: Counter[str] = Counter()

    def add(self, prompt_tokens: int, log_probs: int, bulk_bytes: Mapping[str, int]) -> None:
        """Counts one more request. `bulk_bytes` is by the name of the field that causes them."""
        self._num_requests += 1
        self._prompt_tokens += prompt_tokens
        self._log_probs += log_probs
        self._bulk_bytes.update(bulk_bytes)
        max_tokens = self._max_prompt_tokens if self._num_requests == 1 else self._max_list_tokens
        if self._prompt_tokens > max_tokens:
            raise self._refusal(
                f"the prompts have {self._prompt_tokens} tokens",
                f"{max_tokens} (it follows from max_queue_tokens)",
                "shorten the prompt",
            )
        if self._log_probs > MAX_CALL_LOG_PROBS:
            raise self._refusal(
                f"log_probs could come to {self._log_probs} values",
                str(MAX_CALL_LOG_PROBS),
                "lower max_tokens, or the number of likeliest tokens",
            )
        if self._bulk_bytes.total() > MAX_CALL_BULK_BYTES:
            [(field, _)] = self._bulk_bytes.most_common(1)
            raise self._refusal(
                f"the requests would hold over {self._bulk_bytes.total() >> 20} MiB, most of it for {field}",
                f"{MAX_CALL_BULK_BYTES >> 20} MiB",
                "ask for less of that",
            )

    def _refusal(self, problem: str, limit: str, advice: str) -> InvalidRequestError:
        if self._num_requests > 1:
            advice += f", or send at most {self._num_requests - 1} prompts in a call"
        return InvalidRequestError(f"{problem}, and the limit for one call is {limit}: {advice}")


def check_sequence_count(requests: Sequence[Request]) -> None:
    """Refuses a call with too many sequences, before any of them is set up."""
    count = sum(
        max(each.sampling.beam_width, each.sampling.num_return_sequences or 1) for each in requests
    )
    # a single request has a lower limit of its own
    if len(requests) > 1 and count > MAX_CALL_SEQUENCES:
        raise InvalidRequestError(
            f"num_return_sequences and beam_width come to {count} sequences, and the limit for one call is "
            f"{MAX_CALL_SEQUENCES}: send fewer requests in a call"
        )
