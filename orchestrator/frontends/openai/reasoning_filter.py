"""Implements `include_reasoning: false`: hides a chat's reasoning, with its IDs and log-probs."""

from collections.abc import Callable
from dataclasses import replace

from baton.response import LogProb, Result
from orchestrator.outputs.parsers.reasoning import THINK_CLOSING

_CLOSING_TAG = THINK_CLOSING.encode()


class ReasoningFilter:
    """A filter over one sequence's results, which must pass through it in order.

    A result does not say which of its tokens are reasoning. But reasoning can only come at the
    start of the output, and it ends with its closing tag. So tokens are held back until the first
    text, tool call or finish reason shows that any reasoning is over.
    """

    def __init__(self, token_bytes: Callable[[int], bytes | None]) -> None:
        self._token_bytes = token_bytes
        self._has_reasoning = False
        self._is_past_reasoning = False
        self._held_ids: list[int] = []
        self._held_log_probs: list[LogProb] = []

    def filter(self, result: Result) -> Result:
        """Returns the result with no reasoning, and only the tokens that may be shown by now."""
        if self._is_past_reasoning:
            return replace(result, reasoning="")
        self._held_ids += result.output_token_ids[0]
        if result.log_probs:
            self._held_log_probs += result.log_probs[0]
        self._has_reasoning |= bool(result.reasoning)
        first_shown = len(self._held_ids)
        if result.text or result.tool_calls or result.finish_reason:
            self._is_past_reasoning = True
            first_shown = self._count_reasoning_tokens(result.text)
        return replace(
            result,
            reasoning="",
            output_token_ids=[self._held_ids[first_shown:]],
            log_probs=[self._held_log_probs[first_shown:]] if result.log_probs else [],
        )

    def _count_reasoning_tokens(self, text: str) -> int:
        """Counts the held tokens that are reasoning, its tags, or the white space after them."""
        if THINK_CLOSING in text and not self._has_reasoning:  # the tag was plain text
            return 0
        tokens = [self._token_bytes(token_id) or b"" for token_id in self._held_ids]
        tail = b""
        for index, token in enumerate(tokens):
            tail = tail[-len(_CLOSING_TAG) :] + token
            if _CLOSING_TAG in tail:
                count = index + 1
                while count < len(tokens) and tokens[count].isspace():
                    count += 1
                return count
        return len(tokens) if self._has_reasoning else 0
