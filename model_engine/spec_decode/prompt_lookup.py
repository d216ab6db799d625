"""The n-gram (prompt lookup) proposer: drafts what followed the same tokens earlier in a sequence.

It is the counterpart of vLLM's NgramProposer.
"""

import operator
from bisect import bisect_right
from itertools import accumulate, cycle, islice, takewhile
from weakref import WeakKeyDictionary

from baton.config import SpeculativeConfig
from model_engine.request import Sequence
from model_engine.spec_decode.acceptance_rate import AcceptanceRate, WorkerAcceptanceRate
from model_engine.step_plan import DraftTree

_DEFAULT_NGRAM_SIZE = 8
# The prior acceptance rate of the token after a match, by the match's minimum length.
_PRIOR_RATES = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 5: 0.7, 7: 0.8, 10: 0.87, 16: 0.93}
_MATCH_LENGTHS = list(_PRIOR_RATES)


class _NgramMatch:
    """An earlier occurrence of one sequence's last `length` tokens, which stops before `end`.

    It updates the acceptance rates with every token, whether or not a step verified a draft of it.
    """

    def __init__(
        self,
        token_ids: list[int],
        max_matching_ngram_size: int,
        worker_rates: list[WorkerAcceptanceRate],
    ) -> None:
        # Each token is a character, because strings are quick to search.
        self._text = "".join(map(chr, token_ids))
        self._max_matching_ngram_size = max_matching_ngram_size
        self._rates = list(map(AcceptanceRate, worker_rates))
        self.end = 0
        self.length = 0
        self._search()

    def catch_up(self, token_ids: list[int]) -> None:
        """Reads the sequence's new tokens. Each extends the match, or starts a new search."""
        for character in map(chr, token_ids[len(self._text) :]):
            extends_match = self.length > 0 and self._text[self.end] == character
            if self.length:
                self.acceptance_after(self.length).record(extends_match)
            self._text += character
            if extends_match:
                self.end += 1
                self.length += 1
            else:
                self._search()

    def acceptance_after(self, match_length: int) -> AcceptanceRate:
        return self._rates[bisect_right(_MATCH_LENGTHS, match_length) - 1]

    def _search(self) -> None:
        """Finds the longest match, and the latest of those."""
        text = self._text
        self.end = len(text) - 1
        self.length = 0
        while self.length < self._max_matching_ngram_size:
            start = text.rfind(text[-self.length - 1 :], 0, self.end)
            if start < 0:
                break
            self.length += 1
            self.end = start + self.length


class PromptLookupProposer:
    """The Proposer for `decoding_type: NGram`."""

    def __init__(self, config: SpeculativeConfig, vocab_size: int) -> None:
        self._max_draft_len = config.resolved_max_draft_len
        self._vocab_size = vocab_size
        self._max_matching_ngram_size = config.max_matching_ngram_size or _DEFAULT_NGRAM_SIZE
        self._rates = list(map(WorkerAcceptanceRate, _PRIOR_RATES.values()))
        self._matches: WeakKeyDictionary[Sequence, _NgramMatch] = WeakKeyDictionary()

    def acceptance_probs(self, sequence: Sequence) -> list[float]:
        match = self._matches.get(sequence)
        if match is None:
            match = _NgramMatch(sequence.token_ids, self._max_matching_ngram_size, self._rates)
            self._matches[sequence] = match
        match.catch_up(sequence.token_ids)
        if not match.length:
            return []
        lengths = range(match.length, match.length + self._max_draft_len)
        rates = (match.acceptance_after(length).rate for length in lengths)
        return list(accumulate(rates, operator.mul))

    def propose(self, sequence: Sequence, max_drafts: int) -> DraftTree:
        """Returns the tokens after the match, and repeats them if they reach the sequence's end.

        It stops at a virtual token, which cannot be sampled.
        """
        start = self._matches[sequence].end
        looped = islice(cycle(sequence.token_ids[start : start + max_drafts]), max_drafts)
        return DraftTree.chain(list(takewhile(self._vocab_size.__gt__, looped)))
