"""The request bodies of the OpenAI routes, and their conversion to Baton's `Request`.

The classes have the names that vLLM's OpenAI protocol gives them, and their fields are the JSON
fields. Only names, types and combinations are checked here: the service checks the values.

To offer a field of `SamplingConfig` over HTTP, declare it in `BaseCompletionRequest` and copy it in
`BaseCompletionRequest._to_sampling_config`. Until then the routes refuse it, because
`field_names.BATON` has every field of `SamplingConfig`. If its HTTP name differs from its name
there, add the pair to `_HTTP_NAMES`.
"""

import math
import re
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from baton.errors import InvalidRequestError
from baton.protobuf import MAX_LIST_ENTRIES
from baton.request import OutputConfig, Request, Retention, SamplingConfig
from orchestrator.frontends.openai import field_names
from orchestrator.frontends.openai.chat_messages import (
    ToolChoice,
    build_tool_config,
    normalize_message,
)
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_errors import decode_object
from orchestrator.frontends.openai.json_fields import JsonObject, parse_object
from orchestrator.frontends.openai.structured_outputs import (
    STRUCTURED_OUTPUT_FIELDS,
    ResponseFormat,
    StructuredOutputs,
    build_guided_decoding,
)

MAX_PROMPTS = 1024
MAX_CHOICES = 4096
# This bounds a body's opening brackets and colons. It allows a logit bias on every token of the
# largest vocabularies.
MAX_JSON_MARKS = 300_000
MAX_PRIORITY = 2**31

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

GENERATION_NEUTRAL_VALUES = (
    field_names.BATON | field_names.INPUT | field_names.GENERATION | {"seed": (-1,)}
)
_THINKING_SWITCHES = ("reasoning_effort", "enable_thinking", "think", "thinking", "reasoning")
# A chat passes these fields to its template, where even a value such as false has an effect. So
# only their empty values are neutral there.
_TEMPLATE_NEUTRAL_VALUES: NeutralValues = dict.fromkeys(
    ["add_generation_prompt", "continue_final_message", "verbosity", *_THINKING_SWITCHES],
    field_names.EMPTY_VALUES,
)
_DEFAULT_TOOL_CHOICES = ("auto", *field_names.EMPTY_VALUES)

# This maps a field's name in the service's error messages to the name that an HTTP caller wrote.
_HTTP_NAMES = {
    "bad_strings": "bad_words",
    "beam_width above 1": "use_beam_search with n above 1",
    "beam_width": "n",
    "logits_post_processors": "logits_processors",
    "num_return_sequences": "n",
    "prompt_log_probs": "prompt_logprobs",
}


class OpenAIRequest(JsonObject, kw_only=True):
    """The base of every route's body."""

    model: str | None = None  # one of the model's names, or a LoRA adapter's


BodyT = TypeVar("BodyT", bound=OpenAIRequest)


class StreamOptions(JsonObject):
    """A body's `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ThinkingOptions(JsonObject):
    """A body's `thinking` object, with which Anthropic, DeepSeek and GLM switch reasoning."""

    neutral_values: ClassVar[NeutralValues] = {
        "budget_tokens": (-1,),
        "effort": ("",),
        "enabled": (),
    }

    type: Literal["enabled", "disabled", "adaptive"] | None = None


class ReasoningOptions(JsonObject):
    """A body's `reasoning` object, as OpenRouter and OpenAI's Responses API have it."""

    neutral_values: ClassVar[NeutralValues] = {
        "effort": ("",),
        "exclude": (False,),
        "max_tokens": (-1,),
        "type": (),
    }

    effort: ReasoningEffort | None = None
    enabled: bool | None = None


class BaseCompletionRequest(OpenAIRequest, kw_only=True):
    """The fields that completions and chat completions share."""

    # These are the sampling parameters. `_to_sampling_config` copies them into a `SamplingConfig`.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int = 0
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    n: int = 1
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    # `_request_kwargs` turns these into the other arguments of `Request`.
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    best_of: int | None = None  # accepted only if it equals `n`
    logit_bias: dict[int, float] = msgspec.field(default_factory=dict)
    bad_words: list[str] = msgspec.field(default_factory=list)
    logits_processors: list[str] = msgspec.field(default_factory=list)
    truncate_prompt_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    ignore_eos: bool = False
    stop: str | list[str] = msgspec.field(default_factory=list)
    stop_token_ids: list[int] = msgspec.field(default_factory=list)
    cache_salt: str = ""
    retention: Retention | None = None
    return_timings: bool = False
    priority: int = 0
    allotted_time_ms: float | None = None
    stream: bool = False

    # These decide what the response contains.
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    prompt_logprobs: int | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False

    def _to_sampling_config(self) -> SamplingConfig:
        """Copies the sampling parameters. A beam search with one beam becomes greedy sampling."""
        return SamplingConfig(
            temperature=0 if self.use_beam_search and self.n == 1 else self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            min_tokens=self.min_tokens,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            num_return_sequences=None if self.n == 1 else self.n,
            beam_width=self.n if self.use_beam_search else 1,
            length_penalty=self.length_penalty,
            early_stopping=self.early_stopping,
        )

    def _request_kwargs(self) -> dict[str, Any]:
        """Returns the arguments of `Request` that completions and chats share."""
        self._check_combinations()
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "max_tokens": self.output_token_limit,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "sampling": self._to_sampling_config(),
            "guided_decoding": build_guided_decoding(self._structured_output_fields()),
            "bad_strings": list(filter(None, self.bad_words)),
            "logit_bias": self.logit_bias,
            "logits_post_processors": self.logits_processors,
            "ignore_eos": self.ignore_eos,
            "stop": list(filter(None, stop)),
            "stop_token_ids": self.stop_token_ids,
            "cache_salt": self.cache_salt,
            "retention": self.retention,
            "return_timings": self.return_timings,
            "priority": convert_vllm_priority(self.priority),
            "allotted_time_ms": self.allotted_time_ms,
            # A beam may be dropped later, and a chunk that has been sent cannot be taken back.
            "streaming": self.stream and not self.use_beam_search,
        }

    def _check_combinations(self) -> None:
        """Raises InvalidRequestError for fields that cannot be used together."""
        if self.best_of not in (None, self.n):
            raise InvalidRequestError(
                "request: `best_of` is not supported; leave it out or set it to `n`"
            )
        asks_for_sampling = (
            self.temperature not in (None, 0, 1)
            or self.top_p not in (None, 1)
            or (self.top_k or 0) > 0
            or self.min_p
        )
        if self.use_beam_search and asks_for_sampling:
            raise InvalidRequestError(
                "`use_beam_search` cannot be combined with "
                "`temperature`, `top_k`, `top_p` or `min_p`"
            )
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("`prompt_logprobs` cannot be combined with `stream`")

    def _structured_output_fields(self) -> dict[str, Any]:
        """Returns the structured output fields that the body sets, by name."""
        return {
            name: value
            for name in STRUCTURED_OUTPUT_FIELDS
            if (value := getattr(self, name)) is not None
        }

    @property
    def output_token_limit(self) -> int | None:
        """The limit on new tokens, or None for the rest of the context.

        llama.cpp and Ollama write None as -1.
        """
        limit = self.max_completion_tokens
        if limit is None:
            limit = self.max_tokens
        return None if limit == -1 else limit

    @property
    def num_values_per_prompt_token(self) -> int:
        """The number of token IDs and log-probs that the response has for each prompt token."""
        num_log_probs = 0 if self.prompt_logprobs is None else 1 + self.prompt_logprobs
        return num_log_probs + self.return_token_ids

    def translate_error(self, message: str) -> str:
        """Rewrites an error of the service's with the field names that the HTTP caller used."""
        http_names = dict(_HTTP_NAMES)
        http_names["log_probs"] = (
            "top_logprobs" if isinstance(self, ChatCompletionRequest) else "logprobs"
        )
        for field in self._structured_output_fields():
            http_names["guided_decoding"] = field
            message = re.sub(r"^(json_schema|regex|choice|grammar)\b", field, message)
        # Only the message's head is rewritten. The tail may quote the caller's own text.
        head, *tail = re.split(r"( ['\"]| cannot be followed:)", message, maxsplit=1)
        head = re.sub(rf"\b({'|'.join(http_names)})\b", lambda name: http_names[name[0]], head)
        return head + "".join(tail)


class CompletionRequest(BaseCompletionRequest, kw_only=True):
    """The body of /v1/completions."""

    neutral_values: ClassVar[NeutralValues] = GENERATION_NEUTRAL_VALUES | {
        "add_special_tokens": (True,),
    }

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def num_values_per_prompt_token(self) -> int:
        num_values = super().num_values_per_prompt_token
        if self.echo:
            num_values += 1 + (self.logprobs or 0)
        return self.n * num_values

    @property
    def only_echoes(self) -> bool:
        """Whether the caller wants the prompt back with no new token, as for scoring it.

        The engine always samples one token, which the response then leaves out.
        """
        return self.echo and self.output_token_limit == 0

    def to_requests(self) -> list[Request]:
        """Returns a `Request` for each prompt."""
        # Both `prompt_logprobs` and an echo's `logprobs` need the prompt's log-probs.
        echo_logprobs = self.logprobs if self.echo else None
        counts = [count for count in (self.prompt_logprobs, echo_logprobs) if count is not None]
        output = OutputConfig(log_probs=self.logprobs, prompt_log_probs=max(counts, default=None))
        kwargs = self._request_kwargs()
        kwargs["output"] = output
        if self.only_echoes:
            kwargs["max_tokens"] = 1
        return [build_request(prompt, kwargs) for prompt in self._split_prompts()]

    def _split_prompts(self) -> list[Any]:
        """Returns `prompt` as a list of prompts, each a string or a list of token IDs."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        entry_types = set(map(type, self.prompt))
        if entry_types <= {int}:
            return [self.prompt]
        if int in entry_types:
            raise InvalidRequestError(
                "`prompt` must be a string, a list of token IDs, or a list of either"
            )
        if len(self.prompt) > MAX_PROMPTS:
            raise InvalidRequestError(
                f"`prompt` lists {len(self.prompt)} prompts, and the limit is {MAX_PROMPTS}"
            )
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"`n` times the number of prompts may be at most {MAX_CHOICES}"
            )
        return self.prompt


class ChatCompletionRequest(BaseCompletionRequest, kw_only=True):
    """The body of /v1/chat/completions."""

    neutral_values: ClassVar[NeutralValues] = {
        **GENERATION_NEUTRAL_VALUES,
        **_TEMPLATE_NEUTRAL_VALUES,
        "add_special_tokens": (False,),
        "separate_reasoning": (True,),
        "tool_choice": _DEFAULT_TOOL_CHOICES,
    }

    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    # These fields reach the chat template. `TokenizeRequest` repeats them, because a msgspec Struct
    # cannot inherit fields from two bases. Change both lists together.
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None
    thinking: bool | ThinkingOptions | None = None
    reasoning: bool | ReasoningOptions | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def to_requests(self) -> list[Request]:
        """Returns the chat's one `Request`. `serving.attach_images` adds its images."""
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true")
        if self.use_beam_search and not self.include_reasoning:
            raise InvalidRequestError(
                "`use_beam_search` cannot be combined with `include_reasoning`"
            )
        log_probs = self.top_logprobs if self.logprobs else None
        request = Request(
            **_chat_kwargs(self),
            **self._request_kwargs(),
            output=OutputConfig(log_probs=log_probs, prompt_log_probs=self.prompt_logprobs),
            tools=build_tool_config(self.tools, self.tool_choice, self.parallel_tool_calls),
            separate_reasoning=not self.use_beam_search,
        )
        return [request]


# This table is for the routes that generate nothing. It leaves out settings such as `temperature`,
# which cannot change their response.
INPUT_NEUTRAL_VALUES = field_names.INPUT | {
    name: values
    for name, values in field_names.BATON.items()
    if name not in BaseCompletionRequest.__struct_fields__
}


class TokenizeRequest(OpenAIRequest, kw_only=True):
    """The body of /tokenize, which has either a prompt or a chat's messages."""

    neutral_values: ClassVar[NeutralValues] = {
        **INPUT_NEUTRAL_VALUES,
        **_TEMPLATE_NEUTRAL_VALUES,
        "return_token_strs": (False,),
        "with_pieces": (False,),
        "add_special": (),
        "parse_special": (True,),
        "tool_choice": _DEFAULT_TOOL_CHOICES,
        "tools": ([],),
    }

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None

    # These fields reach the chat template, and are the same as in `ChatCompletionRequest`.
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None
    thinking: bool | ThinkingOptions | None = None
    reasoning: bool | ReasoningOptions | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def to_request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("give exactly one of `prompt` and `messages`")
        kwargs: dict[str, Any] = {
            "tools": build_tool_config(self.tools, self.tool_choice, self.parallel_tool_calls),
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
        }
        if self.prompt is not None:
            return Request(
                prompt=self.prompt, chat_template_kwargs=self.chat_template_kwargs, **kwargs
            )
        if self.add_special_tokens:
            raise InvalidRequestError(
                "`add_special_tokens` is not supported with `messages`: the template adds them"
            )
        return Request(**_chat_kwargs(self), **kwargs)


class DetokenizeRequest(OpenAIRequest, kw_only=True):
    """The body of /detokenize."""

    neutral_values: ClassVar[NeutralValues] = {"model": ("",), "skip_special_tokens": (False,)}

    tokens: list[int]


def parse_body(data: bytes | bytearray, body_type: type[BodyT]) -> BodyT:
    """Decodes a JSON body into `body_type`. Raises InvalidRequestError if it does not fit."""
    # Decoding millions of tiny values would hold the GIL for seconds, so they are counted first.
    if sum(map(data.count, b"[{:")) > MAX_JSON_MARKS:
        raise InvalidRequestError(
            f"the body has more than {MAX_JSON_MARKS} opening brackets and colons"
        )
    fields = decode_object(data, "the body")
    messages = fields.get("messages")
    if isinstance(messages, list) and len(messages) > MAX_LIST_ENTRIES:
        raise InvalidRequestError(f"`messages` has more than {MAX_LIST_ENTRIES} entries")
    return parse_object(fields, body_type, "request")


def build_request(prompt: str | list[int], kwargs: dict[str, Any]) -> Request:
    """Builds a `Request` whose prompt is either text or token IDs."""
    if isinstance(prompt, str):
        return Request(prompt=prompt, **kwargs)
    return Request(input_token_ids=prompt, **kwargs)


def convert_vllm_priority(priority: int) -> float:
    """Converts vLLM's priority, where lower goes first, to Baton's, where higher goes first.

    The result lies between 0 and 1, and 0 becomes 0.5. Small steps near 0 count most, and no two
    priorities tie.
    """
    if abs(priority) > MAX_PRIORITY:
        raise InvalidRequestError(f"`priority` must be from {-MAX_PRIORITY} to {MAX_PRIORITY}")
    distance_from_end = 0.5 / (1 + math.log1p(abs(priority)))
    return distance_from_end if priority > 0 else 1 - distance_from_end


def _chat_kwargs(body: ChatCompletionRequest | TokenizeRequest) -> dict[str, Any]:
    """Returns the arguments of `Request` that describe a conversation."""
    flags = {
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }
    given_flags = {name: flag for name, flag in flags.items() if flag is not None}
    template_kwargs = _build_template_variables(body) | body.chat_template_kwargs | given_flags
    messages = [
        normalize_message(fields, f"messages[{index}]")
        for index, fields in enumerate(body.messages or [])
    ]
    return {"messages": messages, "chat_template_kwargs": template_kwargs}


def _build_template_variables(body: ChatCompletionRequest | TokenizeRequest) -> dict[str, Any]:
    """Turns the reasoning effort and `verbosity` into chat template variables.

    Each model family's variable is set, and a template uses those that it knows.
    """
    variables: dict[str, Any] = {}
    if body.verbosity is not None:
        variables["verbosity"] = body.verbosity
    effort = _resolve_reasoning_effort(body)
    if effort is None:
        return variables
    is_thinking = effort != "none"
    if effort is not True:
        variables["reasoning_effort"] = effort
    variables["enable_thinking"] = is_thinking  # Qwen 3, GLM and SmolLM3
    variables["thinking"] = is_thinking  # DeepSeek, Granite and Kimi
    if not is_thinking:
        variables["thinking_budget"] = 0  # Seed-OSS
    return variables


def _resolve_reasoning_effort(
    body: ChatCompletionRequest | TokenizeRequest,
) -> ReasoningEffort | Literal[True] | None:
    """Combines `reasoning_effort` and other servers' thinking switches, and refuses a conflict.

    Returns True if thinking is on with no stated effort, and None if no switch is set.
    """
    switches: dict[str, Any] = {name: getattr(body, name) for name in _THINKING_SWITCHES}
    if isinstance(body.thinking, ThinkingOptions):
        switch_by_type = {"enabled": True, "disabled": False, "adaptive": None, None: None}
        switches["thinking"] = switch_by_type[body.thinking.type]
    if isinstance(body.reasoning, ReasoningOptions):
        switches["reasoning"] = body.reasoning.effort
        switches["reasoning.enabled"] = body.reasoning.enabled
    turned_off = [name for name, value in switches.items() if value in (False, "none")]
    turned_on = [name for name, value in switches.items() if value not in (None, False, "none")]
    if turned_off and turned_on:
        raise InvalidRequestError(
            f"`{turned_off[0]}` turns thinking off, and `{turned_on[0]}` turns it on; "
            "send only one of them"
        )
    if turned_off:
        return "none"
    efforts = [switches[name] for name in turned_on if switches[name] is not True]
    if len(set(efforts)) > 1:
        names = " and ".join(f"`{name}`" for name in turned_on)
        raise InvalidRequestError(f"{names} ask for unlike efforts; send one")
    if efforts:
        return efforts[0]
    return True if turned_on else None
