"""Detects what a chat template supports, by rendering sample chats with it at start-up."""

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
    """What a chat template supports. It "shows" whatever it writes into the prompt."""

    call_format: ToolCallFormat | None  # None if it writes no calls, or in no known format
    shows_tools: bool  # the definitions of the tools on offer
    shows_tool_use: bool  # earlier calls and their results
    # A model may have one template for chats with tools, and another for the rest.
    shows_tool_use_without_tools: bool
    shows_system_message: bool
    shows_two_system_messages: bool  # at the start of a chat without tools
    shows_two_system_messages_with_tools: bool
    shows_every_turn: bool  # of a usual chat, with tools and without
    shows_any_role: bool  # even a role that it does not know
    turn_sample: str  # chats without calls, with the tokens that begin and end a turn or a result
    tool_use_sample: str  # a chat with a call and its result


def detect_template_features(render: Render) -> TemplateFeatures:
    try_render = partial(_try_render, render)
    with_tools = try_render(_TOOL_USE, [_TOOL])
    without_tools = try_render(_TOOL_USE, None)
    shows_system_message = "sample_rule" in try_render([_SYSTEM, _QUESTION], None)
    all_turns = [_SYSTEM, *_TURNS] if shows_system_message else _TURNS
    turn_samples = [try_render(all_turns, None), try_render(all_turns, [_TOOL])]
    two_systems = [_SYSTEM, _SECOND_SYSTEM, _QUESTION]
    shows_two_systems = _shows_both_system_messages(try_render(two_systems, None))
    shows_two_systems_with_tools = _shows_both_system_messages(try_render(two_systems, [_TOOL]))
    return TemplateFeatures(
        call_format=detect_tool_call_format(with_tools, "sample_call"),
        shows_tools="sample_tool" in try_render([_QUESTION], [_TOOL]),
        shows_tool_use=_shows_tool_use(with_tools),
        shows_tool_use_without_tools=_shows_tool_use(without_tools),
        shows_system_message=shows_system_message,
        shows_two_system_messages=shows_two_systems,
        shows_two_system_messages_with_tools=shows_two_systems and shows_two_systems_with_tools,
        shows_every_turn=all(
            message["content"] in text for message in all_turns for text in turn_samples
        ),
        shows_any_role=_ODD_ROLE in try_render([_QUESTION | {"role": _ODD_ROLE}], None).lower(),
        turn_sample=turn_samples[0] + try_render([*_TURNS[:-1], _TOOL_USE[-1]], None),
        tool_use_sample=with_tools,
    )


def needs_parts(render: Render) -> bool:
    """Returns whether the template shows a content only as a list of parts, not as a string.

    Some templates of vision models are like that.
    """
    as_text = _try_render(render, [_QUESTION], None)
    as_list = _try_render(render, [_QUESTION | {"content": as_parts(_TEXT)}], None)
    return _TEXT in as_list and _TEXT not in as_text


def _try_render(render: Render, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
    """Renders a sample chat, or returns "" if the template refuses it."""
    try:
        return render(messages, tools)
    except InvalidRequestError:
        return ""


def _shows_tool_use(prompt: str) -> bool:
    return "sample_call" in prompt and "sample_result" in prompt


def _shows_both_system_messages(prompt: str) -> bool:
    return "sample_rule" in prompt and "sample_second_rule" in prompt
