"""The tool parser: splits a chat's output into text and JSON tool calls, as it streams.

It serves every format in tool_formats.py. It forgives the usual mistakes of models, and streams a
call's arguments as they are written, without checking that they are valid JSON.
"""

import json
import re
from typing import NamedTuple

from orchestrator.outputs.parsers.parsed_output import ParsedOutput
from orchestrator.outputs.parsers.scanner import EVERYTHING, SPACE, Parser, Scanner, Sink, discard
from orchestrator.outputs.parsers.tool_formats import ToolCallFormat

_IGNORED_KEYS = ("type", "id")  # an object may have these and still be a call
_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')
_AFTER_CALL = re.compile(r"[\s;,}]*")  # separators, and a brace too many


class ToolCallRules(NamedTuple):
    """How one request's tool calls are parsed."""

    format: ToolCallFormat
    names: frozenset[str]  # of the functions that may be called
    allows_several: bool  # if not, calls after the first are parsed and dropped
    # With guided decoding, the output is either only calls, or guided text that may resemble one.
    is_guided: bool = False


def read_text_and_calls(
    scanner: Scanner, output: ParsedOutput, rules: ToolCallRules
) -> Parser[None]:
    """Reads text and tool calls up to the end of the output."""
    read = _read_tagged if rules.format.opening_tag else _read_untagged
    yield from read(scanner, output, rules)
    if not output.num_calls:
        output.text.keep_padding()


def _read_tagged(scanner: Scanner, output: ParsedOutput, rules: ToolCallRules) -> Parser[None]:
    """Reads text with calls between tags anywhere in it."""
    opening_tag = rules.format.opening_tag
    if rules.is_guided and not (yield from scanner.starts_with(opening_tag)):
        yield from scanner.take_run(EVERYTHING, output.text.add)
        return
    while True:
        call = _CallParser(scanner, output, rules)
        if not (yield from scanner.take_through(opening_tag, output.text.add, call.hold)):
            return
        if (yield from call.read()):
            yield from scanner.take(rules.format.closing_tag, discard)
            yield from scanner.take_run(SPACE, discard)


def _read_untagged(scanner: Scanner, output: ParsedOutput, rules: ToolCallRules) -> Parser[None]:
    """Reads any calls at the start of the output, and takes the rest as text."""
    yield from scanner.take_run(SPACE, output.text.add)
    while True:
        call = _CallParser(scanner, output, rules)
        yield from scanner.take(rules.format.optional_prefix, call.hold)
        if not (yield from call.read()):
            break
    yield from scanner.take_run(EVERYTHING, output.text.add)


class _CallParser:
    """The parser for one possible call.

    Its text is held back until it proves to be a call, and is released as text if it does not.
    """

    def __init__(self, scanner: Scanner, output: ParsedOutput, rules: ToolCallRules) -> None:
        self._scanner = scanner
        self._output = output
        self._rules = rules
        self._held: list[str] = []
        self._name: str | None = None
        self._has_arguments = False
        self._early_arguments: list[str] = []  # written before the name
        self._is_call = False
        self._is_wanted = rules.allows_several or not output.num_calls

    def hold(self, text: str) -> None:
        """Keeps consumed text, in case this turns out not to be a call."""
        if not self._is_call:
            self._held.append(text)

    def read(self) -> Parser[bool]:
        """Reads the JSON object that comes next, and returns whether it was a call.

        Reading stops at the first character that does not fit, and never backtracks.
        """
        if self._rules.is_guided:
            yield from self._read_guided_object()
        elif (yield from self._read_object()) and self._name:
            self._confirm_call()
            if not self._has_arguments:
                self._add_arguments("{}")
        if self._is_call:
            yield from self._scanner.take_run(_AFTER_CALL, discard)
        else:
            self._output.text.add("".join(self._held))
        return self._is_call

    def _read_guided_object(self) -> Parser[None]:
        """Reads a call only as its grammar writes it: with the keys in order, and no escapes.

        Anything else is guided text.
        """
        for symbol in ("{", '"name"', ":"):
            if not (yield from self._take_symbol(symbol)):
                return
        literal = yield from self._read_literal()
        if not literal.endswith('"') or literal[1:-1] not in self._rules.names:
            return
        for symbol in (",", f'"{self._rules.format.arguments_key}"', ":"):
            if not (yield from self._take_symbol(symbol)):
                return
        yield from self._scanner.take_run(SPACE, self.hold)
        if (yield from self._scanner.peek()) == "{":
            self._name = literal[1:-1]
            yield from self._read_arguments()
            yield from self._take_symbol("}")

    def _read_object(self) -> Parser[bool]:
        """Reads an object with its keys in any order. Returns whether it fits to its end."""
        if not (yield from self._take_symbol("{")):
            return False
        while (yield from self._read_member()):
            if not (yield from self._take_symbol(",")):
                return (yield from self._take_symbol("}"))
        return False

    def _read_member(self) -> Parser[bool]:
        """Reads one key and its value. Returns whether both fit a call."""
        key = yield from self._read_string()
        if key is None or not (yield from self._take_symbol(":")):
            return False
        yield from self._scanner.take_run(SPACE, self.hold)
        if key == "name" and not self._name:
            return (yield from self._read_name())
        call_format = self._rules.format
        is_arguments = key == call_format.arguments_key or key in call_format.other_arguments_keys
        if is_arguments and not self._has_arguments:
            return (yield from self._read_arguments())
        if self._is_call or key in _IGNORED_KEYS:
            return (yield from _take_value(self._scanner, self.hold))
        return False

    def _read_name(self) -> Parser[bool]:
        name = yield from self._read_string()
        if name not in self._rules.names:
            return False
        self._name = name
        # Without a tag, a name alone proves nothing, since any JSON output may have one.
        if self._rules.format.opening_tag or self._has_arguments:
            self._confirm_call()
        return True

    def _read_arguments(self) -> Parser[bool]:
        if self._name:
            self._confirm_call()
        if (yield from self._scanner.take("null", self.hold)):
            return True
        self._has_arguments = True
        if (yield from self._scanner.peek()) != '"':
            return (yield from _take_value(self._scanner, self._hold_arguments))
        text = yield from self._read_string()  # JSON within a string, as OpenAI's API has it
        if text is not None:
            self._add_arguments(text.encode(errors="backslashreplace").decode() or "{}")
        return text is not None

    def _read_string(self) -> Parser[str | None]:
        """Reads and decodes a JSON string. Returns None if no valid one comes next."""
        literal = yield from self._read_literal()
        try:
            return json.loads(literal, strict=False)
        except ValueError:
            return None

    def _read_literal(self) -> Parser[str]:
        """Reads a JSON string as it is written, with its quotes. Returns "" if none comes next."""
        yield from self._scanner.take_run(SPACE, self.hold)
        parts: list[str] = []
        yield from _take_string(self._scanner, parts.append)
        literal = "".join(parts)
        self.hold(literal)
        return literal

    def _take_symbol(self, symbol: str) -> Parser[bool]:
        """Consumes white space and then `symbol`. Returns whether the symbol was there."""
        yield from self._scanner.take_run(SPACE, self.hold)
        return (yield from self._scanner.take(symbol, self.hold))

    def _confirm_call(self) -> None:
        """Marks this as a call, and streams its name and early arguments if it is wanted."""
        if self._name and not self._is_call and self._is_wanted:
            self._output.begin_call(self._name)
            self._output.add_arguments("".join(self._early_arguments))
        self._is_call = True

    def _hold_arguments(self, text: str) -> None:
        self.hold(text)
        self._add_arguments(text)

    def _add_arguments(self, text: str) -> None:
        if not self._is_call:
            self._early_arguments.append(text)
        elif self._is_wanted:
            self._output.add_arguments(text)


def _take_value(scanner: Scanner, sink: Sink) -> Parser[bool]:
    """Consumes one JSON value, whose end is found by its brackets. Returns whether it is whole.

    A `<` outside a string is taken for a tag that came before the brackets were closed.
    """
    depth = 0
    while True:
        char = yield from scanner.peek()
        if char == '"':
            yield from _take_string(scanner, sink)
        elif char in ("{", "[") or (depth and char in ("}", "]")):
            depth += 1 if char in "{[" else -1
            yield from scanner.take(char, sink)
        elif char in ("", "<"):
            return False
        else:
            yield from scanner.take_run(_BETWEEN_BRACKETS if depth else _SCALAR, sink)
        if not depth:
            return True


def _take_string(scanner: Scanner, sink: Sink) -> Parser[None]:
    """Consumes a JSON string with its quotes, if one comes next."""
    if not (yield from scanner.take('"', sink)):
        return
    while True:
        yield from scanner.take_run(_IN_STRING, sink)
        if not (yield from scanner.take("\\", sink)):
            break
        escaped = yield from scanner.peek()
        yield from scanner.take(escaped, sink)
    yield from scanner.take('"', sink)
