"""Turns OpenAI-style JSON bodies into Baton requests. Only shapes are checked here: the service checks the values."""

import math
import re
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from baton.errors import InvalidRequestError
from baton.protobuf import MAX_LIST_ENTRIES
from baton.request import OutputConfig, Request, Retention, SamplingConfig
from orchestrator.frontends.openai import field_names
from orchestrator.frontends.openai.chat_messages import ToolChoice, plain_message, tool_config
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_errors import decode_object
from orchestrator.frontends.openai.json_fields import JsonObject, convert
from orchestrator.frontends.openai.structured_outputs import (
    GUIDANCE_FIELDS,
    ResponseFormat,
    StructuredOutputs,
    guided_decoding,
)

MAX_PROMPTS = 1024
MAX_CHOICES = 4096
MAX_JSON_MARKS = 300_000  # enough for a bias on every token of the largest vocabularies
MAX_PRIORITY = 2**31

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

GENERATION_NEUTRAL = (
    field_names.BATON | field_names.INPUT | field_names.GENERATION | {"seed": (-1,)}
)
_THINKING_SWITCHES = ("reasoning_effort", "enable_thinking", "think", "thinking", "reasoning")
# In a chat these values do ask for something, from the template.
_TEMPLATE_NEUTRAL: NeutralValues = dict.fromkeys(
    ["add_generation_prompt", "continue_final_message", "verbosity", *_THINKING_SWITCHES],
    field_names.EMPTY_VALUES,
)
_DEFAULT_TOOL_CHOICES = ("auto", *field_names.EMPTY_VALUES)

# How the service's refusals name a field, and how the caller wrote it.
_HTTP_NAMES = {
    "bad_strings": "bad_words",
    "beam_width above 1": "use_beam_search with n above 1",
    "beam_width": "n",
    "logits_post_processors": "logits_processors",
    "num_return_sequences": "n",
    "prompt_log_probs": "prompt_logprobs",
}


class Body(JsonObject, kw_only=True):
    model: str | None = None


BodyT = TypeVar("BodyT", bound=Body)


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Thinking(JsonObject):
    """The switch of Anthropic, DeepSeek and GLM."""

    neutral: ClassVar[NeutralValues] = {"budget_tokens": (-1,), "effort": ("",), "enabled": ()}

    type: Literal["enabled", "disabled", "adaptive"] | None = None


class Reasoning(JsonObject):
    """The switch of OpenRouter and OpenAI's Responses API."""

    neutral: ClassVar[NeutralValues] = {
        "effort": ("",),
        "exclude": (False,),
        "max_tokens": (-1,),
        "type": (),
    }

    effort: ReasoningEffort | None = None
    enabled: bool | None = None


class GenerationBody(Body, kw_only=True):
    """What completions and chat share."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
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
    logit_bias: dict[int, float] = msgspec.field(default_factory=dict)
    bad_words: list[str] = msgspec.field(default_factory=list)
    logits_processors: list[str] = msgspec.field(default_factory=list)
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    prompt_logprobs: int | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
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
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    @property
    def token_limit(self) -> int | None:
        """None allows the rest of the context. llama.cpp and Ollama write that as -1."""
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return None if limit == -1 else limit

    @property
    def values_per_prompt_token(self) -> int:
        """How much the reply says about each."""
        num_log_probs = 0 if self.prompt_logprobs is None else 1 + self.prompt_logprobs
        return num_log_probs + self.return_token_ids

    def in_own_words(self, refusal: str) -> str:
        names = _HTTP_NAMES | {
            "log_probs": "top_logprobs" if isinstance(self, ChatBody) else "logprobs"
        }
        for field in self._guidance():
            names["guided_decoding"] = field
            refusal = re.sub(r"^(json_schema|regex|choice|grammar)\b", field, refusal)
        # the rest may be the caller's
        ours, *quoted = re.split(r"( ['\"]| cannot be followed:)", refusal, maxsplit=1)
        return re.sub(rf"\b({'|'.join(names)})\b", lambda name: names[name[0]], ours) + "".join(
            quoted
        )

    def _guidance(self) -> dict[str, Any]:
        return {
            name: value for name in GUIDANCE_FIELDS if (value := getattr(self, name)) is not None
        }

    def _shared_arguments(self) -> dict[str, Any]:
        """Of `Request`."""
        if self.best_of not in (None, self.n):
            raise InvalidRequestError(
                "request: `best_of` is not supported; leave it out or set it to `n`"
            )
        draws = (
            self.temperature not in (None, 0, 1)
            or self.top_p not in (None, 1)
            or (self.top_k or 0) > 0
            or self.min_p
        )
        if self.use_beam_search and draws:
            raise InvalidRequestError(
                "`use_beam_search` cannot be combined with `temperature`, `top_k`, `top_p` or `min_p`"
            )
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("`prompt_logprobs` cannot be combined with `stream`")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "max_tokens": self.token_limit,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "sampling": self._sampling(),
            "guided_decoding": guided_decoding(self._guidance()),
            "bad_strings": list(filter(None, self.bad_words)),
            "logit_bias": self.logit_bias,
            "logits_post_processors": self.logits_processors,
            "ignore_eos": self.ignore_eos,
            "stop": list(filter(None, stop)),
            "stop_token_ids": self.stop_token_ids,
            "cache_salt": self.cache_salt,
            "retention": self.retention,
            "return_timings": self.return_timings,
            "priority": priority_from_rank(self.priority),
            "allotted_time_ms": self.allotted_time_ms,
            # a chunk cannot be taken back, but a beam can
            "streaming": self.stream and not self.use_beam_search,
        }

    def _sampling(self) -> SamplingConfig:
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


class CompletionBody(GenerationBody, kw_only=True):
    neutral: ClassVar[NeutralValues] = GENERATION_NEUTRAL | {"add_special_tokens": (True,)}

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def values_per_prompt_token(self) -> int:
        return self.n * (
            super().values_per_prompt_token + (1 + (self.logprobs or 0) if self.echo else 0)
        )

    @property
    def only_echoes(self) -> bool:
        """The engine always draws a token, which the reply then leaves out."""
        return self.echo and self.token_limit == 0

    def requests(self) -> list[Request]:
        """One for each prompt."""
        of_prompt = [
            each
            for each in (self.prompt_logprobs, self.logprobs if self.echo else None)
            if each is not None
        ]
        output = OutputConfig(
            log_probs=self.logprobs, prompt_log_probs=max(of_prompt, default=None)
        )
        shared = self._shared_arguments()
        shared.update(output=output, max_tokens=1 if self.only_echoes else self.token_limit)
        return [
            Request(prompt=each, **shared)
            if isinstance(each, str)
            else Request(input_token_ids=each, **shared)
            for each in self._prompts()
        ]

    def _prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or (kinds := set(map(type, self.prompt))) <= {int}:
            return [self.prompt]
        if int in kinds:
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


class ChatBody(GenerationBody, kw_only=True):
    neutral: ClassVar[NeutralValues] = (
        GENERATION_NEUTRAL
        | _TEMPLATE_NEUTRAL
        | {
            "add_special_tokens": (False,),
            "separate_reasoning": (True,),
            "tool_choice": _DEFAULT_TOOL_CHOICES,
        }
    )

    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None
    thinking: bool | Thinking | None = None
    reasoning: bool | Reasoning | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true")
        if self.use_beam_search and not self.include_reasoning:
            raise InvalidRequestError(
                "`use_beam_search` cannot be combined with `include_reasoning`"
            )
        log_probs = self.top_logprobs if self.logprobs else None
        request = Request(
            **_chat_prompt(self),
            **self._shared_arguments(),
            output=OutputConfig(log_probs=log_probs, prompt_log_probs=self.prompt_logprobs),
            tools=tool_config(self.tools, self.tool_choice, self.parallel_tool_calls),
            separate_reasoning=not self.use_beam_search,
        )
        return [request]


# For the routes that generate nothing, where settings such as `temperature` cannot change the reply.
INPUT_NEUTRAL = field_names.INPUT | {
    name: values
    for name, values in field_names.BATON.items()
    if name not in GenerationBody.__struct_fields__
}


class TokenizeBody(Body, kw_only=True):
    neutral: ClassVar[NeutralValues] = (
        INPUT_NEUTRAL
        | _TEMPLATE_NEUTRAL
        | {
            "return_token_strs": (False,),
            "with_pieces": (False,),
            "add_special": (),
            "parse_special": (True,),
        }
        | {"tool_choice": _DEFAULT_TOOL_CHOICES, "tools": ([],)}
    )

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None
    thinking: bool | Thinking | None = None
    reasoning: bool | Reasoning | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("give exactly one of `prompt` and `messages`")
        tools = tool_config(self.tools, self.tool_choice, self.parallel_tool_calls)
        shared: dict[str, Any] = {
            "tools": tools,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
        }
        if self.prompt is not None:
            return Request(
                prompt=self.prompt, chat_template_kwargs=self.chat_template_kwargs, **shared
            )
        if self.add_special_tokens:
            raise InvalidRequestError(
                "`add_special_tokens` is not supported with `messages`: the template adds them"
            )
        return Request(**_chat_prompt(self), **shared)


class DetokenizeBody(Body, kw_only=True):
    neutral: ClassVar[NeutralValues] = {"model": ("",), "skip_special_tokens": (False,)}

    tokens: list[int]


def parse_body(data: bytes | bytearray, shape: type[BodyT]) -> BodyT:
    # decoding millions of tiny values holds the GIL for seconds
    if sum(map(data.count, b"[{:")) > MAX_JSON_MARKS:
        raise InvalidRequestError(
            f"the body has more than {MAX_JSON_MARKS} opening brackets and colons"
        )
    fields = decode_object(data, "the body")
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_LIST_ENTRIES:
        raise InvalidRequestError(f"`messages` has more than {MAX_LIST_ENTRIES} entries")
    return convert(fields, shape, "request")


def priority_from_rank(rank: int) -> float:
    """vLLM's scale, where lower goes first, on Baton's. Small steps near 0 count most, and no two ranks tie."""
    if abs(rank) > MAX_PRIORITY:
        raise InvalidRequestError(f"`priority` must be from {-MAX_PRIORITY} to {MAX_PRIORITY}")
    from_end = 0.5 / (1 + math.log1p(abs(rank)))
    return from_end if rank > 0 else 1 - from_end


def _chat_prompt(body: ChatBody | TokenizeBody) -> dict[str, Any]:
    """The arguments of `Request` that describe a conversation."""
    flags = {
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }
    given_flags = {name: flag for name, flag in flags.items() if flag is not None}
    template_kwargs = _style_variables(body) | body.chat_template_kwargs | given_flags
    return {
        "messages": [
            plain_message(fields, f"messages[{index}]")
            for index, fields in enumerate(body.messages or [])
        ],
        "chat_template_kwargs": template_kwargs,
    }


def _style_variables(body: ChatBody | TokenizeBody) -> dict[str, Any]:
    """`reasoning_effort` and `verbosity` as variables of the chat template, which uses those that it knows."""
    variables: dict[str, Any] = {}
    if body.verbosity is not None:
        variables["verbosity"] = body.verbosity
    effort = _effort(body)
    if effort is None:
        return variables
    thinks = effort != "none"
    if effort is not True:
        variables["reasoning_effort"] = effort
    variables["enable_thinking"] = thinks  # Qwen 3, GLM and SmolLM3
    variables["thinking"] = thinks  # DeepSeek, Granite and Kimi
    if not thinks:
        variables["thinking_budget"] = 0  # Seed-OSS
    return variables


def _effort(body: ChatBody | TokenizeBody) -> ReasoningEffort | Literal[True] | None:
    """What `reasoning_effort` and other servers' switches ask for together. True is thinking with no stated effort."""
    switches: dict[str, Any] = {name: getattr(body, name) for name in _THINKING_SWITCHES}
    if isinstance(body.thinking, Thinking):
        switches["thinking"] = {"enabled": True, "disabled": False}.get(
            body.thinking.type or "adaptive"
        )
    if isinstance(body.reasoning, Reasoning):
        switches["reasoning"] = body.reasoning.effort
        switches["reasoning.enabled"] = body.reasoning.enabled
    turned_off = [name for name, value in switches.items() if value in (False, "none")]
    turned_on = [name for name, value in switches.items() if value not in (None, False, "none")]
    if turned_off and turned_on:
        raise InvalidRequestError(
            f"`{turned_off[0]}` turns thinking off, and `{turned_on[0]}` turns it on; send only one of them"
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
