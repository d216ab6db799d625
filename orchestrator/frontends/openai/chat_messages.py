"""OpenAI's messages and tools, as Baton's requests take them."""

import json
from typing import Any, ClassVar

from baton.errors import InvalidRequestError
from baton.request import ToolConfig
from orchestrator.frontends.openai.field_names import EMPTY_VALUES, HARMLESS, NeutralValues
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.json_fields import JsonObject, convert

# What clients and gateways keep in a message for their own use, and send back with it.
_BOOKKEEPING = frozenset(
    {
        *("parsed", "index", "id", "status"),  # OpenAI's SDKs
        *("provider_specific_fields", "thinking_blocks", "reasoning_items"),  # LiteLLM
        *("reasoning_details", "extra_content"),  # OpenRouter and Gemini
        *("model", "timestamp", "done", "usage"),  # chat pages
    }
)
# By a part's type, the key that has its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = {"thinking": "thinking", "reasoning": "text", "redacted_thinking": "text"}
_MEDIA_KINDS = (
    "image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "file",
    "input_file", "document", "resource",
)  # fmt: skip
# or the kind's own name
_MEDIA_KEYS = frozenset({"source", "data", "image_url", "file_data", "file_id"})
_PART_NOTES = frozenset({"type", "annotations", "cache_control", "citations", "logprobs", "_meta"})
# Where other APIs have what OpenAI's has in `content`.
_OTHER_CONTENT_KEYS = frozenset(
    {
        "text",
        "parts",
        "contents",
        "message",
        "output",
        "result",
        "results",
        "response",
        "data",
        "value",
        "error",
    }
)
# of keys that say something about a message
_LABEL_ENDINGS = ("type", "_id", "name", "_reason", "_at")
# `developer` is OpenAI's newer name for `system`, and `function` its older name for `tool`.
_ROLES = {"developer": "system", "function": "tool"}
_CHOICE_FORMS = (
    '"auto", "none", "required", {"type": "function", "function": {"name": ...}} or '
    '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
)

ToolChoice = str | dict[str, Any]


class ImageUrl(JsonObject):
    neutral: ClassVar[NeutralValues] = {
        "detail": ("auto", "high", "original")
    }  # a model sees every image at its own best

    url: str


class ImagePart(JsonObject):
    type: str
    image_url: str | dict[str, Any]


class Message(JsonObject):
    neutral: ClassVar[NeutralValues] = {
        "audio": (),
        "function_call": EMPTY_VALUES,
        "images": ([],),
        "partial": (False,),  # Kimi's and DeepSeek's names for continue_final_message
        "prefix": (False,),
        "reasoning": (False, *EMPTY_VALUES),
        "thinking": (False, *EMPTY_VALUES),
        "tool_calls": EMPTY_VALUES,
    }

    role: str
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # the intake checks them
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None


def tool_config(
    tools: list[dict[str, Any]], choice: ToolChoice, parallel_calls: bool
) -> ToolConfig | None:
    """Reads `tool_choice`, as Chat Completions writes it or in the flatter form of the Responses API."""
    settings: dict[str, Any]
    match choice:
        case {"type": "allowed_tools", **fields}:
            settings = _allowed_tools(fields.get("allowed_tools") or fields)
        case {"function": _} | {"type": "function"}:
            settings = {"name": _function_name(choice, "`tool_choice`")}
        case ("auto" | "none" | "required") as mode:
            settings = {"choice": mode}
        case "any":  # Mistral's name for it
            settings = {"choice": "required"}
        case _:
            raise InvalidRequestError(f"`tool_choice` must be {_CHOICE_FORMS}")
    if tools:
        return ToolConfig(tools=tools, parallel_calls=parallel_calls, **settings)
    if settings not in ({"choice": "auto"}, {"choice": "none"}):
        raise InvalidRequestError("`tool_choice` asks for a call, but there are no `tools`")
    return None


def plain_message(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """A message in the shape that `Request.messages` has, from any of the shapes in which clients send it."""
    message = convert(
        {name: value for name, value in fields.items() if name not in _BOOKKEEPING}, Message, where
    )
    role = _ROLES.get(message.role, message.role)
    content = message.content
    reasoning = message.reasoning_content or message.reasoning or message.thinking
    if content is None or content in EMPTY_VALUES:
        _refuse_misplaced_content(fields, message, where)
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        content, reasoning_parts = _plain_parts(content, f"{where}.content")
        reasoning = reasoning or reasoning_parts
    elif content is None:
        if role not in ("assistant", "tool"):
            raise InvalidRequestError(f"{where}: `content` is missing")
    elif not isinstance(content, str):
        if role != "tool":
            raise InvalidRequestError(f"{where}: `content` must be a string or a list of parts")
        content = _result_as_json(content, where)
    calls = message.tool_calls
    if message.function_call and not calls:
        calls = [{"function": message.function_call}]
    plain = {
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in plain.items() if value}
    return {"role": role, "content": content or message.refusal or "", **given}


def image_urls(messages: list[dict[str, Any]]) -> dict[str, str]:
    """By their places, in order, of messages that `plain_message` has taken."""
    parts = {
        f"messages[{at}].content[{index}].image_url": part["image_url"]
        for at, message in enumerate(messages)
        if isinstance(message.get("content"), list)
        for index, part in enumerate(message["content"])
        if isinstance(part, dict) and part.get("type") == "image_url"
    }
    return {
        where: each if isinstance(each, str) else convert(each, ImageUrl, where).url
        for where, each in parts.items()
    }


def _allowed_tools(allowed: Any) -> dict[str, Any]:
    """The settings of a `ToolConfig` for a `tool_choice` of the type `allowed_tools`."""
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
        raise InvalidRequestError(
            "`tool_choice.allowed_tools` must be an object with a `mode` and a list of `tools`"
        )
    mode = allowed.get("mode") or "auto"
    if mode not in ("auto", "required"):
        raise InvalidRequestError('`tool_choice.allowed_tools.mode` must be "auto" or "required"')
    names = [
        _function_name(tool, f"`tool_choice.allowed_tools.tools[{at}]`")
        for at, tool in enumerate(allowed["tools"])
    ]
    if names:
        return {"choice": mode, "allowed_names": names}
    if mode == "required":
        raise InvalidRequestError(
            "`tool_choice.allowed_tools` asks for a call, but its `tools` allow none"
        )
    return {"choice": "none"}


def _function_name(tool: Any, where: str) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)} if tool.get("type") in (
            "function",
            None,
        ):
            return name
    raise InvalidRequestError(
        f'{where} must have the form {{"type": "function", "function": {{"name": ...}}}}'
    )


def _refuse_misplaced_content(fields: dict[str, Any], message: Message, where: str) -> None:
    """Refuses a message with no content if an unknown key may hold it, since unknown keys are ignored.

    Clients add keys of their own to a message that is rightly empty, so there only the usual names for a content count.
    """
    is_rightly_empty = (
        message.content is not None
        or message.tool_calls
        or message.function_call
        or message.refusal
    )
    for key, value in fields.items():
        if _is_needless(key, value) or key in Message.__struct_fields__:
            continue
        is_label = isinstance(value, bool) or key.endswith(_LABEL_ENDINGS) or key in Message.neutral
        is_content = key in _OTHER_CONTENT_KEYS and not (key == "error" and value is False)
        if is_content or not (is_rightly_empty or is_label):
            raise InvalidRequestError(
                f"{where} has no `content`, and its {quoted(key)} would not reach the model; "
                "send that as `content`, or leave it out"
            )


def _is_needless(key: str, value: Any) -> bool:
    return value is None or value in EMPTY_VALUES or key in HARMLESS or key in _BOOKKEEPING


def _are_parts(result: list[Any]) -> bool:
    """Whether a tool's list is one of content parts, and not data. Media is never data: as JSON it would be base64."""
    return any(map(_is_media_part, result)) or all(map(_is_text_part, result))


def _is_media_part(entry: Any) -> bool:
    kind = entry.get("type") if isinstance(entry, dict) else None
    return kind in _MEDIA_KINDS and (kind in entry or not _MEDIA_KEYS.isdisjoint(entry))


def _is_text_part(entry: Any) -> bool:
    """One with keys of its own beside the text is data, since those would be lost."""
    kind = entry.get("type") if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in _TEXT_KEYS:
        return False
    return {key for key in entry if key not in _PART_NOTES and key not in _BOOKKEEPING} == {
        _TEXT_KEYS[kind]
    }


def _plain_parts(parts: list[Any], where: str) -> tuple[str | list[dict[str, str]], str]:
    """A list of parts as a content, which is a string unless there are images, and as the reasoning among them."""
    content = []
    thoughts = []
    for index, given in enumerate(parts):
        place = f"{where}[{index}]"
        part = {"text": given} if isinstance(given, str) else given
        kind = _kind_of(part)
        if not isinstance(kind, str):
            raise InvalidRequestError(
                f'{place} must be a part, such as {{"type": "text", "text": ...}}'
            )
        if kind == "image_url":
            convert(part, ImagePart, place)
            content.append({"type": "image"})
        elif kind in _TEXT_KEYS:
            text = part.get(_TEXT_KEYS[kind])
            if not isinstance(text, str):
                raise InvalidRequestError(f"{place}: `{_TEXT_KEYS[kind]}` must be a string")
            content.append({"type": "text", "text": text})
        elif kind in _REASONING_KEYS:
            thought = part.get(_REASONING_KEYS[kind]) or part.get(kind)
            if isinstance(thought, str):  # otherwise it is encrypted, for another provider's model
                thoughts.append(thought)
        else:
            raise InvalidRequestError(
                f"{place}: parts of type {quoted(kind)} are not supported, only 'text' and 'image_url'"
            )
    reasoning = "\n".join(thoughts)
    if all(part["type"] == "text" for part in content):
        return "\n".join(part["text"] for part in content), reasoning
    return content, reasoning


def _kind_of(part: Any) -> Any:
    """A part's type. One that names none is text, unless it has something else too, which would be lost."""
    if not isinstance(part, dict):
        return None
    if kind := part.get("type"):
        return kind
    return (
        "text"
        if all(key == "text" or _is_needless(key, value) for key, value in part.items())
        else None
    )


def _result_as_json(result: Any, where: str) -> str:
    try:
        return json.dumps(result, ensure_ascii=False)
    except RecursionError:
        raise InvalidRequestError(f"{where}: `content` is nested too deeply") from None
