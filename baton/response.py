"""What a caller gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.request import ContextPhaseParams

# how the error of a request that has used up max_request_tries begins
OUT_OF_TRIES = "given up after"


class FinishReason(StrEnum):
    LENGTH = "length"
    END_ID = "end_id"
    STOP_WORDS = "stop_words"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a request has cost so far, and where it ran."""

    prompt_tokens: int
    cached_tokens: int  # prompt tokens found in the cache of the worker that read the prompt
    output_tokens: int  # of all the sequences, or of the beams that are returned
    kv_bytes_moved: int
    context_worker: str
    generation_worker: str  # empty if the context phase was all there was


@dataclass(frozen=True, kw_only=True)
class Timings:
    """A request's way so far, in milliseconds since it arrived. What has not happened is None."""

    arrival_time: float  # in seconds since 1970
    first_scheduled_ms: float | None = None  # it got blocks and a place in a batch
    first_token_ms: float | None = None
    transfer_start_ms: float | None = None
    transfer_end_ms: float | None = None
    last_token_ms: float | None = None
    allocated_blocks: int = 0  # taken for it, on all workers together
    reused_blocks: int = 0  # of the prompt, where that was read
    missed_blocks: int = 0  # the rest of the prompt's


@dataclass(frozen=True, kw_only=True, slots=True)
class LogProb:
    """How likely one token was."""

    token_id: int
    log_prob: float
    rank: int  # 1 if no token was likelier
    top: dict[int, float]  # the likeliest tokens' IDs and log-probs, best first


class _Float32Rows:
    """Of float32. `numpy.asarray(rows)` gives them as a matrix, with no copy."""

    data: bytes  # little-endian

    @property
    def _width(self) -> int:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.data) // (4 * self._width)

    def __getitem__(self, position: int) -> list[float]:
        start = range(len(self))[position] * self._width
        return list(memoryview(self.data).cast("f")[start : start + self._width])

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (len(self), self._width),
            "typestr": "<f4",
            "data": self.data,
        }


@dataclass(frozen=True, kw_only=True)
class Logits(_Float32Rows):
    """A row for each position."""

    vocab_size: int
    data: bytes = field(repr=False)

    @property
    def _width(self) -> int:
        return self.vocab_size


@dataclass(frozen=True, kw_only=True)
class Embeddings(_Float32Rows):
    """One pooled row, or a row for each position."""

    width: int
    data: bytes = field(repr=False)

    @property
    def _width(self) -> int:
        return self.width


@dataclass(frozen=True, kw_only=True)
class Beam:
    text: str
    score: float  # what the search ranks it by
    finish_reason: FinishReason | None = None
    stop_reason: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call, or in a stream a piece of one: the first piece has the ID and the name, and `arguments` add up."""

    index: int  # among the answer's calls
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


@dataclass(frozen=True, kw_only=True)
class Result:
    """News of one sequence, or the whole state of a beam search."""

    output_token_ids: list[list[int]]  # for each beam, the tokens that are new in this response
    text: str  # the text that is new in this response
    is_final: bool  # the phase's last response
    finish_reason: FinishReason | None = None  # None while the answer goes on
    # with STOP_WORDS: the string or the token IDs that matched
    stop_reason: str | list[int] | None = None
    context_phase_params: ContextPhaseParams | None = None
    usage: Usage | None = None  # in final results
    timings: Timings | None = None  # likewise, with `return_timings`

    sequence_index: int = 0
    is_sequence_final: bool = False  # this sequence's last response in the phase
    decoding_iterations: int = 0  # the steps that have given this sequence tokens so far
    # of a beam search, best first; `text` is the best one's
    beams: list[Beam] = field(default_factory=list)
    reasoning: str = ""  # new, as `text` is
    tool_calls: list[ToolCall] = field(default_factory=list)  # likewise

    # What OutputConfig asked for. The lists have an entry for each beam.
    log_probs: list[list[LogProb]] = field(default_factory=list)  # of the new tokens
    cum_log_probs: list[float] = field(default_factory=list)  # of all the tokens so far
    # that the new tokens were chosen from
    generation_logits: list[Logits] = field(default_factory=list)
    prompt_log_probs: list[LogProb] = field(default_factory=list)  # in the request's first result
    context_logits: Logits | None = None  # likewise; row i follows prompt token i
    # likewise: an encoder's output, which is all that an encoder-only model gives
    embeddings: Embeddings | None = None


@dataclass(frozen=True, kw_only=True)
class Response:
    """A result or an error. An error is always the request's last response."""

    global_id: int
    client_id: int | None = None
    result: Result | None = None
    error: str | None = None
    # the error is the request's own fault, so sending it again will not help
    is_invalid: bool = False

    @property
    def is_final(self) -> bool:
        return self.result is None or self.result.is_final


def error_type(response: Response) -> Callable[[str], BatonError]:
    """Internal: makes the exception for a response that has an error, from a message."""
    assert response.error is not None
    if response.is_invalid:
        return InvalidRequestError
    return partial(UnavailableError, should_retry=not response.error.startswith(OUT_OF_TRIES))
