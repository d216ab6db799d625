"""Turns OpenAI-style JSON bodies into Baton requests. Only shapes are checked here: the service checks the values."""

import dataclasses
import math
import re
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from baton.errors import InvalidRequestError
from baton.protobuf import MAX_LIST_ENTRIES
from baton.request import OutputConfig, Request, Retention, RetentionRange, SamplingConfig
from orchestrator.frontends.openai_chats import ToolChoice, plain_message, tool_config
from orchestrator.frontends.openai_fields import NEUTRAL, JsonObject, NeutralValues, convert, quoted
from orchestrator.frontends.openai_guidance import GUIDANCE_FIELDS, ResponseFormat, guided_decoding

MAX_PROMPTS = 1024
MAX_CHOICES = 4096
MAX_JSON_MARKS = 1_000_000
MAX_PRIORITY = 2**31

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
    neutral: ClassVar[NeutralValues] = NEUTRAL

    model: str | None = None


BodyT = TypeVar("BodyT", bound=Body)


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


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
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    ignore_eos: bool = False
    stop: str | list[str] = msgspec.field(default_factory=list)
    stop_token_ids: list[int] = msgspec.field(default_factory=list)
    cache_salt: str = ""
    retention: dict[str, Any] | None = None
    return_timings: bool = False
    priority: int = 0
    allotted_time_ms: float | None = None
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)

    def usage_options(self) -> StreamOptions:
        return convert(self.stream_options, StreamOptions, "stream_options")

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def values_per_prompt_token(self) -> int:
        """How much the reply says about each."""
        return 0 if self.prompt_logprobs is None else 1 + self.prompt_logprobs

    def in_own_words(self, refusal: str) -> str:
        names = _HTTP_NAMES | {"log_probs": "top_logprobs" if isinstance(self, ChatBody) else "logprobs"}
        for field in self._guidance():
            names["guided_decoding"] = field
            refusal = re.sub(r"^(json_schema|regex|choice|grammar)\b", field, refusal)
        ours, *quoted = re.split(r"( ['\"]| cannot be followed:)", refusal, maxsplit=1)  # the rest may be the caller's
        return re.sub(rf"\b({'|'.join(names)})\b", lambda name: names[name[0]], ours) + "".join(quoted)

    def _guidance(self) -> dict[str, Any]:
        return {name: value for name in GUIDANCE_FIELDS if (value := getattr(self, name)) is not None}

    def _shared_arguments(self) -> dict[str, Any]:
        """Of `Request`."""
        if self.best_of not in (None, self.n):
            raise InvalidRequestError("request: `best_of` is not supported; leave it out or set it to `n`")
        draws = (
            self.temperature not in (None, 0, 1) or self.top_p not in (None, 1) or (self.top_k or 0) > 0 or self.min_p
        )
        if self.use_beam_search and draws:
            raise InvalidRequestError(
                "`use_beam_search` cannot be combined with `temperature`, `top_k`, `top_p` or `min_p`"
            )
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("`prompt_logprobs` cannot be combined with `stream`")
        return {
            "max_tokens": self.token_limit,
            "sampling": self._sampling(),
            "guided_decoding": guided_decoding(self._guidance()),
            "bad_strings": self.bad_words,
            "logit_bias": self.logit_bias,
            "logits_post_processors": self.logits_processors,
            "ignore_eos": self.ignore_eos,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "stop_token_ids": self.stop_token_ids,
            "cache_salt": self.cache_salt,
            "retention": None if self.retention is None else _retention(self.retention),
            "return_timings": self.return_timings,
            "priority": priority_from_rank(self.priority),
            "allotted_time_ms": self.allotted_time_ms,
            "streaming": self.stream and not self.use_beam_search,  # a chunk cannot be taken back, but a beam can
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
    neutral: ClassVar[NeutralValues] = NEUTRAL | {"add_special_tokens": (True,)}

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def values_per_prompt_token(self) -> int:
        return self.n * (super().values_per_prompt_token + (1 + (self.logprobs or 0) if self.echo else 0))

    @property
    def only_echoes(self) -> bool:
        """The engine always draws a token, which the reply then leaves out."""
        return self.echo and self.token_limit == 0

    def requests(self) -> list[Request]:
        """One for each prompt."""
        of_prompt = [each for each in (self.prompt_logprobs, self.logprobs if self.echo else None) if each is not None]
        output = OutputConfig(log_probs=self.logprobs, prompt_log_probs=max(of_prompt, default=None))
        shared = self._shared_arguments()
        shared.update(output=output, max_tokens=1 if self.only_echoes else self.token_limit)
        return [
            Request(prompt=each, **shared) if isinstance(each, str) else Request(input_token_ids=each, **shared)
            for each in self._prompts()
        ]

    def _prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or (kinds := set(map(type, self.prompt))) <= {int}:
            return [self.prompt]
        if int in kinds:
            raise InvalidRequestError("`prompt` must be a string, a list of token IDs, or a list of either")
        if len(self.prompt) > MAX_PROMPTS:
            raise InvalidRequestError(f"`prompt` lists {len(self.prompt)} prompts, and the limit is {MAX_PROMPTS}")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise InvalidRequestError(f"`n` times the number of prompts may be at most {MAX_CHOICES}")
        return self.prompt


class ChatBody(GenerationBody, kw_only=True):
    neutral: ClassVar[NeutralValues] = NEUTRAL | {"add_special_tokens": (False,), "tool_choice": ("auto",)}

    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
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
            raise InvalidRequestError("`use_beam_search` cannot be combined with `include_reasoning`")
        log_probs = self.top_logprobs if self.logprobs else None
        request = Request(
            **_chat_prompt(self),
            **self._shared_arguments(),
            output=OutputConfig(log_probs=log_probs, prompt_log_probs=self.prompt_logprobs),
            tools=tool_config(self.tools, self.tool_choice, self.parallel_tool_calls),
            separate_reasoning=not self.use_beam_search,
        )
        return [request]


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("give exactly one of `prompt` and `messages`")
        tools = tool_config(self.tools, "auto", parallel_calls=True)
        if self.prompt is not None:
            return Request(prompt=self.prompt, chat_template_kwargs=self.chat_template_kwargs, tools=tools)
        if self.add_special_tokens:
            raise InvalidRequestError("`add_special_tokens` is not supported with `messages`: the template adds them")
        return Request(**_chat_prompt(self), tools=tools)


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def parse_body(data: bytes | bytearray, shape: type[BodyT]) -> BodyT:
    if sum(map(data.count, b"[{:")) > MAX_JSON_MARKS:  # decoding millions of tiny values holds the GIL for seconds
        raise InvalidRequestError(f"the body has more than {MAX_JSON_MARKS} opening brackets and colons")
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not a valid JSON object: {error}") from None
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_LIST_ENTRIES:
        raise InvalidRequestError(f"`messages` has more than {MAX_LIST_ENTRIES} entries")
    return convert(fields, shape, "request")


def priority_from_rank(rank: int) -> float:
    """vLLM's scale, where lower goes first, on Baton's. Small steps near 0 count most, and no two ranks tie."""
    if abs(rank) > MAX_PRIORITY:
        raise InvalidRequestError(f"`priority` must be from {-MAX_PRIORITY} to {MAX_PRIORITY}")
    from_end = 0.5 / (1 + math.log1p(abs(rank)))
    return from_end if rank > 0 else 1 - from_end


def _retention(fields: dict[str, Any]) -> Retention:
    given = _known_fields(fields, Retention)
    if isinstance(ranges := given.get("ranges"), list):
        given["ranges"] = [_known_fields(each, RetentionRange) if isinstance(each, dict) else each for each in ranges]
    try:
        return msgspec.convert(given, Retention)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"retention: {error}") from None


def _known_fields(fields: dict[str, Any], shape: type[Retention | RetentionRange]) -> dict[str, Any]:
    """Without nulls. A misspelt key is refused, since the blocks would silently be evicted."""
    names = [each.name for each in dataclasses.fields(shape)]
    if unknown := fields.keys() - names:
        raise InvalidRequestError(f"retention: {quoted(min(unknown))} is not one of {', '.join(names)}")
    return {name: value for name, value in fields.items() if value is not None}


def _chat_prompt(body: ChatBody | TokenizeBody) -> dict[str, Any]:
    """The arguments of `Request` that describe a conversation."""
    flags = {"add_generation_prompt": body.add_generation_prompt, "continue_final_message": body.continue_final_message}
    template_kwargs = body.chat_template_kwargs | {name: flag for name, flag in flags.items() if flag is not None}
    return {
        "messages": [plain_message(fields, f"messages[{index}]") for index, fields in enumerate(body.messages or [])],
        "chat_template_kwargs": template_kwargs,
    }
