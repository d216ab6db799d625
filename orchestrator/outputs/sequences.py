"""An answer of one or more sequences that are drawn independently."""

from baton.messages import Generate, RequestKey, Token, TokenizedRequest
from baton.response import FinishReason, Result
from orchestrator.outputs.output_processor import OutputProcessor, SequenceOutputFactory
from orchestrator.outputs.sequence_output import SequenceOutput


class SamplingOutputProcessor(OutputProcessor[Token]):
    def __init__(
        self, tokenized: TokenizedRequest, new_sequence_output: SequenceOutputFactory
    ) -> None:
        super().__init__(tokenized)
        self._sequences = list(map(new_sequence_output, range(tokenized.width)))
        self._unclosed = dict(enumerate(self._sequences))  # whose end has been in no result
        self._num_begun = 0
        self._num_running = tokenized.width

    def add(self, news: Token) -> bool:
        sequence = self._sequences[news.sequence_index]
        if sequence.finish_reason or news.position != len(sequence.token_ids):
            return False
        sequence.add(news)
        self._latest = news
        if news.position == 0:
            self._num_begun += 1
            self.has_begun = self._num_begun == len(self._sequences)
        if sequence.finish_reason:
            self._num_running -= 1
            self.is_finished = not self._num_running
            if not news.finish_reason:
                self.stopped.append(sequence.index)
        return True

    def cut_short(self, reason: FinishReason) -> None:
        for sequence in self._sequences:
            if not sequence.finish_reason:
                sequence.end(reason)

    def continuation(self, key: RequestKey, source: str | None) -> Generate:
        outputs = [sequence.token_ids.copy() for sequence in self._sequences]
        finished = tuple(sequence.index for sequence in self._sequences if sequence.finish_reason)
        return Generate(key, self._tokenized, outputs, source, finished)

    def count_tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence in self._sequences)

    def _take_results(self, ends_phase: bool) -> list[Result]:
        if ends_phase or self._latest.position == 0:
            return [self._take(sequence, ends_phase) for sequence in list(self._unclosed.values())]
        return [self._take(self._sequences[self._latest.sequence_index], ends_phase)]

    def _take(self, sequence: SequenceOutput, ends_phase: bool) -> Result:
        if sequence.finish_reason is None:
            return sequence.take_result(ends_phase)
        del self._unclosed[sequence.index]
        return sequence.take_result(is_last=True)
