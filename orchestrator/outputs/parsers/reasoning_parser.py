"""Sorts a chat's answer, as it arrives, into reasoning, text and tool calls."""

import re
from typing import NamedTuple

from orchestrator.outputs.parsers.parsed_output import ParsedDelta, ParsedOutput
from orchestrator.outputs.parsers.scanner import EVERYTHING, SPACE, Reading, Scanner, discard
from orchestrator.outputs.parsers.tool_formats import THINK_CLOSING, THINK_OPENING
from orchestrator.outputs.parsers.tool_parser import ToolCallRules, read_text_and_calls

_NEWLINES = re.compile(r"\n*")


class ReasoningRules(NamedTuple):
    is_open: bool  # the prompt has written the opening tag
    is_separate: bool  # otherwise thoughts stay in the text, with their tags


class ChatOutputParser:
    """Reads one sequence. What it says in all does not depend on how the text is cut into pushes."""

    def __init__(
        self, thoughts: ReasoningRules | None, calls: ToolCallRules | None, call_id_seed: str
    ) -> None:
        self._scanner = Scanner()
        self._findings = ParsedOutput(call_id_seed)
        # Not a method: that would be a reference cycle, which only the garbage collector frees.
        self._reading = _read_answer(self._scanner, self._findings, thoughts, calls)

    def push(self, text: str) -> ParsedDelta:
        """What is new and certain."""
        self._scanner.feed(text)
        next(self._reading, None)
        return self._findings.take()

    def flush(self) -> ParsedDelta:
        """Ends the answer, and gives what was held back."""
        self._scanner.end()
        return self.push("")


def _read_answer(
    scanner: Scanner,
    findings: ParsedOutput,
    thoughts: ReasoningRules | None,
    calls: ToolCallRules | None,
) -> Reading[None]:
    if thoughts:
        yield from _read_thoughts(scanner, findings, thoughts)
    if calls:
        yield from read_text_and_calls(scanner, findings, calls)
    else:
        yield from scanner.take_run(EVERYTHING, findings.text.add)
        findings.text.keep_padding()


def _read_thoughts(
    scanner: Scanner, findings: ParsedOutput, rules: ReasoningRules
) -> Reading[None]:
    thoughts = findings.reasoning.add if rules.is_separate else findings.text.add
    markup = discard if rules.is_separate else findings.text.add
    if rules.is_open:
        yield from scanner.take_run(_NEWLINES, markup)
        yield from scanner.take(THINK_OPENING, markup)  # some models write it again
    else:
        space: list[str] = []
        yield from scanner.take_run(SPACE, space.append)
        if not (yield from scanner.take(THINK_OPENING, discard)):
            findings.text.add("".join(space))
            return
        markup("".join(space) + THINK_OPENING)
    yield from scanner.take_run(_NEWLINES, markup)
    yield from scanner.take_through(THINK_CLOSING, thoughts, markup)
    yield from scanner.take_run(SPACE, markup)
