"""Reads the part of an answer that may have tool calls."""

import json
import re
from typing import NamedTuple

from orchestrator.outputs.parsers.parsed_output import ParsedOutput
from orchestrator.outputs.parsers.scanner import EVERYTHING, SPACE, Reading, Scanner, Sink, discard
from orchestrator.outputs.parsers.tool_formats import ToolCallFormat

_IDLE_KEYS = ("type", "id")
_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')
_AFTER_CALL = re.compile(r"[\s;,}]*")  # separators, and a brace too many


class ToolCallRules(NamedTuple):
    format: ToolCallFormat
    names: frozenset[str]
    allows_several: bool
    # the answer is either whole calls, or text of a set form that may resemble one
    is_guided: bool = False


def read_text_and_calls(
    scanner: Scanner, findings: ParsedOutput, rules: ToolCallRules
) -> Reading[None]:
    """Reads to the answer's end."""
    read = _read_tagged if rules.format.opening_tag else _read_bare
    yield from read(scanner, findings, rules)
    if not findings.call_count:
        findings.text.keep_padding()


def _read_tagged(scanner: Scanner, findings: ParsedOutput, rules: ToolCallRules) -> Reading[None]:
    if rules.is_guided and not (yield from scanner.starts_with(rules.format.opening_tag)):
        yield from scanner.take_run(EVERYTHING, findings.text.add)
        return
    while True:
        call = _Call(scanner, findings, rules)
        if not (
            yield from scanner.take_through(rules.format.opening_tag, findings.text.add, call.hold)
        ):
            return
        if (yield from call.read()):
            yield from scanner.take(rules.format.closing_tag, discard)
            yield from scanner.take_run(SPACE, discard)


def _read_bare(scanner: Scanner, findings: ParsedOutput, rules: ToolCallRules) -> Reading[None]:
    yield from scanner.take_run(SPACE, findings.text.add)
    while True:
        call = _Call(scanner, findings, rules)
        yield from scanner.take(rules.format.optional_prefix, call.hold)
        if not (yield from call.read()):
            break
    yield from scanner.take_run(EVERYTHING, findings.text.add)


class _Call:
    """What may be a call. It is held back until it proves to be one, and is text if it does not."""

    def __init__(self, scanner: Scanner, findings: ParsedOutput, rules: ToolCallRules) -> None:
        self._scanner = scanner
        self._findings = findings
        self._rules = rules
        self._held: list[str] = []
        self._name: str | None = None
        self._has_arguments = False
        self._early_arguments: list[str] = []  # written before the name
        self._is_call = False
        self._is_wanted = rules.allows_several or not findings.call_count

    def hold(self, text: str) -> None:
        if not self._is_call:
            self._held.append(text)

    def read(self) -> Reading[bool]:
        """Whether it was a call. Reading stops at the first character that does not fit, and never goes back."""
        if self._rules.is_guided:
            yield from self._read_guided_object()
        elif (yield from self._read_object()) and self._name:
            self._begin()
            if not self._has_arguments:
                self._add_arguments("{}")
        if self._is_call:
            yield from self._scanner.take_run(_AFTER_CALL, discard)
        else:
            self._findings.text.add("".join(self._held))
        return self._is_call

    def _read_guided_object(self) -> Reading[None]:
        """Reads only what a call's grammar writes: its keys in its order, with no escapes. All else is guided text."""
        for sign in ("{", '"name"', ":"):
            if not (yield from self._take_sign(sign)):
                return
        literal = yield from self._read_literal()
        if not literal.endswith('"') or literal[1:-1] not in self._rules.names:
            return
        for sign in (",", f'"{self._rules.format.arguments_key}"', ":"):
            if not (yield from self._take_sign(sign)):
                return
        yield from self._scanner.take_run(SPACE, self.hold)
        if (yield from self._scanner.peek()) == "{":
            self._name = literal[1:-1]
            yield from self._read_arguments()
            yield from self._take_sign("}")

    def _read_object(self) -> Reading[bool]:
        if not (yield from self._take_sign("{")):
            return False
        while (yield from self._read_member()):
            if not (yield from self._take_sign(",")):
                return (yield from self._take_sign("}"))
        return False

    def _read_member(self) -> Reading[bool]:
        key = yield from self._read_string()
        if key is None or not (yield from self._take_sign(":")):
            return False
        yield from self._scanner.take_run(SPACE, self.hold)
        if key == "name" and not self._name:
            return (yield from self._read_name())
        call_format = self._rules.format
        is_arguments = key == call_format.arguments_key or key in call_format.other_arguments_keys
        if is_arguments and not self._has_arguments:
            return (yield from self._read_arguments())
        return (self._is_call or key in _IDLE_KEYS) and (
            yield from _take_value(self._scanner, self.hold)
        )

    def _read_name(self) -> Reading[bool]:
        name = yield from self._read_string()
        if name not in self._rules.names:
            return False
        self._name = name
        # with no tag, any JSON answer may have a name
        if self._rules.format.opening_tag or self._has_arguments:
            self._begin()
        return True

    def _read_arguments(self) -> Reading[bool]:
        if self._name:
            self._begin()
        if (yield from self._scanner.take("null", self.hold)):
            return True
        self._has_arguments = True
        if (yield from self._scanner.peek()) != '"':
            return (yield from _take_value(self._scanner, self._hold_arguments))
        text = yield from self._read_string()  # JSON within a string, as OpenAI's API has it
        if text is not None:
            self._add_arguments(text.encode(errors="backslashreplace").decode() or "{}")
        return text is not None

    def _read_string(self) -> Reading[str | None]:
        literal = yield from self._read_literal()
        try:
            return json.loads(literal, strict=False)
        except ValueError:
            return None

    def _read_literal(self) -> Reading[str]:
        """A JSON string as it is written, with its quotes. It is empty if none comes next."""
        yield from self._scanner.take_run(SPACE, self.hold)
        parts: list[str] = []
        yield from _take_string(self._scanner, parts.append)
        self.hold(literal := "".join(parts))
        return literal

    def _take_sign(self, sign: str) -> Reading[bool]:
        yield from self._scanner.take_run(SPACE, self.hold)
        return (yield from self._scanner.take(sign, self.hold))

    def _begin(self) -> None:
        if self._name and not self._is_call and self._is_wanted:
            self._findings.begin_call(self._name)
            self._findings.add_arguments("".join(self._early_arguments))
        self._is_call = True

    def _hold_arguments(self, text: str) -> None:
        self.hold(text)
        self._add_arguments(text)

    def _add_arguments(self, text: str) -> None:
        if not self._is_call:
            self._early_arguments.append(text)
        elif self._is_wanted:
            self._findings.add_arguments(text)


def _take_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Finds a JSON value's end by its brackets. A `<` outside a string is a tag that came before they were closed."""
    depth = 0
    while True:
        sign = yield from scanner.peek()
        if sign == '"':
            yield from _take_string(scanner, sink)
        elif sign in ("{", "[") or (depth and sign in ("}", "]")):
            depth += 1 if sign in "{[" else -1
            yield from scanner.take(sign, sink)
        elif sign in ("", "<"):
            return False
        else:
            yield from scanner.take_run(_BETWEEN_BRACKETS if depth else _SCALAR, sink)
        if not depth:
            return True


def _take_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    if not (yield from scanner.take('"', sink)):
        return
    while True:
        yield from scanner.take_run(_IN_STRING, sink)
        if not (yield from scanner.take("\\", sink)):
            break
        yield from scanner.take((yield from scanner.peek()), sink)
    yield from scanner.take('"', sink)
