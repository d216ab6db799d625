"""The answer of an encoder-only model: its prompt's embeddings. The one token only says that they are complete."""

from baton.messages import Generate, RequestKey, Token
from baton.response import FinishReason, Result
from orchestrator.outputs.copies import BLANK_RESULT, copy_with
from orchestrator.outputs.output_processor import OutputProcessor


class PoolingOutputProcessor(OutputProcessor[Token]):
    _finish_reason: FinishReason | None = None

    def add(self, news: Token) -> bool:
        self.has_begun = self.is_finished = True
        self._finish_reason = news.finish_reason
        return True

    def cut_short(self, reason: FinishReason) -> None:
        self._finish_reason = reason

    def continuation(self, key: RequestKey, source: str | None) -> Generate:
        raise AssertionError("it ends with its context phase")

    def count_tokens(self) -> int:
        return 0

    def _take_results(self, ends_phase: bool) -> list[Result]:
        return [copy_with(BLANK_RESULT, is_sequence_final=True, finish_reason=self._finish_reason)]
