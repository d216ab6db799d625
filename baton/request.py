"""What a caller asks for."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from baton.adapter import Adapter, PromptTable
from baton.inputs import EncoderInput, Image, Pooling

DEFAULT_RETENTION_PRIORITY = 35
MAX_RETENTION_PRIORITY = 100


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
    # no run of this many tokens occurs twice in the prompt and the output
    no_repeat_ngram_size: int = 0

    top_p_decay: float = 1.0  # multiplies top_p after each token
    top_p_min: float = 0.0  # where the decay ends
    top_p_reset_id: int | None = None  # after this token the decay starts again

    num_return_sequences: int | None = None  # None is one sequence, or all the beams
    beam_width: int = 1  # above 1, a beam search takes the place of sampling
    length_penalty: float = 1.0  # a finished beam's score is divided by its length to this power
    # the handicap of a token for each likelier one from the same beam
    beam_search_diversity_rate: float = 0.0
    early_stopping: bool | Literal["never"] = False  # as in transformers


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """What comes back besides tokens and text."""

    log_probs: int | None = None  # each token's, and those of this many of the likeliest
    prompt_log_probs: int | None = None  # the same for the prompt, from its second token on
    # `log_probs` are of the distribution that was drawn from, not the model's own
    normalize_log_probs: bool = False
    context_logits: bool = False
    generation_logits: bool = False
    encoder_output: bool = False


@dataclass(frozen=True, kw_only=True)
class GuidedDecoding:
    """The form that the answer must have. Give exactly one."""

    json_object: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # EBNF, in GBNF's or Lark's spelling


@dataclass(frozen=True, kw_only=True)
class ToolConfig:
    """The functions that a chat's answer may call."""

    # as OpenAI writes them: {"type": "function", "function": {"name": ..., ...}}
    tools: list[dict[str, Any]]
    choice: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # the answer is one call of this function
    parallel_calls: bool = True  # whether an answer may have several calls
    allowed_names: list[str] | None = None  # the model sees all the tools, but may call only these


@dataclass(frozen=True, kw_only=True)
class RetentionRange:
    """The prompt's tokens from `start` up to `end`."""

    start: int = 0
    end: int | None = None  # None is the end of the prompt
    priority: int = DEFAULT_RETENTION_PRIORITY  # from 0 to 100; lower is evicted first
    # so long after the request has let go of a block, its priority returns to 35
    duration_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How much a request's blocks are worth in the prefix cache. Those that it does not name stay as they are."""

    ranges: list[RetentionRange] = field(default_factory=list)
    generated_priority: int | None = None
    generated_duration_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A guess at how the answer begins. Without `logits` and a threshold it changes only the speed."""

    token_ids: list[int]
    verify_only: bool = False  # the answer ends with its first token that is not the draft's
    # that each token was drawn from, as in `Logits.data`
    logits: bytes | None = field(default=None, repr=False)
    # on a token's probability, divided by that in `logits` if there are any
    acceptance_threshold: float | None = None


@dataclass(frozen=True, kw_only=True)
class ContextPhaseParams:
    """The handle with which a generation-only request continues a context-only one. It can be used once."""

    global_id: int
    first_tokens: list[int]  # one for each sequence or beam
    opaque_state: bytes


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, given as exactly one of `input_token_ids`, `prompt` and `messages`."""

    input_token_ids: list[int] | None = None
    prompt: str | None = None
    # role, content; name, tool_calls, tool_call_id, reasoning_content
    messages: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    tools: ToolConfig | None = None
    separate_reasoning: bool = False  # a chat model's thoughts go to `reasoning`, not to `text`
    # one for each prompt token; the output counts on from the last
    position_ids: list[int] | None = None
    # keeps so many of the prompt's last tokens; -1 keeps all that fit
    truncate_prompt_tokens: int | None = None

    # one for each image part of `messages`, or image token
    images: list[Image] = field(default_factory=list)
    encoder_input: EncoderInput | None = None
    language: str | None = None  # picks a language adapter, or says what is spoken
    pooling: Pooling | None = None
    # for an encoder-only model: the text that `prompt` is compared with
    text_pair: str | None = None
    token_type_ids: list[int] | None = None  # likewise: one for each of `input_token_ids`

    max_tokens: int | None = None  # None allows the rest of the context
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    guided_decoding: GuidedDecoding | None = None
    # runs of token IDs that are never completed
    bad_words: list[list[int]] = field(default_factory=list)
    # the same as text, with a space in front and without
    bad_strings: list[str] = field(default_factory=list)
    # added to the logits; one number for each token of the vocabulary
    embedding_bias: list[float] | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)  # the same for a few token IDs
    # names from the cluster's config
    logits_post_processors: list[str] = field(default_factory=list)

    draft: Draft | None = None
    adapter: str | Adapter | None = None  # a string names one that the cluster has loaded
    prompt_table: PromptTable | None = None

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
    retention: Retention | None = None
    return_timings: bool = False  # in the final result
    priority: float = 0.5  # from 0 to 1; higher goes first
    allotted_time_ms: float | None = None  # after that it ends as `timed_out`, wherever it is

    type: RequestType = RequestType.CONTEXT_AND_GENERATION
    context_phase_params: ContextPhaseParams | None = None

    def for_generation(self, params: ContextPhaseParams) -> "Request":
        """The request that continues this one after its context phase."""
        return replace(self, type=RequestType.GENERATION_ONLY, context_phase_params=params)
