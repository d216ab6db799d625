"""Gathers one request's tokens and text, and cuts them into results."""

from dataclasses import replace

from baton.messages import Task, Token
from baton.request import Request
from baton.response import FinishReason, Result
from orchestrator.requests.text import Detokenizer, StopStrings


class Answer:
    def __init__(self, request: Request, task: Task, detokenizer: Detokenizer | None) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._request, self._task, self._detokenizer = request, task, detokenizer
        self._stop_strings = StopStrings(request.stop)
        self._stop_reason: str | list[int] | None = None
        self._due_ids = list(task.prompt) if request.include_input_in_output else []
        self._due_text = ""

    def add(self, token: Token) -> None:
        self.token_ids.append(token.token_id)
        self._due_ids.append(token.token_id)
        self.finish_reason, self._stop_reason = token.finish_reason, token.stop_word
        if self._detokenizer is None:
            return
        text = self._detokenizer.push(token.token_id) if self._has_text(token) else ""
        if self.finish_reason:
            text += self._detokenizer.flush()
        text, stop_string = self._stop_strings.push(text, may_stop=len(self.token_ids) > self._task.sampling.min_tokens)
        self._due_text += text
        if stop_string and not self.finish_reason:
            self.finish_reason, self._stop_reason = FinishReason.STOP_WORDS, stop_string
        if self.finish_reason:
            self._due_text += self._stop_strings.flush()

    def cut_short(self, reason: FinishReason) -> None:
        """Text that was held back, because it might have become a stop string, is due after all."""
        self.finish_reason = reason
        self._due_text += self._stop_strings.flush()

    def take_result(self, ends_phase: bool) -> Result:
        result = Result(output_token_ids=[self._due_ids.copy()], text=self._due_text, is_final=ends_phase)
        if ends_phase or not self._request.return_all_generated_tokens:
            self._due_ids, self._due_text = [], ""
        if ends_phase:
            return replace(result, finish_reason=self.finish_reason, stop_reason=self._stop_reason)
        return result

    def _has_text(self, token: Token) -> bool:
        """End IDs and stop token IDs are signals, not text, even where the length limit was met first."""
        is_signal = token.token_id in self._task.end_ids or [token.token_id] in self._task.stop_words
        return not is_signal and token.token_id != self._request.pad_id
