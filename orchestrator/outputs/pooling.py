"""The output processor of a request to an encoder-only model, such as for an embedding."""

from baton.messages import Token
from baton.response import FinishReason, Result
from orchestrator.outputs.copies import BLANK_RESULT, copy_with
from orchestrator.outputs.output_processor import OutputProcessor


class PoolingOutputProcessor(OutputProcessor):
    """Makes one result with no tokens, to which the base class attaches the embeddings.

    They arrive as the prompt's scores. The worker's one token only says that they are complete.
    """

    _finish_reason: FinishReason | None = None

    def add_token(self, token: Token) -> bool:
        self._finish_reason = token.finish_reason
        return False

    def cut_short(self, reason: FinishReason) -> None:
        self._finish_reason = reason

    def _take_results(self, ends_phase: bool) -> list[Result]:
        return [copy_with(BLANK_RESULT, is_sequence_final=True, finish_reason=self._finish_reason)]
