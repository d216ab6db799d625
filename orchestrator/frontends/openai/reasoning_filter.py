"""Keeps the tokens of a chat's reasoning out of its log-probs and token IDs, for `include_reasoning: false`."""

from collections.abc import Callable
from dataclasses import replace

from baton.response import LogProb, Result
from orchestrator.outputs.parsers.tool_formats import THINK_CLOSING

_CLOSING_TAG = THINK_CLOSING.encode()


class ReasoningFilter:
    """Filters the results of one sequence, in their order.

    A result does not say which of its tokens are reasoning. But reasoning can only begin an answer and ends with its
    closing tag, so tokens are held back until the first reasoning, text or call shows how this answer begins.
    """

    def __init__(self, token_bytes: Callable[[int], bytes | None]) -> None:
        self._token_bytes = token_bytes
        self._has_reasoning = False
        self._is_past_reasoning = False
        self._held_ids: list[int] = []
        self._held_log_probs: list[LogProb] = []

    def filter(self, result: Result) -> Result:
        """The result with no reasoning, and with only the token IDs and log-probs that may be shown by now."""
        if self._is_past_reasoning:
            return replace(result, reasoning="")
        self._held_ids += result.output_token_ids[0]
        self._held_log_probs += result.log_probs[0] if result.log_probs else []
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
        """How many of the held tokens are reasoning, its tags, or the white space that follows them."""
        if THINK_CLOSING in text and not self._has_reasoning:  # the tag was plain text
            return 0
        pieces = [self._token_bytes(token_id) or b"" for token_id in self._held_ids]
        tail = b""
        for index, piece in enumerate(pieces):
            tail = tail[-len(_CLOSING_TAG) :] + piece
            if _CLOSING_TAG in tail:
                count = index + 1
                while count < len(pieces) and pieces[count].isspace():
                    count += 1
                return count
        return len(pieces) if self._has_reasoning else 0
