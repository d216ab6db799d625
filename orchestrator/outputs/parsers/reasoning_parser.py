"""Sorts a chat's answer, as it arrives, into reasoning, text and tool calls."""

from orchestrator.outputs.parsers.parsed_output import ParsedDelta, ParsedOutput
from orchestrator.outputs.parsers.reasoning import ReasoningRules, read_reasoning
from orchestrator.outputs.parsers.scanner import EVERYTHING, Reading, Scanner
from orchestrator.outputs.parsers.tool_parser import ToolCallRules, read_text_and_calls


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
        yield from read_reasoning(scanner, findings, thoughts)
    if calls:
        yield from read_text_and_calls(scanner, findings, calls)
    else:
        yield from scanner.take_run(EVERYTHING, findings.text.add)
        findings.text.keep_padding()
