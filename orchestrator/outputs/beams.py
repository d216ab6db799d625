"""The answer of a beam search. A beam's past can change at any step, so each result is a whole snapshot."""

from dataclasses import dataclass, replace

from baton.messages import BeamScores, BeamStep, Generate, RequestKey, Token, TokenizedRequest
from baton.response import Beam, FinishReason, Result
from orchestrator.outputs.output_processor import OutputProcessor, SequenceOutputFactory

# a snapshot's cost grows with its length, so after each so many steps they come less often
_STEPS_PER_GAP = 64


@dataclass(frozen=True, slots=True)
class _Path:
    """Beams share their beginnings."""

    before: "_Path | None"
    token: Token
    score: float

    def tokens(self) -> list[Token]:
        tokens = [self.token]
        path = self
        while path.before:
            path = path.before
            tokens.append(path.token)
        return tokens[::-1]


class BeamOutputProcessor(OutputProcessor[BeamStep]):
    def __init__(
        self,
        tokenized: TokenizedRequest,
        new_sequence_output: SequenceOutputFactory,
        num_returned: int,
    ) -> None:
        super().__init__(tokenized)
        self._new_sequence_output = new_sequence_output
        self._num_returned = num_returned
        self._live: list[_Path] = []
        self._finished: list[_Path] = []  # the best, best first
        self._num_steps = 0
        self._cut_short_by: FinishReason | None = None

    def add(self, news: BeamStep) -> bool:
        if news.position != self._num_steps:
            return False
        paths = [
            _Path(self._live[parent] if self._live else None, token, score)
            for parent, score, token in news.extensions
        ]
        self._live = (
            [] if news.is_last else [path for path in paths if not path.token.finish_reason]
        )
        self._finished += [path for path in paths if path.token.finish_reason]
        self._finished = sorted(self._finished, key=lambda path: -path.score)[
            : self._tokenized.width
        ]
        self._num_steps += 1
        self.has_begun = True
        self.is_finished = news.is_last
        return True

    def cut_short(self, reason: FinishReason) -> None:
        self._cut_short_by = reason

    def continuation(self, key: RequestKey, source: str | None) -> Generate:
        if not self.has_begun:
            return Generate(key, self._tokenized, [[]], source)
        outputs = [[token.token_id for token in path.tokens()] for path in self._live]
        scores = BeamScores(
            [path.score for path in self._live], [path.score for path in self._finished]
        )
        return Generate(key, self._tokenized, outputs, source, beam_scores=scores)

    def count_tokens(self) -> int:
        return sum(path.token.position + 1 for path in self._best())

    def _take_results(self, ends_phase: bool) -> list[Result]:
        if not ends_phase and self._num_steps % (1 + self._num_steps // _STEPS_PER_GAP):
            return []
        shown = [(path.score, self._result_of(path.tokens(), ends_phase)) for path in self._best()]
        shown = shown or [(0.0, self._result_of([], ends_phase))] * self._num_returned
        results = [result for _, result in shown]
        is_over = self.is_finished or self._cut_short_by
        snapshot = replace(
            results[0],
            output_token_ids=[result.output_token_ids[0] for result in results],
            finish_reason=(self._cut_short_by or results[0].finish_reason) if is_over else None,
            stop_reason=results[0].stop_reason if self.is_finished else None,
            is_sequence_final=ends_phase,
            decoding_iterations=self._num_steps,
            beams=[_beam(score, result) for score, result in shown],
            log_probs=[each for result in results for each in result.log_probs],
            cum_log_probs=[each for result in results for each in result.cum_log_probs],
            generation_logits=[each for result in results for each in result.generation_logits],
        )
        return [snapshot]

    def _best(self) -> list[_Path]:
        """A live beam is scored as if it ended here."""
        assert self._tokenized.beams
        penalty = self._tokenized.beams.length_penalty
        live = [replace(path, score=path.score / self._num_steps**penalty) for path in self._live]
        return sorted(self._finished + live, key=lambda path: -path.score)[: self._num_returned]

    def _result_of(self, tokens: list[Token], is_last: bool) -> Result:
        transcript = self._new_sequence_output(0)
        for token in tokens:
            transcript.add(token if is_last or not token.logits else replace(token, logits=None))
        if self._cut_short_by and not transcript.finish_reason:
            transcript.end(self._cut_short_by)
        return transcript.take_result(is_last=True)


def _beam(score: float, result: Result) -> Beam:
    stop_word = result.stop_reason if isinstance(result.stop_reason, list) else None
    return Beam(
        text=result.text, score=score, finish_reason=result.finish_reason, stop_reason=stop_word
    )
