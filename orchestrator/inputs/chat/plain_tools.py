"""Tools, calls and results as plain message text, for a chat template that has no place for them."""

import json
from itertools import groupby
from typing import Any

from orchestrator.inputs.chat.messages import Content, Message, joined
from orchestrator.outputs.parsers.tool_formats import ToolCallFormat

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, in exactly this form:
{example}
The result will come back between <tool_response> and </tool_response>. If you need no function, just answer."""


def with_plain_tool_use(messages: list[Message], call_format: ToolCallFormat) -> list[Message]:
    """Results become the user's words. Some templates insist that roles alternate, so a run of them is one turn."""
    plain = []
    for is_input, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if is_input and any(message["role"] == "tool" for message in run):
            plain.append({"role": "user", "content": joined(list(map(_input_text, run)), "\n")})
        else:
            plain += [_with_plain_calls(message, call_format) for message in run]
    return plain


def with_instructions(
    messages: list[Message], tools: list[dict[str, Any]], call_format: ToolCallFormat, role: str
) -> list[Message]:
    """Describes the tools in the first message if that has `role`, and otherwise in a new one."""
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=call_format.write("function_name", {"argument_name": "value"}),
    )
    if not messages or messages[0]["role"] != role:
        return [{"role": role, "content": instructions}, *messages]
    first = messages[0]
    parts = (
        [first["content"], instructions] if role == "system" else [instructions, first["content"]]
    )
    return [first | {"content": joined(parts, "\n\n")}, *messages[1:]]


def _input_text(message: Message) -> Content:
    content = message["content"]
    return f"<tool_response>\n{content}\n</tool_response>" if message["role"] == "tool" else content


def _with_plain_calls(message: Message, call_format: ToolCallFormat) -> Message:
    plain = dict(message)
    if calls := [call_format.write(**call["function"]) for call in plain.pop("tool_calls", [])]:
        plain["content"] = "\n".join(
            filter(None, [plain["content"], call_format.separator.join(calls)])
        )
    return plain
