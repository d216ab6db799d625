"""`Request` and its options: what a caller asks a cluster for.

Every front end builds a Request, and the orchestrator's InputProcessor turns it into a
`messages.TokenizedRequest`. The gRPC conversion copies fields by name, so a new field here needs
one of the same name in proto/baton/v1/baton.proto (see baton.protobuf).
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from baton.adapter import Adapter, PromptTable
from baton.inputs import EncoderInput, Image, Pooling

DEFAULT_RETENTION_PRIORITY = 35
MAX_RETENTION_PRIORITY = 100


class RequestType(StrEnum):
    """Which phases a request runs: context (prefill), generation (decode), or both."""

    CONTEXT_AND_GENERATION = "context_and_generation"
    CONTEXT_ONLY = "context_only"
    GENERATION_ONLY = "generation_only"


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How a request's tokens are sampled. This is Baton's counterpart of vLLM's SamplingParams.

    A setting left at None takes its value from the model's generation_config, or else has no
    effect. Unlike in vLLM, `max_tokens`, the stop conditions and the logit biases are fields of
    `Request`, log-probs are asked for in `OutputConfig`, and `n` is `num_return_sequences`.
    """

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None  # None picks a random seed
    min_tokens: int = 0  # no end ID or stop applies until the output is longer than this
    repetition_penalty: float | None = None  # counts the prompt and the output
    presence_penalty: float = 0.0  # counts the output
    frequency_penalty: float = 0.0  # counts the output
    # No n-gram of this many tokens may occur twice in the prompt and the output together.
    no_repeat_ngram_size: int = 0

    top_p_decay: float = 1.0  # multiplies top_p after each token
    top_p_min: float = 0.0  # the lowest top_p that the decay reaches
    top_p_reset_id: int | None = None  # after this token the decay starts again

    num_return_sequences: int | None = None  # None is one sequence, or all the beams
    beam_width: int = 1  # above 1, a beam search takes the place of sampling
    length_penalty: float = 1.0  # a finished beam's score is divided by its length to this power
    # A token's score is lowered by this much for each likelier token from the same beam.
    beam_search_diversity_rate: float = 0.0
    early_stopping: bool | Literal["never"] = False  # as in transformers


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """What a request gets back besides tokens and text: log-probs, logits or encoder output."""

    # Each output token comes with its log-prob, and those of this many of the likeliest tokens.
    log_probs: int | None = None
    prompt_log_probs: int | None = None  # the same for the prompt, from its second token on
    # If this is set, `log_probs` describe the distribution that was sampled from, and not the
    # model's raw one.
    normalize_log_probs: bool = False
    context_logits: bool = False  # the logits at each prompt token
    generation_logits: bool = False  # the logits that each output token was chosen from
    encoder_output: bool = False  # an encoder-decoder model's, in `Result.embeddings`


@dataclass(frozen=True, kw_only=True)
class GuidedDecoding:
    """The form that the output must have (structured output). Give exactly one field."""

    json_object: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # EBNF, in GBNF's or Lark's spelling


@dataclass(frozen=True, kw_only=True)
class ToolConfig:
    """The tools (functions) that the model may call in its response to a chat."""

    # Each tool is in OpenAI's form, as in {"type": "function", "function": {"name": ...}}.
    tools: list[dict[str, Any]]
    choice: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # forces the response to be one call of this function
    parallel_calls: bool = True  # whether a response may have several calls
    allowed_names: list[str] | None = None  # the model sees all the tools, but may call only these


@dataclass(frozen=True, kw_only=True)
class RetentionRange:
    """The retention priority of the prompt's tokens from `start` to just before `end`."""

    start: int = 0
    end: int | None = None  # None is the end of the prompt
    priority: int = DEFAULT_RETENTION_PRIORITY  # from 0 to 100; lower is evicted first
    # This long after the request has released a block, the block's priority returns to 35.
    duration_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How much a request's KV blocks are worth keeping in the prefix cache.

    `ranges` covers the prompt, and the other two fields cover the generated tokens. Blocks that are
    not covered keep the priority that they have.
    """

    ranges: list[RetentionRange] = field(default_factory=list)
    generated_priority: int | None = None
    generated_duration_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Draft:
    """Draft tokens for speculative decoding: the caller's prediction of how the output begins.

    Without `logits` and `acceptance_threshold`, a draft changes only the speed.
    """

    token_ids: list[int]
    verify_only: bool = False  # ends the output at its first token that is not the draft's
    # These are the logits that each draft token was sampled from, laid out like `Logits.data`.
    logits: bytes | None = field(default=None, repr=False)
    # The threshold applies to a draft token's probability under the model, which is divided by its
    # probability under `logits` if those are given.
    acceptance_threshold: float | None = None


@dataclass(frozen=True, kw_only=True)
class ContextPhaseParams:
    """The handle with which a generation-only request continues a context-only one.

    It comes in the context phase's final result. Pass it to `Request.for_generation`. It can be
    used once.
    """

    global_id: int
    first_tokens: list[int]  # one for each sequence or beam
    opaque_state: bytes


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, with the settings for generating from it or embedding it.

    Give the prompt as exactly one of `input_token_ids`, `prompt` (raw text) and `messages` (a
    chat). By default a request runs both phases, and returns its output when it has finished. With
    `streaming`, responses come as the tokens are generated.
    """

    input_token_ids: list[int] | None = None
    prompt: str | None = None
    # Each message has role and content, and may have name, tool_calls, tool_call_id and
    # reasoning_content.
    messages: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    tools: ToolConfig | None = None
    separate_reasoning: bool = False  # puts the model's reasoning in `reasoning`, not in `text`
    # There is one position for each prompt token. The output counts on from the last one.
    position_ids: list[int] | None = None
    # Only this many of the prompt's last tokens are kept. With -1, all that fit are kept.
    truncate_prompt_tokens: int | None = None

    # There is one image for each image part of `messages`, or for each image token.
    images: list[Image] = field(default_factory=list)
    encoder_input: EncoderInput | None = None
    language: str | None = None  # picks a language adapter, or names the language of the audio
    pooling: Pooling | None = None
    # An encoder-only model compares `prompt` with this text.
    text_pair: str | None = None
    # An encoder-only model takes one token type for each of `input_token_ids`.
    token_type_ids: list[int] | None = None

    max_tokens: int | None = None  # None allows the rest of the context window
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    guided_decoding: GuidedDecoding | None = None
    # Each bad word is a sequence of token IDs that the output never completes.
    bad_words: list[list[int]] = field(default_factory=list)
    # These are bad words as text. Each is banned with and without a space in front.
    bad_strings: list[str] = field(default_factory=list)
    # This bias is added to the logits, and has one number for each token of the vocabulary.
    embedding_bias: list[float] | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)  # the same for a few token IDs
    # The names must be registered in the cluster's config.
    logits_post_processors: list[str] = field(default_factory=list)

    draft: Draft | None = None
    adapter: str | Adapter | None = None  # a string names an adapter that the cluster has loaded
    prompt_table: PromptTable | None = None

    end_id: int | None = None  # replaces the model's end IDs
    pad_id: int | None = None  # a token that is left out of the text
    ignore_eos: bool = False
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    stop_words: list[list[int]] = field(default_factory=list)  # each a sequence of token IDs

    streaming: bool = False
    return_all_generated_tokens: bool = False  # each streamed response repeats what came before
    include_input_in_output: bool = False  # the output's token IDs start with the prompt's
    client_id: int | None = None  # a number of the caller's, which comes back in every response
    cache_salt: str = ""  # cached KV is shared only between requests with equal salts
    retention: Retention | None = None
    return_timings: bool = False  # adds `timings` to the final result
    priority: float = 0.5  # from 0 to 1; higher goes first
    allotted_time_ms: float | None = None  # after this long, the request ends as `timed_out`

    type: RequestType = RequestType.CONTEXT_AND_GENERATION
    context_phase_params: ContextPhaseParams | None = None

    def for_generation(self, params: ContextPhaseParams) -> "Request":
        """Returns the generation-only request that continues this one after its context phase."""
        return replace(self, type=RequestType.GENERATION_ONLY, context_phase_params=params)
