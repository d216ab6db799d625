"""What the speculator asks of whatever makes its guesses."""

from collections.abc import Collection
from typing import Protocol, runtime_checkable

from baton.config import MAX_DRAFT_LENGTH
from model_engine.request import Sequence
from model_engine.spec_decode.draft_length import StepCosts
from model_engine.step_plan import DraftTree, Outcome, StepPlan


class Proposer(Protocol):
    def chances(self, sequence: Sequence) -> list[float]:
        """For each guess that it could make next, the best first: the chance that it stands."""

    def guesses(self, sequence: Sequence, count: int) -> DraftTree:
        """After `chances`. It may have fewer."""


@runtime_checkable
class SteppingProposer(Proposer, Protocol):
    """It has a model, whose steps come before the one that checks them."""

    costs: StepCosts  # of one level of guesses
    max_depth: int

    def keep_only(self, sequences: Collection[Sequence]) -> None: ...

    def plan(self, wanted: dict[Sequence, int]) -> StepPlan | None:
        """The next step towards so many guesses for each."""

    def is_in_step(self) -> bool: ...

    def apply(self, outcomes: list[Outcome]) -> None: ...


@runtime_checkable
class ProbingProposer(Proposer, Protocol):
    def hear(self, sequence: Sequence, probe: int, outcome: Outcome) -> None:
        """What was drawn after one of its latest tree's probes."""


def max_draft_tokens(sequence: Sequence) -> int:
    """They take no place that the whole answer would not."""
    return min(MAX_DRAFT_LENGTH, sequence.tokenized.max_tokens - sequence.num_outputs - 1)
