"""The fallback for a chat template without tool support: writes tool use as message text."""

import json
from itertools import groupby
from typing import Any

from orchestrator.inputs.chat.messages import Content, Message, join_contents
from orchestrator.outputs.parsers.tool_formats import ToolCallFormat

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, in exactly this form:
{example}
The result will come back between <tool_response> and </tool_response>. \
If you need no function, just answer."""


def inline_tool_use(messages: list[Message], call_format: ToolCallFormat) -> list[Message]:
    """Rewrites earlier tool calls as the assistant's text, and their results as the user's.

    Some templates insist that roles alternate, so a run of results, with the user's messages beside
    them, becomes one turn.
    """
    plain = []
    for is_input, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if is_input and any(message["role"] == "tool" for message in run):
            content = join_contents([_input_text(message) for message in run], "\n")
            plain.append({"role": "user", "content": content})
        else:
            plain += [_inline_calls(message, call_format) for message in run]
    return plain


def add_tool_instructions(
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
    if role == "system":
        parts = [first["content"], instructions]
    else:
        parts = [instructions, first["content"]]
    return [first | {"content": join_contents(parts, "\n\n")}, *messages[1:]]


def _input_text(message: Message) -> Content:
    """Returns the content of a user's message, or a tool's result between tags."""
    content = message["content"]
    return f"<tool_response>\n{content}\n</tool_response>" if message["role"] == "tool" else content


def _inline_calls(message: Message, call_format: ToolCallFormat) -> Message:
    plain = dict(message)
    calls = [call_format.write(**call["function"]) for call in plain.pop("tool_calls", [])]
    if calls:
        text = call_format.separator.join(calls)
        plain["content"] = "\n".join(filter(None, [plain["content"], text]))
    return plain
