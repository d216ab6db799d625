"""Guesses that a sequence goes on as it did when it last ended in the same tokens."""

import operator
from bisect import bisect_right
from itertools import accumulate, cycle, islice, takewhile
from weakref import WeakKeyDictionary

from baton.config import SpeculativeConfig
from model_engine.request import Sequence
from model_engine.spec_decode.acceptance_rate import AcceptanceRate, WorkerAcceptanceRate
from model_engine.step_plan import DraftTree

_DEFAULT_NGRAM_SIZE = 8
# From a match of so many tokens on, the chance of the next one, until the worker has seen better.
_FIRST_CHANCES = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 5: 0.7, 7: 0.8, 10: 0.87, 16: 0.93}
_MATCH_LENGTHS = list(_FIRST_CHANCES)


class _Match:
    """Follows one sequence. It learns from every token, whether or not a step has checked its guess."""

    def __init__(
        self, token_ids: list[int], max_ngram_size: int, of_worker: list[WorkerAcceptanceRate]
    ) -> None:
        # a character for each token, because strings are quick to search
        self._text = "".join(map(chr, token_ids))
        self._max_ngram_size = max_ngram_size
        self._odds = list(map(AcceptanceRate, of_worker))
        self.end = self.length = 0
        self._search()

    def follow(self, token_ids: list[int]) -> None:
        for character in map(chr, token_ids[len(self._text) :]):
            goes_on = self.length > 0 and self._text[self.end] == character
            if self.length:
                self.odds_after(self.length).learn(goes_on)
            self._text += character
            if goes_on:
                self.end, self.length = self.end + 1, self.length + 1
            else:
                self._search()

    def odds_after(self, length: int) -> AcceptanceRate:
        return self._odds[bisect_right(_MATCH_LENGTHS, length) - 1]

    def _search(self) -> None:
        """For the latest of the longest."""
        text = self._text
        self.end = len(self._text) - 1
        self.length = 0
        while (
            self.length < self._max_ngram_size
            and (start := text.rfind(text[-self.length - 1 :], 0, self.end)) >= 0
        ):
            self.length += 1
            self.end = start + self.length


class PromptLookupProposer:
    def __init__(self, config: SpeculativeConfig, vocab_size: int) -> None:
        self._max_length = config.max_length
        self._vocab_size = vocab_size
        self._max_ngram_size = config.max_matching_ngram_size or _DEFAULT_NGRAM_SIZE
        self._odds = list(map(WorkerAcceptanceRate, _FIRST_CHANCES.values()))
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()

    def chances(self, sequence: Sequence) -> list[float]:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _Match(
                sequence.token_ids, self._max_ngram_size, self._odds
            )
        match.follow(sequence.token_ids)
        lengths = range(match.length, match.length + self._max_length) if match.length else ()
        return list(
            accumulate((match.odds_after(length).chance for length in lengths), operator.mul)
        )

    def guesses(self, sequence: Sequence, count: int) -> DraftTree:
        """A match that reaches the sequence's end is a loop. Virtual tokens cannot be drawn."""
        start = self._matches[sequence].end
        looped = islice(cycle(sequence.token_ids[start : start + count]), count)
        return DraftTree.chain(list(takewhile(self._vocab_size.__gt__, looped)))
