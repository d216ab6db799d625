"""OpenAI's messages and tools, as Baton's requests take them."""

from typing import Any, ClassVar, Literal

import msgspec

from baton.errors import InvalidRequestError
from baton.request import ToolConfig
from orchestrator.frontends.openai_fields import JsonObject, NeutralValues, convert, quoted


class TextPart(JsonObject):
    type: str
    text: str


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
        content = "\n".join(_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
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


def _part_text(fields: dict[str, Any], where: str) -> str:
    kind = fields.get("type")
    if isinstance(kind, str) and kind != "text":
        raise InvalidRequestError(f"{where}: parts of type {quoted(kind)} are not supported, only 'text'")
    return convert(fields, TextPart, where).text
