"""Guesses with Medusa's or EAGLE's heads, which go on from the model's own features."""

from collections.abc import Collection
from dataclasses import dataclass

from baton.config import SpeculativeConfig
from model_engine.config.head_specs import EagleSpec, HeadSpec
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import Sequence
from model_engine.spec_decode.acceptance_rate import AcceptanceRate, WorkerAcceptanceRate, standing
from model_engine.spec_decode.draft_length import StepCosts
from model_engine.spec_decode.proposer import max_draft_tokens
from model_engine.step_plan import (
    Chunk,
    ChunkExtras,
    DraftTree,
    DraftTreeRequest,
    Outcome,
    StepPlan,
)

_FIRST_CHANCE = 0.7  # of the best guess; that of the n-th is an n-th of it
_DEFAULT_DEPTH = 5
_DEFAULT_BRANCHES = 4


@dataclass(eq=False)
class _State:
    odds: list[AcceptanceRate]  # by a guess's rank in its tree
    # the very list, which a sequence that loses its blocks does not get back
    block_tables: list[list[int]]
    num_followed: int
    num_read: int = 1  # EAGLE has KV for these tokens, of which the first needs none
    tree: DraftTree | None = None


class HeadProposer:
    def __init__(
        self,
        config: SpeculativeConfig,
        heads: HeadSpec,
        cache: KvCacheManager,
        costs: StepCosts,
        max_num_tokens: int,
    ) -> None:
        self.costs = costs
        self.max_depth = min(config.max_depth or _DEFAULT_DEPTH, heads.max_depth)
        self._cache = cache
        self._max_num_tokens = max_num_tokens
        self._branches = config.max_branches or _DEFAULT_BRANCHES
        self._reads_all = isinstance(heads, EagleSpec)
        size = min(config.max_length, self._branches + (self.max_depth - 1) * self._branches**2)
        self._odds = {
            is_sampled: [WorkerAcceptanceRate(_FIRST_CHANCE / (rank + 1)) for rank in range(size)]
            for is_sampled in (False, True)
        }
        self._states: dict[Sequence, _State] = {}
        self._in_step: list[_State | None] = []

    def keep_only(self, sequences: Collection[Sequence]) -> None:
        self._states = {
            sequence: state for sequence, state in self._states.items() if sequence in sequences
        }

    def chances(self, sequence: Sequence) -> list[float]:
        if self._reads_all and sequence.tokenized.virtual:  # EAGLE has no embeddings for those
            return []
        return sorted((odds.chance for odds in self._follow(sequence).odds), reverse=True)

    def guesses(self, sequence: Sequence, count: int) -> DraftTree:
        tree = self._states[sequence].tree
        return DraftTree(tree.paths[:count]) if tree else DraftTree()

    def plan(self, wanted: dict[Sequence, int]) -> StepPlan | None:
        chunks = []
        budget = self._max_num_tokens
        for sequence, count in wanted.items():
            state = self._states[sequence]
            length = len(sequence.token_ids)
            depth = min(self.max_depth, count)
            branches = max(
                1, min(self._branches, count, max_draft_tokens(sequence) // max(1, depth - 1))
            )
            if state.tree or not budget or not self._is_ready(sequence, (depth - 1) * branches):
                continue
            start = state.num_read if self._reads_all else length - 1
            state.num_read = end = min(length, start + budget)
            budget -= end - start
            moved = dict(enumerate(sequence.strayed, sequence.num_computed))
            places = [moved.get(at, at) for at in range(start - 1, end - 1)]
            order = DraftTreeRequest(places, count * (end == length), depth, branches)
            tables = sequence.block_tables[:1]
            chunks.append(
                Chunk(
                    sequence.token_ids[start:end],
                    start,
                    tables,
                    None,
                    extras=ChunkExtras(tree=order),
                )
            )
            self._in_step.append(state if end == length else None)
        return StepPlan(chunks, is_for_draft_model=True) if chunks else None

    def is_in_step(self) -> bool:
        return bool(self._in_step)

    def apply(self, outcomes: list[Outcome]) -> None:
        for state, tree in zip(self._in_step, outcomes, strict=True):
            if state and isinstance(tree, DraftTree):
                state.tree = tree
        self._in_step = []

    def _is_ready(self, sequence: Sequence, num_scratch: int) -> bool:
        """EAGLE keeps its guesses' KV in the places behind the sequence."""
        if sequence.borrowed or not sequence.is_caught_up:
            return False
        return self._cache.grow(sequence, num_scratch * self._reads_all) and self._cache.is_settled(
            sequence
        )

    def _follow(self, sequence: Sequence) -> _State:
        state = self._states.get(sequence)
        if state is None or state.block_tables is not sequence.block_tables:
            odds = list(
                map(AcceptanceRate, self._odds[sequence.tokenized.sampling.temperature > 0])
            )
            state = self._states[sequence] = _State(
                odds, sequence.block_tables, len(sequence.token_ids)
            )
        if new := sequence.token_ids[state.num_followed :]:
            verdicts = standing(state.tree or DraftTree(), new)
            for odds_of_rank, has_stood in zip(state.odds, verdicts, strict=False):
                odds_of_rank.learn(has_stood)
            for odds_of_rank in state.odds[len(verdicts) :]:
                odds_of_rank.rest()
            state.num_followed = len(sequence.token_ids)
            state.tree = None
        return state
