"""One step's work as plain data: the scheduler writes it, and a runner needs nothing else."""

from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: list[Chunk]
