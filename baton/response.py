"""`Response` and its parts: what a caller gets back. `Result` is closest to vLLM's RequestOutput.

A new field here needs one of the same name in proto/baton/v1/baton.proto (see baton.protobuf).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.request import ContextPhaseParams

# The error message of a request that has used up max_request_tries begins with this.
OUT_OF_TRIES_PREFIX = "given up after"


class FinishReason(StrEnum):
    """Why a sequence ended."""

    LENGTH = "length"  # it reached `max_tokens`, or the end of the context window
    END_ID = "end_id"  # the model wrote an end-of-sequence token
    STOP_WORDS = "stop_words"  # it matched `stop`, `stop_token_ids` or `stop_words`
    TIMED_OUT = "timed_out"  # `allotted_time_ms` or the cluster's `max_idle_seconds` passed
    CANCELLED = "cancelled"


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A request's token counts so far, and the workers that it ran on."""

    prompt_tokens: int
    cached_tokens: int  # prompt tokens found in the prefix cache of the worker that prefilled
    output_tokens: int  # of all the sequences, or of the beams that are returned
    kv_bytes_moved: int
    context_worker: str
    generation_worker: str  # empty if the request ran only its context phase


@dataclass(frozen=True, kw_only=True)
class Timings:
    """When a request reached each stage, in milliseconds since it arrived, and its KV block counts.

    A stage that it has not reached is None.
    """

    arrival_time: float  # in seconds since 1970
    first_scheduled_ms: float | None = None  # when it first got blocks and a batch slot
    first_token_ms: float | None = None
    transfer_start_ms: float | None = None
    transfer_end_ms: float | None = None
    last_token_ms: float | None = None
    allocated_blocks: int = 0  # newly allocated for it, on all workers together
    reused_blocks: int = 0  # the prompt's blocks that its prefill found in the prefix cache
    missed_blocks: int = 0  # the prompt's other blocks


@dataclass(frozen=True, kw_only=True, slots=True)
class LogProb:
    """One token's log-probability, with the likeliest tokens at its position."""

    token_id: int
    log_prob: float
    rank: int  # 1 if no token was likelier
    top: dict[int, float]  # the likeliest tokens' IDs and log-probs, best first


class _Float32Rows:
    """A matrix of float32, stored as bytes so that the client needs no NumPy.

    Indexing gives a row as a list. `numpy.asarray(rows)` gives the whole matrix, with no copy.
    """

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
    """A float32 matrix of logits, with a row for each position.

    Indexing gives a row as a list. `numpy.asarray(logits)` gives the whole matrix, with no copy.
    """

    vocab_size: int
    data: bytes = field(repr=False)

    @property
    def _width(self) -> int:
        return self.vocab_size


@dataclass(frozen=True, kw_only=True)
class Embeddings(_Float32Rows):
    """A float32 matrix of embeddings: one pooled row, or a row for each position.

    Indexing gives a row as a list. `numpy.asarray(embeddings)` gives the matrix, with no copy.
    """

    width: int
    data: bytes = field(repr=False)

    @property
    def _width(self) -> int:
        return self.width


@dataclass(frozen=True, kw_only=True)
class Beam:
    """One hypothesis of a beam search. Its tokens are in `Result.output_token_ids`."""

    text: str
    score: float  # what the search ranks the beams by
    finish_reason: FinishReason | None = None
    stop_reason: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A tool call by the model or, in a stream, a delta of one.

    The first delta has the ID and the name. Join the deltas' `arguments` to get the whole JSON.
    """

    index: int  # which of the response's calls this is
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


@dataclass(frozen=True, kw_only=True)
class Result:
    """The new output of one sequence, or the whole state of a beam search.

    Outside a beam search there is a single beam, so the tokens are `output_token_ids[0]`.
    """

    output_token_ids: list[list[int]]  # for each beam, the tokens that are new in this response
    text: str  # the text that is new in this response
    is_final: bool  # whether this is the phase's last response
    finish_reason: FinishReason | None = None  # None while the sequence continues
    # With STOP_WORDS, this is the string or the token IDs that matched.
    stop_reason: str | list[int] | None = None
    context_phase_params: ContextPhaseParams | None = None  # continues a context-only request
    usage: Usage | None = None  # in final results
    timings: Timings | None = None  # in final results, with `return_timings`

    sequence_index: int = 0  # which of `num_return_sequences` this result belongs to
    is_sequence_final: bool = False  # whether this is the sequence's last response in the phase
    decoding_iterations: int = 0  # the steps that have given this sequence tokens so far
    # A beam search lists its beams here, best first. `text` is then the best beam's.
    beams: list[Beam] = field(default_factory=list)
    reasoning: str = ""  # the reasoning that is new in this response
    tool_calls: list[ToolCall] = field(default_factory=list)  # the new calls, or deltas of calls

    # The rest is what OutputConfig asked for. The first three lists have an entry for each beam.
    log_probs: list[list[LogProb]] = field(default_factory=list)  # of the new tokens
    cum_log_probs: list[float] = field(default_factory=list)  # of all the tokens so far
    generation_logits: list[Logits] = field(default_factory=list)  # the logits of the new tokens
    prompt_log_probs: list[LogProb] = field(default_factory=list)  # in the request's first result
    context_logits: Logits | None = None  # in the first result; row i follows prompt token i
    # An encoder's output comes in the first result. It is all that an encoder-only model gives.
    embeddings: Embeddings | None = None


@dataclass(frozen=True, kw_only=True)
class Response:
    """One response to a request: a `result` or an `error`. An error is always the last one."""

    global_id: int  # the cluster's ID for the request
    client_id: int | None = None  # the request's own `client_id`
    result: Result | None = None
    error: str | None = None
    # If this is set, the error is the request's own fault, and sending it again will not help.
    is_invalid: bool = False

    @property
    def is_final(self) -> bool:
        """Whether this is the last response of the request, or of the phase that it ran."""
        return self.result is None or self.result.is_final


def get_error_factory(response: Response) -> Callable[[str], BatonError]:
    """Returns what makes the exception for an error response, given a message. Internal."""
    assert response.error is not None
    if response.is_invalid:
        return InvalidRequestError
    return partial(
        UnavailableError, should_retry=not response.error.startswith(OUT_OF_TRIES_PREFIX)
    )
