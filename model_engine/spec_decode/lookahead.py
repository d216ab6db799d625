"""The lookahead decoding proposer (Fu et al., 2024), which needs no draft model.

Each step also refines a window of later tokens, by Jacobi iteration. The window's columns are
n-grams that the model itself finds likely. Those that begin with the sequence's last token become
draft tokens, as do such n-grams from the prompt and the output.
"""

from collections import defaultdict
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from baton.config import SpeculativeConfig
from model_engine.request import Sequence
from model_engine.spec_decode.acceptance_rate import (
    AcceptanceRate,
    WorkerAcceptanceRate,
    match_tree,
)
from model_engine.step_plan import DraftPath, DraftTree, Outcome, SampledToken

_DEFAULT_SIZE = 4  # of the window, an n-gram and the verification set
_PRIOR_ACCEPTED_PER_STEP = 0.6  # tokens
_PRIOR_NGRAM_RATE = 0.25  # of each token of the newest n-gram, given those before it
_MAX_PROMPT_TOKENS = 2048  # the n-gram pool starts from this many of the latest tokens


class _LookaheadState:
    """One sequence's lookahead window and n-gram pool."""

    def __init__(
        self,
        columns: list[list[int]],
        max_verification_set_size: int,
        tree_rate: WorkerAcceptanceRate,
        ngram_rate: WorkerAcceptanceRate,
    ) -> None:
        # Column j predicts the tokens that start j positions after the sequence's last.
        self.columns = columns
        # For each first token, the pool has the rests of its n-grams, the newest last.
        self.ngrams: defaultdict[int, dict[DraftPath, None]] = defaultdict(dict)
        self.tree_acceptance = AcceptanceRate(tree_rate)  # of any node of a tree
        self.ngram_acceptance = AcceptanceRate(ngram_rate)  # of the newest n-gram's next token
        self.tree = DraftTree()
        self.probed_columns: list[int] = []  # one for each of the tree's probes
        self.num_synced = 0  # the sequence's tokens that have been read
        self._max_verification_set_size = max_verification_set_size

    def add_ngram(self, ngram: list[int]) -> None:
        """Makes an n-gram the newest with its first token, and drops the oldest of too many."""
        known = self.ngrams[ngram[0]]
        rest = tuple(ngram[1:])
        known.pop(rest, None)
        known[rest] = None
        if len(known) > self._max_verification_set_size:
            del known[next(iter(known))]

    def column_path(self, index: int) -> DraftPath:
        """Returns the path in the draft tree that ends with a column's last token.

        The columns' first tokens form one branch, whose root is the sequence's last token.
        """
        first_tokens = (column[0] for column in self.columns[1 : index + 1])
        return (*first_tokens, *self.columns[index][1:])


class LookaheadProposer:
    """The ProbingProposer for `decoding_type: Lookahead`."""

    def __init__(self, config: SpeculativeConfig, vocab_size: int) -> None:
        self._max_window_size = config.max_window_size or _DEFAULT_SIZE
        self._max_ngram_size = config.max_ngram_size or _DEFAULT_SIZE
        self._max_verification_set_size = config.max_verification_set_size or _DEFAULT_SIZE
        max_paths = self._max_window_size + self._max_verification_set_size
        self._max_draft_len = min(
            config.resolved_max_draft_len, max_paths * (self._max_ngram_size - 1)
        )
        self._vocab_size = vocab_size
        self._tree_rate = WorkerAcceptanceRate(_PRIOR_ACCEPTED_PER_STEP / self._max_draft_len)
        self._ngram_rate = WorkerAcceptanceRate(_PRIOR_NGRAM_RATE)
        self._states: WeakKeyDictionary[Sequence, _LookaheadState] = WeakKeyDictionary()

    def acceptance_probs(self, sequence: Sequence) -> list[float]:
        """Gives the newest n-gram's tokens estimates of their own, and all other nodes the same.

        The window's nodes count too, although they pay off only in later steps.
        """
        state = self._sync(sequence)
        probs = [state.tree_acceptance.rate] * self._max_draft_len
        if state.ngrams.get(sequence.token_ids[-1]):
            for depth in range(min(self._max_ngram_size - 1, self._max_draft_len)):
                probs[depth] = max(state.ngram_acceptance.rate ** (depth + 1), probs[depth])
        return probs

    def propose(self, sequence: Sequence, max_drafts: int) -> DraftTree:
        """Builds a tree of the n-grams and the columns, which take turns in case not all fit."""
        state = self._states[sequence]
        paths: dict[DraftPath, None] = {}

        def add_branch(leaf: DraftPath) -> bool:
            """Adds the nodes down to `leaf`, and returns whether they all fit."""
            new_paths = [path for path in DraftTree.chain(leaf).paths if path not in paths]
            num_free = max_drafts - len(paths)
            paths.update(dict.fromkeys(new_paths[:num_free]))
            return len(new_paths) <= num_free

        state.columns[0][0] = sequence.token_ids[-1]
        state.probed_columns = []
        ngrams = list(reversed(state.ngrams[sequence.token_ids[-1]]))
        for turn in range(max(len(ngrams), self._max_window_size)):
            if turn < len(ngrams):
                add_branch(ngrams[turn])
            if turn < self._max_window_size and add_branch(state.column_path(turn)):
                state.probed_columns.append(turn)
        state.tree = DraftTree(list(paths), list(map(state.column_path, state.probed_columns)))
        return state.tree

    def on_probe_result(self, sequence: Sequence, probe_index: int, outcome: Outcome) -> None:
        """Completes a column's n-gram with the sampled token, and shifts the column on by one."""
        token_id = outcome.token_id if isinstance(outcome, SampledToken) else outcome
        if not isinstance(token_id, int):
            return
        state = self._states[sequence]
        probes = state.tree.probes
        for column, path in zip(state.probed_columns, probes, strict=True):
            if path == probes[probe_index]:  # several columns can have the same path
                ngram = [*state.columns[column], token_id]
                state.add_ngram(ngram)
                state.columns[column] = ngram[1:]

    def _sync(self, sequence: Sequence) -> _LookaheadState:
        """Reads the sequence's new tokens into the acceptance rates and the n-gram pool."""
        token_ids = sequence.token_ids
        state = self._states.get(sequence)
        if state is None:
            state = self._new_state(token_ids)
            self._states[sequence] = state
        new_ids = token_ids[state.num_synced :]
        if not new_ids:
            return state
        if state.tree.paths:
            num_accepted = sum(match_tree(state.tree, new_ids))
            state.tree_acceptance.record(num_accepted / len(state.tree.paths))
        else:
            state.tree_acceptance.decay()
        size = self._max_ngram_size
        num_to_read = min(len(new_ids), _MAX_PROMPT_TOKENS)
        for end in range(max(size, len(token_ids) - num_to_read + 1), len(token_ids) + 1):
            known = state.ngrams.get(token_ids[end - 2])
            if known and state.num_synced:
                # The newest n-gram is scored whether or not it was proposed.
                newest = next(reversed(known))
                state.ngram_acceptance.record(newest[0] == token_ids[end - 1])
            ngram = token_ids[end - size : end]
            if max(ngram) < self._vocab_size:  # a virtual token cannot be sampled
                state.add_ngram(ngram)
        state.num_synced = len(token_ids)
        state.tree = DraftTree()
        return state

    def _new_state(self, token_ids: list[int]) -> _LookaheadState:
        """Builds a window that is filled with the sequence's latest tokens."""
        latest = token_ids[-self._max_draft_len :]
        seeds = cycle([token_id for token_id in latest if token_id < self._vocab_size] or [0])
        height = self._max_ngram_size - 1
        columns = [list(islice(seeds, height)) for _ in range(self._max_window_size)]
        return _LookaheadState(
            columns, self._max_verification_set_size, self._tree_rate, self._ngram_rate
        )
