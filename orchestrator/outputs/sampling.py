"""The output processor of an ordinary request: one or more independently sampled sequences."""

from baton.messages import Token, TokenizedRequest
from baton.request import Request
from baton.response import FinishReason, Result
from orchestrator.dispatch.decoding_history import SamplingHistory
from orchestrator.outputs.output_processor import OutputProcessor
from orchestrator.outputs.sequence_output import SequenceOutput, SequenceOutputFactory


class SamplingOutputProcessor(OutputProcessor):
    """Passes each token to its sequence's SequenceOutput. A Result is about one sequence."""

    def __init__(
        self,
        request: Request,
        tokenized: TokenizedRequest,
        history: SamplingHistory,
        new_sequence_output: SequenceOutputFactory,
    ) -> None:
        super().__init__(request, tokenized, history)
        self._sequences = [new_sequence_output(index) for index in range(tokenized.num_sequences)]
        # These are the sequences whose finish reason has not yet been in a result.
        self._open_sequences = dict(enumerate(self._sequences))

    def add_token(self, token: Token) -> bool:
        sequence = self._sequences[token.sequence_index]
        sequence.add(token)
        self._latest_token = token
        return sequence.finish_reason is not None and token.finish_reason is None

    def cut_short(self, reason: FinishReason) -> None:
        for sequence in self._sequences:
            if not sequence.finish_reason:
                sequence.end(reason)

    def _take_results(self, ends_phase: bool) -> list[Result]:
        # The first tokens of all sequences are due together. After them, one sequence has changed.
        if ends_phase or self._latest_token.position == 0:
            due = list(self._open_sequences.values())
            return [self._take_result(sequence, ends_phase) for sequence in due]
        sequence = self._sequences[self._latest_token.sequence_index]
        return [self._take_result(sequence, ends_phase)]

    def _take_result(self, sequence: SequenceOutput, ends_phase: bool) -> Result:
        if sequence.finish_reason is None:
            return sequence.take_result(is_last=ends_phase)
        del self._open_sequences[sequence.index]
        return sequence.take_result(is_last=True)
