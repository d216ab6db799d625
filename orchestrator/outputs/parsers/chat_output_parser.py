"""The streaming parser for a chat's output: first its reasoning, then its text and tool calls.

`ChatTemplate.make_parser_factory` configures one for a request, and `SequenceOutput` pushes the
detokenised text into it. It does the work of vLLM's reasoning parser and tool parser.
"""

from orchestrator.outputs.parsers.parsed_output import ParsedDelta, ParsedOutput
from orchestrator.outputs.parsers.reasoning import ReasoningRules, read_reasoning
from orchestrator.outputs.parsers.scanner import EVERYTHING, Parser, Scanner
from orchestrator.outputs.parsers.tool_parser import ToolCallRules, read_text_and_calls


class ChatOutputParser:
    """The parser for one sequence's output.

    Its deltas add up to the same result however the text is cut into pushes.
    """

    def __init__(
        self,
        reasoning_rules: ReasoningRules | None,
        call_rules: ToolCallRules | None,
        call_id_seed: str,
    ) -> None:
        self._scanner = Scanner()
        self._output = ParsedOutput(call_id_seed)
        # A generator method would make a reference cycle, which only the garbage collector frees.
        self._parser = _read_output(self._scanner, self._output, reasoning_rules, call_rules)

    def push(self, text: str) -> ParsedDelta:
        """Parses more text, and returns whatever has become certain."""
        self._scanner.feed(text)
        next(self._parser, None)
        return self._output.take()

    def flush(self) -> ParsedDelta:
        """Ends the output, and returns what was held back."""
        self._scanner.end()
        return self.push("")


def _read_output(
    scanner: Scanner,
    output: ParsedOutput,
    reasoning_rules: ReasoningRules | None,
    call_rules: ToolCallRules | None,
) -> Parser[None]:
    if reasoning_rules:
        yield from read_reasoning(scanner, output, reasoning_rules)
    if call_rules:
        yield from read_text_and_calls(scanner, output, call_rules)
    else:
        yield from scanner.take_run(EVERYTHING, output.text.add)
        output.text.keep_padding()
