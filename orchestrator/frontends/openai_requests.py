"""Turns OpenAI-style JSON bodies into Baton requests. Only shapes are checked here: the service checks the values."""

import logging
import math
from typing import Any, ClassVar, TypeVar

import msgspec

from baton.errors import InvalidRequestError
from baton.protobuf import MAX_LIST_ENTRIES
from baton.request import Request, SamplingConfig

logger = logging.getLogger("baton")

MAX_PROMPTS = 1024
MAX_JSON_MARKS = 1_000_000
MAX_PRIORITY = 2**31
MAX_LOGGED_FIELDS = 256
MAX_QUOTED_CHARS = 100

# Fields that cannot change the answer.
HARMLESS = frozenset(
    {
        "annotations",
        "cache_control",
        "include_obfuscation",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_breakpoint",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

# Fields that are not built, each with the values that ask for nothing.
NeutralValues = dict[str, tuple[object, ...]]
NOT_BUILT: NeutralValues = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "early_stopping": (False,),
    "guided_choice": (),
    "guided_decoding_backend": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}

_logged_fields: set[str] = set()


class JsonObject(msgspec.Struct, kw_only=True):
    """The fields of one JSON object that Baton acts on."""

    not_built: ClassVar[NeutralValues] = {}


class Body(JsonObject, kw_only=True):
    not_built: ClassVar[NeutralValues] = NOT_BUILT

    model: str | None = None


ObjectT = TypeVar("ObjectT", bound=JsonObject)
BodyT = TypeVar("BodyT", bound=Body)


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextPart(JsonObject):
    type: str
    text: str


class Message(JsonObject):
    not_built: ClassVar[NeutralValues] = {
        "audio": (),
        "function_call": (),
        "reasoning": ("",),
        "reasoning_content": ("",),
        "refusal": ("",),
        "tool_call_id": (),
        "tool_calls": ([],),
    }

    role: str
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None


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
    ignore_eos: bool = False
    stop: str | list[str] = msgspec.field(default_factory=list)
    stop_token_ids: list[int] = msgspec.field(default_factory=list)
    cache_salt: str = ""
    priority: int = 0
    allotted_time_ms: float | None = None
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)

    def usage_options(self) -> StreamOptions:
        return _convert(self.stream_options, StreamOptions, "stream_options")

    def _request(self, **prompt: Any) -> Request:
        return Request(
            **prompt,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            sampling=SamplingConfig(
                temperature=self.temperature,
                top_k=0 if self.top_k == -1 else self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                seed=self.seed,
                min_tokens=self.min_tokens,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
            ),
            ignore_eos=self.ignore_eos,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            cache_salt=self.cache_salt,
            priority=priority_from_rank(self.priority),
            allotted_time_ms=self.allotted_time_ms,
            streaming=self.stream,
        )


class CompletionBody(GenerationBody, kw_only=True):
    not_built: ClassVar[NeutralValues] = NOT_BUILT | {"add_special_tokens": (True,)}

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16

    def requests(self) -> list[Request]:
        """One for each prompt."""
        if isinstance(self.prompt, str):
            return [self._request(prompt=self.prompt)]
        kinds = set(map(type, self.prompt))
        if kinds <= {int}:
            return [self._request(input_token_ids=self.prompt)]
        if int in kinds:
            raise InvalidRequestError("`prompt` must be a string, a list of token IDs, or a list of either")
        if len(self.prompt) > MAX_PROMPTS:
            raise InvalidRequestError(f"`prompt` lists {len(self.prompt)} prompts, and the limit is {MAX_PROMPTS}")
        return [
            self._request(prompt=item) if isinstance(item, str) else self._request(input_token_ids=item)
            for item in self.prompt
        ]


class ChatBody(GenerationBody, kw_only=True):
    not_built: ClassVar[NeutralValues] = NOT_BUILT | {"add_special_tokens": (False,)}

    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def requests(self) -> list[Request]:
        return [self._request(**_chat_prompt(self))]


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("give exactly one of `prompt` and `messages`")
        if self.prompt is not None:
            return Request(prompt=self.prompt, chat_template_kwargs=self.chat_template_kwargs)
        if self.add_special_tokens:
            raise InvalidRequestError("`add_special_tokens` is not supported with `messages`: the template adds them")
        return Request(**_chat_prompt(self))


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
    return _convert(fields, shape, "request")


def priority_from_rank(rank: int) -> float:
    """vLLM's scale, where lower goes first, on Baton's. Small steps near 0 count most, and no two ranks tie."""
    if abs(rank) > MAX_PRIORITY:
        raise InvalidRequestError(f"`priority` must be from {-MAX_PRIORITY} to {MAX_PRIORITY}")
    from_end = 0.5 / (1 + math.log1p(abs(rank)))
    return from_end if rank > 0 else 1 - from_end


def quoted(text: str) -> str:
    """A client's text, made short and printable enough for a log or an error."""
    return repr(text[:MAX_QUOTED_CHARS])


def _convert(fields: dict[str, Any], shape: type[ObjectT], where: str) -> ObjectT:
    # Null means absent, except that it lifts the default limit of a completion.
    given = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
    for name, value in given.items():
        if name in shape.not_built:
            _require_neutral(name, value, shape.not_built[name], where)
        elif name not in shape.__struct_fields__ and name not in HARMLESS:
            _log_unknown_once(name)
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{where}: {error}") from None


def _require_neutral(name: str, value: object, neutral_values: tuple[object, ...], where: str) -> None:
    # 0 == False in Python, but `logprobs: 0` asks for the chosen tokens' log-probs.
    if any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral_values):
        return
    choices = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in neutral_values[:1])
    raise InvalidRequestError(f"{where}: `{name}` is not supported; leave it out{choices}")


def _log_unknown_once(name: str) -> None:
    if len(_logged_fields) < MAX_LOGGED_FIELDS and (shown := quoted(name)) not in _logged_fields:
        _logged_fields.add(shown)
        logger.warning("Ignoring the unknown HTTP request field %s", shown)


def _chat_prompt(body: ChatBody | TokenizeBody) -> dict[str, Any]:
    """The arguments of `Request` that describe a conversation."""
    flags = {"add_generation_prompt": body.add_generation_prompt, "continue_final_message": body.continue_final_message}
    template_kwargs = body.chat_template_kwargs | {name: flag for name, flag in flags.items() if flag is not None}
    return {
        "messages": [_plain_message(fields, f"messages[{index}]") for index, fields in enumerate(body.messages or [])],
        "chat_template_kwargs": template_kwargs,
    }


def _plain_message(fields: dict[str, Any], where: str) -> dict[str, str]:
    if fields.get("role") in ("tool", "function"):
        raise InvalidRequestError(f"{where}: `{fields['role']}` messages are not supported")
    message = _convert(fields, Message, where)
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequestError(f"{where}: `content` is missing")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    # `developer` is OpenAI's newer name for `system`, and chat templates drop or garble roles that they do not know.
    plain = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
    return plain if message.name is None else plain | {"name": message.name}


def _part_text(fields: dict[str, Any], where: str) -> str:
    kind = fields.get("type")
    if isinstance(kind, str) and kind != "text":
        raise InvalidRequestError(f"{where}: parts of type {quoted(kind)} are not supported, only 'text'")
    return _convert(fields, TextPart, where).text
