"""The output processor of a beam search.

The best beams' earlier tokens can change at any step, so each result is a whole snapshot.
"""

from dataclasses import replace

from baton.messages import Token, TokenizedRequest
from baton.request import Request
from baton.response import Beam, FinishReason, Result
from orchestrator.dispatch.decoding_history import BeamHistory
from orchestrator.outputs.output_processor import OutputProcessor
from orchestrator.outputs.sequence_output import SequenceOutputFactory

# A snapshot's cost grows with its length, so the interval between a stream's snapshots grows by
# one step after every this many steps.
_STEPS_PER_INTERVAL = 64


class BeamOutputProcessor(OutputProcessor):
    """Makes snapshots of the best beams in a BeamHistory, detokenising each from its start."""

    _history: BeamHistory

    def __init__(
        self,
        request: Request,
        tokenized: TokenizedRequest,
        history: BeamHistory,
        new_sequence_output: SequenceOutputFactory,
    ) -> None:
        super().__init__(request, tokenized, history)
        self._new_sequence_output = new_sequence_output
        self._cut_short_by: FinishReason | None = None

    def add_token(self, token: Token) -> bool:
        raise AssertionError("a beam search reports whole steps, which go only to its history")

    def cut_short(self, reason: FinishReason) -> None:
        self._cut_short_by = reason

    def _take_results(self, ends_phase: bool) -> list[Result]:
        num_steps = self._history.num_steps
        interval = 1 + num_steps // _STEPS_PER_INTERVAL
        if not ends_phase and num_steps % interval:
            return []
        return [self._build_snapshot(ends_phase)]

    def _build_snapshot(self, ends_phase: bool) -> Result:
        history = self._history
        if paths := history.best_beams():
            scores = [path.score for path in paths]
            results = [self._build_beam_result(path.tokens(), ends_phase) for path in paths]
        else:  # it was cut short before its first step
            scores = [0.0] * history.num_returned
            results = [self._build_beam_result([], ends_phase)] * history.num_returned
        best = results[0]
        own_finish_reason = best.finish_reason if history.is_finished else None
        return replace(
            best,
            output_token_ids=[result.output_token_ids[0] for result in results],
            finish_reason=self._cut_short_by or own_finish_reason,
            stop_reason=best.stop_reason if history.is_finished else None,
            is_sequence_final=ends_phase,
            decoding_iterations=history.num_steps,
            beams=list(map(_build_beam, scores, results)),
            log_probs=[log_probs for result in results for log_probs in result.log_probs],
            cum_log_probs=[total for result in results for total in result.cum_log_probs],
            generation_logits=[logits for result in results for logits in result.generation_logits],
        )

    def _build_beam_result(self, tokens: list[Token], with_logits: bool) -> Result:
        """Builds one beam's result, as if it were the only sequence of a sampled request."""
        output = self._new_sequence_output(0)
        for token in tokens:
            output.add(token if with_logits or not token.logits else replace(token, logits=None))
        if self._cut_short_by and not output.finish_reason:
            output.end(self._cut_short_by)
        return output.take_result(is_last=True)


def _build_beam(score: float, result: Result) -> Beam:
    stop_word = result.stop_reason if isinstance(result.stop_reason, list) else None
    return Beam(
        text=result.text, score=score, finish_reason=result.finish_reason, stop_reason=stop_word
    )
