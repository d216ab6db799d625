"""Finds out what a chat template can show, by having it render sample chats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.errors import InvalidRequestError
from orchestrator.inputs.chat.messages import Message, as_parts
from orchestrator.outputs.parsers.tool_formats import ToolCallFormat, detect_tool_call_format

Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "sample_tool", "description": "A tool.", "parameters": _PARAMETERS},
}
_CALL = {
    "id": "sample123",
    "type": "function",
    "function": {"name": "sample_call", "arguments": {"key": "value"}},
}
_SYSTEM = {"role": "system", "content": "sample_rule"}
_SECOND_SYSTEM = {"role": "system", "content": "sample_second_rule"}
_TEXT = "sample_question"
_QUESTION = {"role": "user", "content": _TEXT}
_TURNS: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "sample_answer"},
    {"role": "user", "content": "sample_follow_up"},
]
_ODD_ROLE = "samplerole"
_TOOL_USE: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "sample_result", "tool_call_id": _CALL["id"]},
]


@dataclass(frozen=True, kw_only=True)
class TemplateFeatures:
    # None if it writes no calls, or writes them in a way that cannot be read
    call_format: ToolCallFormat | None
    shows_tools: bool
    shows_tool_use: bool  # earlier calls and their results
    # a model may have one template for chats with tools, and one for the rest
    shows_tool_use_without_tools: bool
    shows_system_message: bool
    shows_two_system_messages: bool  # at the start of a chat without tools
    shows_two_system_messages_with_tools: bool
    shows_every_turn: bool  # of a usual chat, with tools and without
    shows_any_role: bool  # it writes out a role that it does not know
    # chats without calls, which have the tokens that begin and end a turn or a result
    turn_sample: str
    tool_use_sample: str


def detect_template_features(render: Render) -> TemplateFeatures:
    shown = partial(_shown, render)
    with_tools = shown(_TOOL_USE, [_TOOL])
    without_tools = shown(_TOOL_USE, None)
    shows_system_message = "sample_rule" in shown([_SYSTEM, _QUESTION], None)
    all_turns = [_SYSTEM, *_TURNS] if shows_system_message else _TURNS
    turn_samples = [shown(all_turns, None), shown(all_turns, [_TOOL])]
    two_systems = [shown([_SYSTEM, _SECOND_SYSTEM, _QUESTION], tools) for tools in (None, [_TOOL])]
    shows_both = ["sample_rule" in text and "sample_second_rule" in text for text in two_systems]
    return TemplateFeatures(
        call_format=detect_tool_call_format(with_tools, "sample_call"),
        shows_tools="sample_tool" in shown([_QUESTION], [_TOOL]),
        shows_tool_use="sample_call" in with_tools and "sample_result" in with_tools,
        shows_tool_use_without_tools="sample_call" in without_tools
        and "sample_result" in without_tools,
        shows_system_message=shows_system_message,
        shows_two_system_messages=shows_both[0],
        shows_two_system_messages_with_tools=all(shows_both),
        shows_every_turn=all(
            message["content"] in text for message in all_turns for text in turn_samples
        ),
        shows_any_role=_ODD_ROLE in shown([_QUESTION | {"role": _ODD_ROLE}], None).lower(),
        turn_sample=turn_samples[0] + shown([*_TURNS[:-1], _TOOL_USE[-1]], None),
        tool_use_sample=with_tools,
    )


def needs_parts(render: Render) -> bool:
    """Whether it drops a content that is a string, as some templates of models that read images do."""
    as_text, as_list = (
        _shown(render, [_QUESTION | {"content": each}], None) for each in (_TEXT, as_parts(_TEXT))
    )
    return _TEXT in as_list and _TEXT not in as_text


def _shown(render: Render, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
    try:
        return render(messages, tools)
    except InvalidRequestError:
        return ""
