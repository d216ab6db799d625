"""All that is known of a request's answer. With its task, that is enough for any worker to go on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

from baton.messages import BeamStep, Generate, PromptScores, RequestKey, Token, TokenizedRequest
from baton.response import FinishReason, Logits, Result
from orchestrator.outputs.copies import copy_with
from orchestrator.outputs.sequence_output import SequenceOutput

SequenceOutputFactory = Callable[[int], SequenceOutput]  # from a sequence's index
News = TypeVar("News", Token, BeamStep)


class OutputProcessor(ABC, Generic[News]):
    def __init__(self, tokenized: TokenizedRequest) -> None:
        self.has_begun = False  # every sequence has its first token; those all come in one report
        self.is_finished = False
        # the sequences that a stop string has ended, of which workers know nothing
        self.stopped: list[int] = []
        self._tokenized = tokenized
        self._prompt_scores: list[PromptScores] = []

    def add_prompt_scores(self, scores: PromptScores) -> None:
        if not self.has_begun:
            self._prompt_scores = [*self._prompt_scores, scores] if scores.start else [scores]

    def take_results(self, ends_phase: bool) -> list[Result]:
        """At least one if it `ends_phase`. A stream calls it after each `add`, once the answer has begun."""
        results = self._take_results(ends_phase)
        # a prompt that was cut short gives none
        if self._prompt_scores and results and self.has_begun:
            results[0] = self._with_prompt_scores(results[0])
        return results

    def _with_prompt_scores(self, result: Result) -> Result:
        chunks = self._prompt_scores
        self._prompt_scores = []
        data = b"".join(chunk.logits for chunk in chunks)
        encoded = [chunk.embeddings for chunk in chunks if chunk.embeddings]
        return copy_with(
            result,
            embeddings=replace(encoded[0], data=b"".join(each.data for each in encoded))
            if encoded
            else None,
            prompt_log_probs=[each for chunk in chunks for each in chunk.log_probs],
            context_logits=Logits(
                vocab_size=len(data) // 4 // len(self._tokenized.prompt), data=data
            )
            if data
            else None,
        )

    @abstractmethod
    def add(self, news: News) -> bool:
        """False if it is no news after all."""

    @abstractmethod
    def cut_short(self, reason: FinishReason) -> None: ...

    @abstractmethod
    def continuation(self, key: RequestKey, source: str | None) -> Generate: ...

    @abstractmethod
    def count_tokens(self) -> int: ...

    @abstractmethod
    def _take_results(self, ends_phase: bool) -> list[Result]: ...
