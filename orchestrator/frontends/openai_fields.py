"""Reads a JSON object into a shape, and decides what becomes of the fields that the shape lacks."""

import logging
from typing import Any, ClassVar, TypeVar

import msgspec

from baton.errors import InvalidRequestError

logger = logging.getLogger("baton")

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

# Fields that can, each with the values that ask for nothing. A shape that lacks the field refuses other values.
NeutralValues = dict[str, tuple[object, ...]]
NEUTRAL: NeutralValues = {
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
    "response_format": ({"type": "text"}, {"type": "text", "json_schema": None}),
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

    neutral: ClassVar[NeutralValues] = {}


ObjectT = TypeVar("ObjectT", bound=JsonObject)


def quoted(text: str) -> str:
    """A client's text, made short and printable enough for a log or an error."""
    return repr(text[:MAX_QUOTED_CHARS])


def convert(fields: dict[str, Any], shape: type[ObjectT], where: str, from_strings: bool = False) -> ObjectT:
    # Null means absent, except that it lifts the default limit of a completion.
    given = {
        name: value
        for name, value in fields.items()
        if (value is not None or name == "max_tokens") and not _is_among(value, shape.neutral.get(name, ()))
    }
    for name in given:
        if name in shape.__struct_fields__ or name in HARMLESS:
            continue
        if name in shape.neutral:
            choices = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in shape.neutral[name][:1])
            raise InvalidRequestError(f"{where}: `{name}` is not supported; leave it out{choices}")
        _log_unknown_once(name)
    try:
        return msgspec.convert(given, shape, strict=not from_strings, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{where}: {error}") from None


def _is_among(value: object, values: tuple[object, ...]) -> bool:
    # 0 == False in Python, but `logprobs: 0` asks for the chosen tokens' log-probs.
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in values)


def _log_unknown_once(name: str) -> None:
    if len(_logged_fields) < MAX_LOGGED_FIELDS and (shown := quoted(name)) not in _logged_fields:
        _logged_fields.add(shown)
        logger.warning("Ignoring the unknown HTTP request field %s", shown)
