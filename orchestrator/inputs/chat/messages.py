"""Checks a chat's messages, and brings them from OpenAI's shape into the one that chat templates expect."""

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


def checked_messages(messages: list[Message]) -> list[Message]:
    """Copies in which a content without images is a string, arguments are objects, and results follow their calls."""
    checked = [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return [
        each
        for message, results in _with_results(checked)
        for each in (message, *_in_order(message, results))
    ]


def one_call_each(messages: list[Message]) -> list[Message]:
    """Makes each call a message of its own, which its result follows. Llama 3's templates refuse anything else."""
    split = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", [])
        for at, call in enumerate(calls):
            rest = message if at == 0 else {"role": "assistant", "content": ""}
            split += [rest | {"tool_calls": [call]}, *results[at : at + 1]]
        split += results[len(calls) :] if calls else [message, *results]
    return split


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the system messages at a chat's start, with a blank line between them."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    content = joined([message["content"] for message in leading if message["content"]], "\n\n")
    return [leading[0] | {"content": content}, *messages[len(leading) :]]


def count_images(messages: list[Message]) -> int:
    contents = (message.get("content") for message in messages)
    return sum(content.count(IMAGE_PART) for content in contents if isinstance(content, list))


def as_parts(content: Content) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(contents: list[Content], separator: str) -> Content:
    if all(isinstance(each, str) for each in contents):
        return separator.join(map(str, contents))
    return [part for each in contents for part in (*as_parts(separator), *as_parts(each))][1:]


def has_tool_use(messages: list[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _checked(given: Message, where: str) -> Message:
    # Templates ask whether a key is there, so one that says nothing has to go.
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
            message[key] = _checked_parts(value, role, f"{where}.content")
        elif not isinstance(value, list if key == "tool_calls" else str):
            raise InvalidRequestError(
                f"{where}.{key} must be a {'list' if key == 'tool_calls' else 'string'}"
            )
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            _checked_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)
        ]
    return message


def _is_empty_field(key: str, value: Any) -> bool:
    return key != "content" and value in ("", [])


def _checked_parts(parts: list[Any], role: str, where: str) -> Content:
    for index, part in enumerate(parts):
        match part:
            case {"type": "text", "text": str()} if len(part) == 2:
                pass
            case _ if part != IMAGE_PART:
                raise InvalidRequestError(
                    f'{where}[{index}] must be {{"type": "text", "text": ...}} or {{"type": "image"}}'
                )
            case _ if role != "user":
                raise InvalidRequestError(
                    f"{where}[{index}] is an image, which only a user's message may have"
                )
    return parts if IMAGE_PART in parts else "\n".join(part["text"] for part in parts)


def _checked_call(call: Any, where: str) -> dict[str, Any]:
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
                "function": {"name": name, "arguments": _parsed(arguments)},
            }
    raise InvalidRequestError(f"{where} must have a function with a name")


def _refuse_misplaced_arguments(call: dict[str, Any], where: str) -> None:
    """Refuses a call with no arguments if another key may hold them, since other keys are ignored."""
    keys = [key for key, value in call["function"].items() if value and key not in _FUNCTION_LABELS]
    keys += [key for key in _ARGUMENTS_KEYS if call.get(key)]
    if keys:
        raise InvalidRequestError(
            f"{where} has no function.arguments, and its {keys[0]!r:.64} would not reach the model; "
            "send that as function.arguments, or leave it out"
        )


def _parsed(arguments: str | dict[str, Any]) -> Any:
    """A call that the model broke stays a string: the caller may send it back with an error as its result."""
    if isinstance(arguments, dict):
        return arguments
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the tool messages that follow it."""
    starts = [at for at, message in enumerate(messages) if at == 0 or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        yield messages[start], messages[start + 1 : end]


def _in_order(message: Message, results: list[Message]) -> list[Message]:
    """Templates leave the IDs out, so only its place tells the model which call a result belongs to."""
    places = {call["id"]: at for at, call in enumerate(message.get("tool_calls", []))}
    return sorted(results, key=lambda result: places.get(result.get("tool_call_id"), len(places)))
