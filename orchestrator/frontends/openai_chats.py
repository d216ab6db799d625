"""OpenAI's messages and tools, as Baton's requests take them."""

from typing import Any, ClassVar, Literal

import msgspec

from baton.errors import InvalidRequestError
from baton.request import ToolConfig
from orchestrator.frontends.openai_fields import JsonObject, NeutralValues, convert, quoted


class TextPart(JsonObject):
    type: str
    text: str


class ImageUrl(JsonObject):
    neutral: ClassVar[NeutralValues] = {"detail": ("auto", "high")}  # a model sees every image at its own best

    url: str


class ImagePart(JsonObject):
    type: str
    image_url: str | dict[str, Any]


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any]


class Call(msgspec.Struct, kw_only=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(JsonObject):
    neutral: ClassVar[NeutralValues] = {
        "audio": (),
        "function_call": (),
        "reasoning": ("",),
        "reasoning_content": ("",),
        "refusal": ("",),
        "tool_calls": ([],),
    }

    role: str
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class NamedFunction(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct):
    type: Literal["function"]
    function: NamedFunction


ToolChoice = Literal["auto", "none", "required"] | NamedTool


def tool_config(tools: list[dict[str, Any]], choice: ToolChoice, parallel_calls: bool) -> ToolConfig | None:
    if not tools:
        if choice not in ("auto", "none"):
            raise InvalidRequestError("`tool_choice` asks for a call, but there are no `tools`")
        return None
    if isinstance(choice, NamedTool):
        return ToolConfig(tools=tools, name=choice.function.name)
    return ToolConfig(tools=tools, choice=choice, parallel_calls=parallel_calls)


def plain_message(fields: dict[str, Any], where: str) -> dict[str, Any]:
    if fields.get("role") == "function":
        raise InvalidRequestError(f"{where}: `function` messages are not supported; send a `tool` message")
    message = convert(fields, Message, where)
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequestError(f"{where}: `content` is missing")
    if isinstance(content, list):
        content = [_plain_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
        if all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
    plain = {
        # `developer` is OpenAI's newer name for `system`, and templates drop or garble roles that they do not know.
        "role": "system" if message.role == "developer" else message.role,
        "content": content or "",
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": msgspec.to_builtins(message.tool_calls),
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in plain.items() if value is not None}


def image_urls(messages: list[dict[str, Any]]) -> dict[str, str]:
    """By their places, in order, of messages that `plain_message` has taken."""
    parts = {
        f"messages[{at}].content[{index}].image_url": part["image_url"]
        for at, message in enumerate(messages)
        if isinstance(message.get("content"), list)
        for index, part in enumerate(message["content"])
        if part["type"] == "image_url"
    }
    return {
        where: each if isinstance(each, str) else convert(each, ImageUrl, where).url for where, each in parts.items()
    }


def _plain_part(fields: dict[str, Any], where: str) -> dict[str, str]:
    kind = fields.get("type")
    if kind == "image_url":
        convert(fields, ImagePart, where)
        return {"type": "image"}
    if isinstance(kind, str) and kind != "text":
        raise InvalidRequestError(
            f"{where}: parts of type {quoted(kind)} are not supported, only 'text' and 'image_url'"
        )
    return {"type": "text", "text": convert(fields, TextPart, where).text}
