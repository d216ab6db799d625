"""Adds guesses to a step's decodes, and says which of them stand."""

from baton.config import MAX_DRAFT_LENGTH
from model_engine.chunk_builder import take_guesses
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, Sequence, Work
from model_engine.sampling.rules import rest_of_draft
from model_engine.spec_decode.draft_length import StepCosts, choose_lengths
from model_engine.spec_decode.proposer import (
    ProbingProposer,
    Proposer,
    SteppingProposer,
    max_draft_tokens,
)
from model_engine.step_plan import Chunk, DraftTree, Outcome, StepPlan


def most_drawing_rows(max_batch_size: int) -> int:
    """Guesses fill a step only up to so many rows of logits, which a GPU keeps room and graphs for."""
    return max(max_batch_size, MAX_DRAFT_LENGTH + 1)


class Speculator:
    """A caller's draft is always checked, and goes before the drafter's. Without `costs`, so is all of the latter."""

    def __init__(
        self,
        cache: KvCacheManager,
        max_batch_size: int,
        drafter: Proposer | None = None,
        costs: StepCosts | None = None,
    ) -> None:
        self.num_checked = self.num_accepted = 0
        self._cache = cache
        self._drafter = drafter
        self._costs = costs
        self._model = drafter if isinstance(drafter, SteppingProposer) else None
        self._prober = drafter if isinstance(drafter, ProbingProposer) else None
        self._most_rows = most_drawing_rows(max_batch_size)

    @property
    def is_drafting(self) -> bool:
        """Whether a step of the draft model is in flight. No other is then."""
        return self._model is not None and self._model.is_in_step()

    def keep_only(self, running: list[EngineRequest]) -> None:
        """Frees what the draft model holds for any other."""
        if self._model:
            self._model.keep_only(
                {sequence for request in running for sequence in request.sequences}
            )

    def plan_drafting(self, decodes: list[EngineRequest], budget: int) -> StepPlan | None:
        """A step of the draft model that must come before these decodes."""
        return self._model.plan(self._lengths(_live(decodes), budget)) if self._model else None

    def apply_drafting(self, outcomes: list[Outcome]) -> None:
        assert self._model
        self._model.apply(outcomes)

    def would_guess(self, running: list[EngineRequest], budget: int) -> bool:
        """If so, the next step had better wait for the tokens of the last."""
        return self._drafter is not None and bool(self._lengths(_live(running), budget))

    def add_guesses(self, work: list[Work], budget: int) -> list[Work]:
        """`budget` is what the step has left."""
        if self._drafter is None and not any(request.tokenized.draft for request, _, _ in work):
            return work
        decodes = [
            (request, sequence) for request, sequence, chunk in work if _is_decode(sequence, chunk)
        ]
        room = min(budget, self._most_rows - sum(len(chunk.draws) for _, _, chunk in work))
        lengths = self._lengths(decodes, room + len(decodes))
        extended = []
        for request, sequence, chunk in work:
            extended.append((request, sequence, chunk))
            if room > 0 and _is_decode(sequence, chunk) and _may_guess(request, sequence):
                chunks = self._guess(request, sequence, lengths.get(sequence, 0), room)
                extended += [(request, sequence, each) for each in chunks]
                request.steps_in_flight += len(chunks)
                room -= len(chunks)
        return extended

    def judge(
        self, sequence: Sequence, guess: Chunk, drawn: list[Outcome]
    ) -> tuple[list[Outcome], int]:
        """Gives its outcome if it is the token that has just been drawn, and how many tokens have their KV in place."""
        if self._prober and guess.probe is not None:
            self._prober.hear(sequence, guess.probe, drawn[0])
        follows = (
            guess.tree_slots[:-1] == sequence.strayed
            and sequence.num_computed + len(sequence.strayed) == guess.start
        )
        is_right = (
            follows
            and not sequence.finished
            and sequence.token_ids[guess.start :] == guess.token_ids
        )
        self.num_checked += 1
        self.num_accepted += is_right
        if is_right and not guess.tree_slots:
            return drawn, guess.start + 1
        sequence.num_scheduled = sequence.num_computed
        if is_right:
            sequence.strayed = guess.tree_slots
        return drawn if is_right else [], sequence.num_computed

    def _guess(
        self, request: EngineRequest, sequence: Sequence, length: int, room: int
    ) -> list[Chunk]:
        room = min(room, max_draft_tokens(sequence))
        if draft := rest_of_draft(sequence):
            tree = DraftTree.chain(draft[:room])
        else:
            tree = (
                self._drafter.guesses(sequence, min(length, room))
                if self._drafter and length
                else DraftTree()
            )
        if (
            tree.paths
            and self._cache.grow(sequence, len(tree.paths))
            and self._cache.is_settled(sequence)
        ):
            return take_guesses(request, sequence, tree)
        return []

    def _lengths(
        self, decodes: list[tuple[EngineRequest, Sequence]], budget: int
    ) -> dict[Sequence, int]:
        """Of the drafter's guesses, where they are above 0. The decodes count towards `budget`."""
        room = min(budget, self._most_rows) - len(decodes)
        sequences = [
            each
            for request, each in decodes
            if _may_guess(request, each) and not rest_of_draft(each)
        ]
        if self._drafter is None or room <= 0 or not sequences:
            return {}
        chances = [self._drafter.chances(each)[: max_draft_tokens(each)] for each in sequences]
        if self._costs:
            drafting = [self._model.costs] * self._model.max_depth if self._model else []
            lengths, _ = choose_lengths(chances, len(decodes), room, self._costs, drafting)
        else:
            lengths = [min(len(each), -(-room // len(chances))) for each in chances]
        return {
            sequence: length for sequence, length in zip(sequences, lengths, strict=True) if length
        }


def _live(requests: list[EngineRequest]) -> list[tuple[EngineRequest, Sequence]]:
    return [
        (request, each) for request in requests for each in request.sequences if not each.finished
    ]


def _is_decode(sequence: Sequence, chunk: Chunk) -> bool:
    return chunk.place == len(sequence.token_ids) - 1 and len(chunk.token_ids) <= 1 + len(
        sequence.strayed
    )


def _may_guess(request: EngineRequest, sequence: Sequence) -> bool:
    tokenized = request.tokenized
    if tokenized.beams or (
        tokenized.rules and tokenized.rules.post_processors
    ):  # an operator's code must not see a wrong guess
        return False
    return request.decodes and sequence.num_outputs > 0 and not request.unforked
