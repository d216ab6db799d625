"""Validates a chat's messages, and converts them from OpenAI's shape to that of chat templates."""

import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from baton.errors import InvalidRequestError

Message = dict[str, Any]
Content = str | list[dict[str, str]]

IMAGE_PART = {"type": "image"}

_COMMON_KEYS = ["role", "content", "name"]
_KEYS_BY_ROLE = {"assistant": ["tool_calls", "reasoning_content"], "tool": ["tool_call_id"]}
_FUNCTION_LABELS = ("name", "type", "id", "index", "description")
_ARGUMENTS_KEYS = ("arguments", "args", "parameters", "params", "input")


def normalize_messages(messages: list[Message]) -> list[Message]:
    """Validates the messages, and returns copies in the shape that templates expect.

    A content without images becomes a string, a call's arguments become an object, and tool results
    are put in the order of their calls.
    """
    copies = [
        _normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)
    ]
    ordered = []
    for message, results in _group_with_results(copies):
        ordered += [message, *_sort_results(message, results)]
    return ordered


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Gives each tool call a message of its own, which its result follows.

    This is for formats with `one_call_per_message`: Llama 3's templates refuse anything else.
    """
    split = []
    for message, results in _group_with_results(messages):
        calls = message.get("tool_calls", [])
        if not calls:
            split += [message, *results]
            continue
        for index, call in enumerate(calls):
            fields = message if index == 0 else {"role": "assistant", "content": ""}
            split.append(fields | {"tool_calls": [call]})
            split += results[index : index + 1]
        split += results[len(calls) :]
    return split


def merge_system_messages(messages: list[Message]) -> list[Message]:
    """Joins the system messages at a chat's start, with a blank line between them."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    content = join_contents(
        [message["content"] for message in leading if message["content"]], "\n\n"
    )
    return [leading[0] | {"content": content}, *messages[len(leading) :]]


def count_images(messages: list[Message]) -> int:
    contents = (message.get("content") for message in messages)
    return sum(content.count(IMAGE_PART) for content in contents if isinstance(content, list))


def as_parts(content: Content) -> list[dict[str, str]]:
    """Returns a content as a list of parts, in which a string is one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join_contents(contents: list[Content], separator: str) -> Content:
    """Joins messages' contents into one: a string if all are strings, and otherwise parts."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(str, contents))
    parts = []
    for content in contents:
        parts += as_parts(separator) + as_parts(content)
    return parts[1:]


def has_tool_use(messages: list[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _normalize_message(given: Message, where: str) -> Message:
    """Validates and copies one message. `where` names it in errors."""
    # Templates test whether a key is present, so a key with an empty value is dropped.
    message = {
        key: value
        for key, value in given.items()
        if value is not None and not _is_empty_field(key, value)
    }
    role = message.get("role")
    if role in ("assistant", "tool"):
        message.setdefault("content", "")
    if not role or not isinstance(role, str) or "content" not in message:
        raise InvalidRequestError(f"{where} must have a role and a content")
    keys = _COMMON_KEYS + _KEYS_BY_ROLE.get(role, [])
    for key, value in message.items():
        if key not in keys:
            raise InvalidRequestError(
                f"{where} has {key!r:.64}, but with its role may have only {', '.join(keys)}"
            )
        if key == "content" and isinstance(value, list):
            message[key] = _normalize_parts(value, role, f"{where}.content")
        elif not isinstance(value, list if key == "tool_calls" else str):
            expected = "list" if key == "tool_calls" else "string"
            raise InvalidRequestError(f"{where}.{key} must be a {expected}")
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            _normalize_call(call, f"{where}.tool_calls[{index}]")
            for index, call in enumerate(calls)
        ]
    return message


def _is_empty_field(key: str, value: Any) -> bool:
    return key != "content" and value in ("", [])


def _normalize_parts(parts: list[Any], role: str, where: str) -> Content:
    """Validates a list of content parts, and joins them into a string if none is an image."""
    for index, part in enumerate(parts):
        match part:
            case {"type": "text", "text": str()} if len(part) == 2:
                pass
            case _ if part != IMAGE_PART:
                raise InvalidRequestError(
                    f'{where}[{index}] must be {{"type": "text", "text": ...}} '
                    'or {"type": "image"}'
                )
            case _ if role != "user":
                raise InvalidRequestError(
                    f"{where}[{index}] is an image, which only a user's message may have"
                )
    return parts if IMAGE_PART in parts else "\n".join(part["text"] for part in parts)


def _normalize_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} if name:
            arguments = function.get("arguments") or {}
            if not arguments:
                _refuse_misplaced_arguments(call, where)
            if not isinstance(arguments, str | dict):
                raise InvalidRequestError(
                    f"{where}.function.arguments must be an object, or one as a JSON string"
                )
            call_id = call.get("id") or ""
            if (call.get("type") or "function") != "function" or not isinstance(call_id, str):
                raise InvalidRequestError(
                    f'{where} must have the type "function" and a string as its id'
                )
            return {
                "id": call_id,
                "type": "function",
                "function": {"name": name, "arguments": _parse_arguments(arguments)},
            }
    raise InvalidRequestError(f"{where} must have a function with a name")


def _refuse_misplaced_arguments(call: dict[str, Any], where: str) -> None:
    """Refuses a call without arguments if another key, which would be ignored, may hold them."""
    keys = [key for key, value in call["function"].items() if value and key not in _FUNCTION_LABELS]
    keys += [key for key in _ARGUMENTS_KEYS if call.get(key)]
    if keys:
        raise InvalidRequestError(
            f"{where} has no function.arguments, and its {keys[0]!r:.64} "
            "would not reach the model; send that as function.arguments, or leave it out"
        )


def _parse_arguments(arguments: str | dict[str, Any]) -> Any:
    """Parses a call's arguments into an object, or returns them unchanged if they are not one.

    A call that the model broke is allowed, since the caller may send it back with an error as its
    result.
    """
    if isinstance(arguments, dict):
        return arguments
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _group_with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yields each message with the tool messages that follow it."""
    starts = [
        index for index, message in enumerate(messages) if index == 0 or message["role"] != "tool"
    ]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        yield messages[start], messages[start + 1 : end]


def _sort_results(message: Message, results: list[Message]) -> list[Message]:
    """Sorts tool results into the order of the message's calls.

    Templates leave the IDs out, so only its position tells the model which call a result is for.
    """
    order = {call["id"]: index for index, call in enumerate(message.get("tool_calls", []))}
    return sorted(results, key=lambda result: order.get(result.get("tool_call_id"), len(order)))
