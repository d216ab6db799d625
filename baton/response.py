"""What a caller gets back."""

from dataclasses import dataclass
from enum import StrEnum

from baton.request import ContextPhaseParams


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
    cached_tokens: int  # prompt tokens found in the context worker's cache
    output_tokens: int
    kv_bytes_moved: int
    context_worker: str
    generation_worker: str  # empty if the context phase was all there was


@dataclass(frozen=True, kw_only=True)
class Result:
    output_token_ids: list[list[int]]  # for each beam, the tokens that are new in this response
    text: str  # the text that is new in this response
    is_final: bool
    finish_reason: FinishReason | None = None  # None while the answer goes on
    stop_reason: str | list[int] | None = None  # with STOP_WORDS: the string or the token IDs that matched
    context_phase_params: ContextPhaseParams | None = None
    usage: Usage | None = None  # in final results


@dataclass(frozen=True, kw_only=True)
class Response:
    """A result or an error. An error is always the request's last response."""

    global_id: int
    client_id: int | None = None
    result: Result | None = None
    error: str | None = None

    @property
    def is_final(self) -> bool:
        return self.result is None or self.result.is_final
