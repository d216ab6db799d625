"""Converts a chat's `messages` and `tool_choice` to the forms that Baton's `Request` takes.

Clients send messages in the dialects of many APIs. `normalize_message` accepts those whose meaning
is clear, and refuses any in which content would be lost. A `path` is a value's location in the
body, such as `messages[2]`, for error messages.
"""

import json
from typing import Any, ClassVar

from baton.errors import InvalidRequestError
from baton.request import ToolConfig
from orchestrator.frontends.openai.field_names import EMPTY_VALUES, HARMLESS, NeutralValues
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.json_fields import JsonObject, parse_object

# Clients and gateways keep these keys in a message for their own use, and send them back with it.
_CLIENT_KEYS = frozenset(
    {
        *("parsed", "index", "id", "status"),  # OpenAI's SDKs
        *("provider_specific_fields", "thinking_blocks", "reasoning_items"),  # LiteLLM
        *("reasoning_details", "extra_content"),  # OpenRouter and Gemini
        *("model", "timestamp", "done", "usage"),  # chat pages
    }
)
# These two map a content part's type to the key that has its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = {"thinking": "thinking", "reasoning": "text", "redacted_thinking": "text"}
_MULTIMODAL_PART_TYPES = (
    "image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url",
    "file", "input_file", "document", "resource",
)  # fmt: skip
# A multimodal part has its data under one of these keys, or under the name of its type.
_MULTIMODAL_DATA_KEYS = frozenset({"source", "data", "image_url", "file_data", "file_id"})
_PART_METADATA_KEYS = frozenset(
    {"type", "annotations", "cache_control", "citations", "logprobs", "_meta"}
)
# Other APIs use these keys for what OpenAI's has in `content`.
_OTHER_CONTENT_KEYS = frozenset({
    "text", "parts", "contents", "message", "output", "result", "results", "response", "data",
    "value", "error",
})  # fmt: skip
# A key with one of these endings describes a message, and is not its content.
_LABEL_ENDINGS = ("type", "_id", "name", "_reason", "_at")
# `developer` is OpenAI's newer name for `system`, and `function` its older name for `tool`.
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TOOL_CHOICE_FORMS = (
    '"auto", "none", "required", {"type": "function", "function": {"name": ...}} or '
    '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
)

ToolChoice = str | dict[str, Any]


class ImageUrl(JsonObject):
    """The `image_url` object of a content part."""

    # A model always sees an image at its own best resolution, so "low" is refused.
    neutral_values: ClassVar[NeutralValues] = {"detail": ("auto", "high", "original")}

    url: str


class ImagePart(JsonObject):
    """A content part of the type `image_url`."""

    type: str
    image_url: str | dict[str, Any]


class OpenAIChatMessage(JsonObject):
    """An entry of `messages`, as the client sent it."""

    neutral_values: ClassVar[NeutralValues] = {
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
    tool_calls: list[dict[str, Any]] | None = None  # the input processor checks them
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None


def build_tool_config(
    tools: list[dict[str, Any]], choice: ToolChoice, parallel_calls: bool
) -> ToolConfig | None:
    """Builds a `ToolConfig` from `tools` and `tool_choice`, or returns None if there are no tools.

    `choice` may have the form of Chat Completions, or the flatter one of the Responses API.
    """
    settings: dict[str, Any]
    match choice:
        case {"type": "allowed_tools", **fields}:
            settings = _parse_allowed_tools(fields.get("allowed_tools") or fields)
        case {"function": _} | {"type": "function"}:
            settings = {"name": _parse_function_name(choice, "`tool_choice`")}
        case ("auto" | "none" | "required") as mode:
            settings = {"choice": mode}
        case "any":  # Mistral's name for it
            settings = {"choice": "required"}
        case _:
            raise InvalidRequestError(f"`tool_choice` must be {_TOOL_CHOICE_FORMS}")
    if tools:
        return ToolConfig(tools=tools, parallel_calls=parallel_calls, **settings)
    if settings not in ({"choice": "auto"}, {"choice": "none"}):
        raise InvalidRequestError("`tool_choice` asks for a call, but there are no `tools`")
    return None


def normalize_message(fields: dict[str, Any], path: str) -> dict[str, Any]:
    """Converts a message from any form that clients send to the form of `Request.messages`."""
    relevant_fields = {name: value for name, value in fields.items() if name not in _CLIENT_KEYS}
    message = parse_object(relevant_fields, OpenAIChatMessage, path)
    role = _ROLE_ALIASES.get(message.role, message.role)
    content = message.content
    reasoning = message.reasoning_content or message.reasoning or message.thinking
    if content is None or content in EMPTY_VALUES:
        _refuse_misplaced_content(fields, message, path)
    if isinstance(content, list) and (role != "tool" or _are_content_parts(content)):
        content, reasoning_from_parts = _parse_content_parts(content, f"{path}.content")
        reasoning = reasoning or reasoning_from_parts
    elif content is None:
        if role not in ("assistant", "tool"):
            raise InvalidRequestError(f"{path}: `content` is missing")
    elif not isinstance(content, str):
        if role != "tool":
            raise InvalidRequestError(f"{path}: `content` must be a string or a list of parts")
        content = _tool_result_to_json(content, path)
    calls = message.tool_calls
    if message.function_call and not calls:
        calls = [{"function": message.function_call}]
    optional_fields = {
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in optional_fields.items() if value}
    return {"role": role, "content": content or message.refusal or "", **given}


def find_image_urls(messages: list[dict[str, Any]]) -> dict[str, str]:
    """Returns the messages' image URLs in order, keyed by their path in the body.

    Pass the messages as the client sent them, once `normalize_message` has accepted them.
    """
    urls = {}
    for message_index, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(content, list):
            continue
        for part_index, part in enumerate(content):
            # An entry with this type and no URL is a tool's data, and not a content part.
            if isinstance(part, dict) and part.get("type") == "image_url" and "image_url" in part:
                path = f"messages[{message_index}].content[{part_index}].image_url"
                url = part["image_url"]
                urls[path] = url if isinstance(url, str) else parse_object(url, ImageUrl, path).url
    return urls


def _parse_allowed_tools(allowed: Any) -> dict[str, Any]:
    """Returns the arguments of `ToolConfig` for a `tool_choice` of the type `allowed_tools`."""
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
        raise InvalidRequestError(
            "`tool_choice.allowed_tools` must be an object with a `mode` and a list of `tools`"
        )
    mode = allowed.get("mode") or "auto"
    if mode not in ("auto", "required"):
        raise InvalidRequestError('`tool_choice.allowed_tools.mode` must be "auto" or "required"')
    names = [
        _parse_function_name(tool, f"`tool_choice.allowed_tools.tools[{index}]`")
        for index, tool in enumerate(allowed["tools"])
    ]
    if names:
        return {"choice": mode, "allowed_names": names}
    if mode == "required":
        raise InvalidRequestError(
            "`tool_choice.allowed_tools` asks for a call, but its `tools` allow none"
        )
    return {"choice": "none"}


def _parse_function_name(tool: Any, path: str) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            if tool.get("type") in ("function", None):
                return name
    raise InvalidRequestError(
        f'{path} must have the form {{"type": "function", "function": {{"name": ...}}}}'
    )


def _refuse_misplaced_content(
    fields: dict[str, Any], message: OpenAIChatMessage, path: str
) -> None:
    """Raises for a message with no content if an unknown key, which is ignored, may hold it.

    Clients add keys of their own to a message that is rightly empty, such as one with only tool
    calls. In such a message, only the usual names for content count.
    """
    is_rightly_empty = (
        message.content is not None
        or message.tool_calls
        or message.function_call
        or message.refusal
    )
    for key, value in fields.items():
        if _is_ignorable(key, value) or key in OpenAIChatMessage.__struct_fields__:
            continue
        is_label = (
            isinstance(value, bool)
            or key.endswith(_LABEL_ENDINGS)
            or key in OpenAIChatMessage.neutral_values
        )
        is_content = key in _OTHER_CONTENT_KEYS and not (key == "error" and value is False)
        if is_content or not (is_rightly_empty or is_label):
            raise InvalidRequestError(
                f"{path} has no `content`, and its {quoted(key)} would not reach the model; "
                "send that as `content`, or leave it out"
            )


def _is_ignorable(key: str, value: Any) -> bool:
    return value is None or value in EMPTY_VALUES or key in HARMLESS or key in _CLIENT_KEYS


def _are_content_parts(result: list[Any]) -> bool:
    """Returns whether a tool's result is a list of content parts, and not data to show as JSON.

    A list with a multimodal part is never data, since the model would be shown its base64.
    """
    return any(map(_is_multimodal_part, result)) or all(map(_is_text_part, result))


def _is_multimodal_part(entry: Any) -> bool:
    part_type = entry.get("type") if isinstance(entry, dict) else None
    if part_type not in _MULTIMODAL_PART_TYPES:
        return False
    return part_type in entry or not _MULTIMODAL_DATA_KEYS.isdisjoint(entry)


def _is_text_part(entry: Any) -> bool:
    """Returns whether an entry is a text part with no other keys, which would be lost."""
    part_type = entry.get("type") if isinstance(entry, dict) else None
    if not isinstance(part_type, str) or part_type not in _TEXT_KEYS:
        return False
    keys = {key for key in entry if key not in _PART_METADATA_KEYS and key not in _CLIENT_KEYS}
    return keys == {_TEXT_KEYS[part_type]}


def _parse_content_parts(parts: list[Any], path: str) -> tuple[str | list[dict[str, str]], str]:
    """Splits content parts into a message's content and its reasoning.

    The content is one string, unless there are images. Then it is a list of parts.
    """
    content = []
    reasoning_texts = []
    for index, given in enumerate(parts):
        part_path = f"{path}[{index}]"
        part = {"text": given} if isinstance(given, str) else given
        part_type = _part_type(part)
        if not isinstance(part_type, str):
            raise InvalidRequestError(
                f'{part_path} must be a part, such as {{"type": "text", "text": ...}}'
            )
        if part_type == "image_url":
            parse_object(part, ImagePart, part_path)
            content.append({"type": "image"})
        elif part_type in _TEXT_KEYS:
            text = part.get(_TEXT_KEYS[part_type])
            if not isinstance(text, str):
                raise InvalidRequestError(
                    f"{part_path}: `{_TEXT_KEYS[part_type]}` must be a string"
                )
            content.append({"type": "text", "text": text})
        elif part_type in _REASONING_KEYS:
            reasoning_text = part.get(_REASONING_KEYS[part_type]) or part.get(part_type)
            # Reasoning that is not a string is encrypted, for another provider's model.
            if isinstance(reasoning_text, str):
                reasoning_texts.append(reasoning_text)
        else:
            raise InvalidRequestError(
                f"{part_path}: parts of type {quoted(part_type)} are not supported, "
                "only 'text' and 'image_url'"
            )
    reasoning = "\n".join(reasoning_texts)
    if all(part["type"] == "text" for part in content):
        return "\n".join(part["text"] for part in content), reasoning
    return content, reasoning


def _part_type(part: Any) -> Any:
    """Returns a content part's type, or None if it has none.

    A part that names no type is text, unless it has other data too, which would be lost.
    """
    if not isinstance(part, dict):
        return None
    if part_type := part.get("type"):
        return part_type
    has_only_text = all(key == "text" or _is_ignorable(key, value) for key, value in part.items())
    return "text" if has_only_text else None


def _tool_result_to_json(result: Any, path: str) -> str:
    try:
        return json.dumps(result, ensure_ascii=False)
    except RecursionError:
        raise InvalidRequestError(f"{path}: `content` is nested too deeply") from None
