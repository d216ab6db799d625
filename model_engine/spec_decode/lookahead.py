"""Lookahead decoding (Fu et al., 2024): each step also refines a window of later tokens, by Jacobi iteration.

The window's columns are n-grams that the model itself finds likely. Those that begin with the sequence's last token
are the guesses, as are such n-grams of the prompt and the answer.
"""

from collections import defaultdict
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from baton.config import SpeculativeConfig
from model_engine.request import Sequence
from model_engine.spec_decode.acceptance_rate import AcceptanceRate, WorkerAcceptanceRate, standing
from model_engine.step_plan import DraftTree, Outcome, Path, SampledToken

_DEFAULT_SIZE = 4  # of the window, an n-gram and the verification set
_FIRST_GAIN = 0.6  # tokens a step
_FIRST_NGRAM_CHANCE = 0.25  # of each token of the newest n-gram, given those before it
_PROMPT_TOKENS = 2048  # the latest, whose n-grams are known from the start


class _Window:
    """Of one sequence. Column j has guesses at the tokens from j places after its last one."""

    def __init__(
        self,
        seeds: list[int],
        width: int,
        ngram_size: int,
        set_size: int,
        odds: list[WorkerAcceptanceRate],
    ) -> None:
        tokens = cycle(seeds)
        self.columns = [list(islice(tokens, ngram_size - 1)) for _ in range(width)]
        # by first token, the newest last
        self.ngrams: defaultdict[int, dict[Path, None]] = defaultdict(dict)
        self.odds, self.ngram_odds = map(AcceptanceRate, odds)
        self.tree = DraftTree()
        self.num_followed = 0
        self.probed: list[int] = []  # the column of each of the tree's probes
        self._set_size = set_size

    def keep(self, ngram: list[int]) -> None:
        known = self.ngrams[ngram[0]]
        rest = tuple(ngram[1:])
        known.pop(rest, None)
        known[rest] = None
        if len(known) > self._set_size:
            del known[next(iter(known))]

    def path_of(self, column: int) -> Path:
        """The columns' first tokens form one branch, whose root is the sequence's last token."""
        return (*(each[0] for each in self.columns[1 : column + 1]), *self.columns[column][1:])


class LookaheadProposer:
    def __init__(self, config: SpeculativeConfig, vocab_size: int) -> None:
        sizes = config.max_window_size, config.max_ngram_size, config.max_verification_set_size
        self._width, self._ngram_size, self._set_size = (size or _DEFAULT_SIZE for size in sizes)
        self._max_length = min(
            config.max_length, (self._width + self._set_size) * (self._ngram_size - 1)
        )
        self._vocab_size = vocab_size
        self._odds = [
            WorkerAcceptanceRate(_FIRST_GAIN / self._max_length),
            WorkerAcceptanceRate(_FIRST_NGRAM_CHANCE),
        ]
        self._windows: WeakKeyDictionary[Sequence, _Window] = WeakKeyDictionary()

    def chances(self, sequence: Sequence) -> list[float]:
        """The newest n-gram has its own. The rest are alike, since the window pays only in later steps."""
        window = self._follow(sequence)
        num_own = self._ngram_size - 1 if window.ngrams.get(sequence.token_ids[-1]) else 0
        own = (
            window.ngram_odds.chance ** (at + 1) if at < num_own else 0.0
            for at in range(self._max_length)
        )
        return [max(each, window.odds.chance) for each in own]

    def guesses(self, sequence: Sequence, count: int) -> DraftTree:
        """Where not all fit, n-grams and columns take turns."""
        window = self._windows[sequence]
        paths = dict[Path, None]()

        def add(path: Path) -> bool:
            new = [each for each in DraftTree.chain(path).paths if each not in paths]
            paths.update(dict.fromkeys(new[: (room := count - len(paths))]))
            return len(new) <= room

        window.columns[0][0] = sequence.token_ids[-1]
        window.probed = []
        ngrams = list(reversed(window.ngrams[sequence.token_ids[-1]]))
        for turn in range(max(len(ngrams), self._width)):
            if turn < len(ngrams):
                add(ngrams[turn])
            if turn < self._width and add(window.path_of(turn)):
                window.probed.append(turn)
        window.tree = DraftTree(list(paths), list(map(window.path_of, window.probed)))
        return window.tree

    def hear(self, sequence: Sequence, probe: int, outcome: Outcome) -> None:
        if not isinstance(
            token_id := outcome.token_id if isinstance(outcome, SampledToken) else outcome, int
        ):
            return
        window = self._windows[sequence]
        for at, path in zip(window.probed, window.tree.probes, strict=True):
            if path == window.tree.probes[probe]:
                window.keep(ngram := [*window.columns[at], token_id])
                window.columns[at] = ngram[1:]

    def _follow(self, sequence: Sequence) -> _Window:
        token_ids = sequence.token_ids
        size = self._ngram_size
        if (window := self._windows.get(sequence)) is None:
            seeds = [each for each in token_ids[-self._max_length :] if each < self._vocab_size]
            window = self._windows[sequence] = _Window(
                seeds or [0], self._width, size, self._set_size, self._odds
            )
        if not (new := token_ids[window.num_followed :]):
            return window
        if window.tree.paths:
            window.odds.learn(sum(standing(window.tree, new)) / len(window.tree.paths))
        else:
            window.odds.rest()
        for end in range(
            max(size, len(token_ids) - min(len(new), _PROMPT_TOKENS) + 1), len(token_ids) + 1
        ):
            # whether or not it was tried
            if window.num_followed and (known := window.ngrams.get(token_ids[end - 2])):
                window.ngram_odds.learn(next(reversed(known))[0] == token_ids[end - 1])
            # virtual tokens cannot be drawn
            if max(ngram := token_ids[end - size : end]) < self._vocab_size:
                window.keep(ngram)
        window.num_followed = len(token_ids)
        window.tree = DraftTree()
        return window
