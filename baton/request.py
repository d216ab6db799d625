"""What a caller asks for."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any


class RequestType(StrEnum):
    CONTEXT_AND_GENERATION = "context_and_generation"
    CONTEXT_ONLY = "context_only"
    GENERATION_ONLY = "generation_only"


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How tokens are drawn. A setting left at None takes the model's generation_config value, or else has no effect."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None  # None draws a fresh one
    min_tokens: int = 0
    repetition_penalty: float | None = None  # counts the prompt and the output
    presence_penalty: float = 0.0  # counts the output
    frequency_penalty: float = 0.0  # counts the output


@dataclass(frozen=True, kw_only=True)
class ContextPhaseParams:
    """The handle with which a generation-only request continues a context-only one. It can be used once."""

    global_id: int
    first_tokens: list[int]
    opaque_state: bytes


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, given as exactly one of `input_token_ids`, `prompt` and `messages`."""

    input_token_ids: list[int] | None = None
    prompt: str | None = None
    messages: list[dict[str, str]] | None = None  # role, content and, optionally, name
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    max_tokens: int | None = None  # None allows the rest of the context
    sampling: SamplingConfig = field(default_factory=SamplingConfig)

    end_id: int | None = None  # replaces the model's end IDs
    pad_id: int | None = None  # left out of the text
    ignore_eos: bool = False
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    stop_words: list[list[int]] = field(default_factory=list)  # each a run of token IDs

    streaming: bool = False
    return_all_generated_tokens: bool = False  # each streamed response repeats what came before
    include_input_in_output: bool = False
    client_id: int | None = None  # comes back in every response
    cache_salt: str = ""  # cached KV is shared only between requests with equal salts
    priority: float = 0.5  # from 0 to 1; higher goes first
    allotted_time_ms: float | None = None  # after that it ends as `timed_out`, wherever it is

    type: RequestType = RequestType.CONTEXT_AND_GENERATION
    context_phase_params: ContextPhaseParams | None = None

    def for_generation(self, params: ContextPhaseParams) -> "Request":
        """The request that continues this one after its context phase."""
        return replace(self, type=RequestType.GENERATION_ONLY, context_phase_params=params)
