"""One step's work as plain data: the scheduler writes it, and a runner needs nothing else."""

from dataclasses import dataclass
from typing import Protocol

from baton.messages import Sampling


@dataclass(frozen=True, slots=True)
class Draw:
    """How to choose the token that follows a chunk."""

    sampling: Sampling
    sequence_index: int
    position: int
    banned_ids: list[int]
    prompt: list[int]  # empty unless a penalty needs it
    output: list[int]  # likewise


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one."""

    token_ids: list[int]
    start: int
    block_tables: list[list[int]]
    draw: Draw | None  # None unless the chunk reaches the sequence's last token
    # Set when the chunk's one token is still being drawn, by this draw of the step before. `token_ids` then has a
    # stand-in, and the draw's `output` lacks the token.
    carried_from: int | None = None


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: list[Chunk]


class StepRunner(Protocol):
    """Executes plans in the order that they are launched."""

    steps_ahead: int  # how many launched steps may wait behind the one that is being collected

    def launch(self, plan: StepPlan) -> None: ...

    def collect(self) -> list[int | None]:
        """Waits for the oldest step, whose KV is then in place. Gives a token for each chunk that has a draw."""
