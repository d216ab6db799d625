"""The formats in which models write tool calls. vLLM has a tool parser for each instead.

To add a JSON-style format, in which a call is `{"name": ..., "<arguments key>": {...}}`, with or
without tags around it:

1. Add a `ToolCallFormat` to `TOOL_CALL_FORMATS` below.
2. Add its name to the `tool_call_format` Literal in baton/config.py, and to docs/how-to/tools.md.

Detection from the chat template, the prompt, the grammar and the parser all follow from the entry.

A format that is not JSON (Python calls, XML parameters), or that wraps its calls in an array, needs
code too: its own `write` and `is_written_in` here, a parser for `read_text_and_calls` in
tool_parser.py to choose, and its Lark rules in orchestrator/inputs/chat/tool_grammar.py.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.outputs.parsers.reasoning import THINK_CLOSING, THINK_OPENING


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """One model family's way to write a tool call as a JSON object.

    Give both tags or neither. A call between tags may stand anywhere in the output. Untagged calls
    must begin the output, or directly follow its reasoning.
    """

    arguments_key: str
    other_arguments_keys: tuple[str, ...] = ()  # parsed too, since models mix the keys up
    separator: str  # between two calls
    opening_tag: str = ""
    closing_tag: str = ""
    optional_prefix: str = ""  # a token that the model may write before an untagged call
    one_call_per_message: bool = False  # whether its chat templates refuse a message with several

    def head(self, name: str) -> str:
        """Returns the start of a call's JSON object, up to the value of its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: Any) -> str:
        """Writes a whole call as the model would, with its tags."""
        call = self.head(name) + json.dumps(arguments, ensure_ascii=False) + "}"
        return f"{self.opening_tag}\n{call}\n{self.closing_tag}" if self.opening_tag else call

    def is_written_in(self, prompt: str, name: str) -> bool:
        """Returns whether a rendered chat has a call of the function `name` in this format."""
        start = rf'\{{\s*"name":\s*"{re.escape(name)}"'
        if self.opening_tag:
            pattern = rf"{re.escape(self.opening_tag)}\s*{start}"
        else:
            pattern = rf'{start},\s*"{re.escape(self.arguments_key)}"'
        return re.search(pattern, prompt) is not None


# The keys are the values of the `tool_call_format` setting, besides "auto".
TOOL_CALL_FORMATS = {
    "hermes": ToolCallFormat(
        arguments_key="arguments",
        other_arguments_keys=("parameters",),
        separator="\n",
        opening_tag="<tool_call>",
        closing_tag="</tool_call>",
    ),
    "llama3": ToolCallFormat(
        arguments_key="parameters",
        other_arguments_keys=("arguments",),
        separator="; ",
        optional_prefix="<|python_tag|>",
        one_call_per_message=True,
    ),
}
# This format is used if the setting is "auto" and the chat template writes none of the above.
FALLBACK_TOOL_CALL_FORMAT = TOOL_CALL_FORMATS["hermes"]

# The parsers look for these tags, so the detokeniser keeps them even if they are special tokens.
# An optional prefix is not among them, since nothing is lost where it is dropped.
OUTPUT_TAGS = frozenset({THINK_OPENING, THINK_CLOSING}).union(
    tag
    for call_format in TOOL_CALL_FORMATS.values()
    for tag in (call_format.opening_tag, call_format.closing_tag)
    if tag
)


def detect_tool_call_format(prompt: str, name: str) -> ToolCallFormat | None:
    """Returns the first format in which a rendered chat has a call of the function `name`.

    Formats with tags are tried first, because the text between tags can pass for an untagged call.
    """
    formats = sorted(TOOL_CALL_FORMATS.values(), key=lambda form: not form.opening_tag)
    return next((form for form in formats if form.is_written_in(prompt, name)), None)
