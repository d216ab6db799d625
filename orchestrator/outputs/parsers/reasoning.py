"""The reasoning parser: finds the `<think>...</think>` block that may begin a chat's output."""

import re
from typing import NamedTuple

from orchestrator.outputs.parsers.parsed_output import ParsedOutput
from orchestrator.outputs.parsers.scanner import SPACE, Parser, Scanner, discard

THINK_OPENING = "<think>"
THINK_CLOSING = "</think>"

_NEWLINES = re.compile(r"\n*")


class ReasoningRules(NamedTuple):
    """How one request's reasoning is parsed."""

    is_open: bool  # whether the prompt has already written the opening tag
    is_separate: bool  # if not, the reasoning stays in the text, with its tags


def read_reasoning(scanner: Scanner, output: ParsedOutput, rules: ReasoningRules) -> Parser[None]:
    """Reads the reasoning block, if the output begins with one, and the white space after it."""
    add_reasoning = output.reasoning.add if rules.is_separate else output.text.add
    add_markup = discard if rules.is_separate else output.text.add
    if rules.is_open:
        yield from scanner.take_run(_NEWLINES, add_markup)
        yield from scanner.take(THINK_OPENING, add_markup)  # some models write the tag again
    else:
        space: list[str] = []
        yield from scanner.take_run(SPACE, space.append)
        if not (yield from scanner.take(THINK_OPENING, discard)):
            output.text.add("".join(space))
            return
        add_markup("".join(space) + THINK_OPENING)
    yield from scanner.take_run(_NEWLINES, add_markup)
    yield from scanner.take_through(THINK_CLOSING, add_reasoning, add_markup)
    yield from scanner.take_run(SPACE, add_markup)
