"""An answer of one or more sequences that are drawn independently."""

from baton.messages import Generate, RequestKey, Task, Token
from baton.response import FinishReason, Result
from orchestrator.answers.answer import Answer, NewTranscript


class SequencesAnswer(Answer[Token]):
    def __init__(self, task: Task, new_transcript: NewTranscript) -> None:
        super().__init__(task)
        self._sequences = list(map(new_transcript, range(task.width)))
        self._unclosed = dict(enumerate(self._sequences))  # whose end has been in no result
        self._with_news: set[int] = set()
        self._stopped: list[int] = []
        self._num_running = task.width

    def add(self, news: Token) -> bool:
        sequence = self._sequences[news.sequence_index]
        if sequence.finish_reason or news.position != len(sequence.token_ids):
            return False
        sequence.add(news)
        self._with_news.add(sequence.index)
        if news.position == 0:
            self.has_begun = len(self._with_news) == len(self._sequences)
        if sequence.finish_reason:
            self._num_running -= 1
            self.is_finished = not self._num_running
            if not news.finish_reason:
                self._stopped.append(sequence.index)
        return True

    def cut_short(self, reason: FinishReason) -> None:
        for sequence in self._sequences:
            if not sequence.finish_reason:
                sequence.end(reason)

    def continuation(self, key: RequestKey, source: str | None) -> Generate:
        outputs = [sequence.token_ids.copy() for sequence in self._sequences]
        finished = tuple(sequence.index for sequence in self._sequences if sequence.finish_reason)
        return Generate(key, self._task, outputs, source, finished)

    def count_tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence in self._sequences)

    def take_stopped(self) -> list[int]:
        stopped, self._stopped = self._stopped, []
        return stopped

    def _take_results(self, ends_phase: bool) -> list[Result]:
        results = []
        for index in list(self._unclosed) if ends_phase else sorted(self._with_news):
            sequence = self._sequences[index]
            results.append(sequence.take_result(is_last=ends_phase or sequence.finish_reason is not None))
            if sequence.finish_reason:
                del self._unclosed[index]
        self._with_news.clear()
        return results
