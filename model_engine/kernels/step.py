"""A step's rows as a back end sees them, for back ends that can run a whole step at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from model_engine.kernels.interface import Span

# From token IDs, positions, each cache group's paging and a number of leading rows, to those rows' logits.
Forward = Callable[[Tensor, Tensor, Sequence[Any], int], Tensor]


class Step(NamedTuple):
    """The rows whose logits are wanted come first, in spans of their own."""

    token_ids: list[int]
    positions: list[int]
    spans: list[list[Span]]  # for each cache group
    num_logits: int


@runtime_checkable
class Replaying(Protocol):
    def replayer(self, forward: Forward, tokens_per_block: int) -> Callable[[Step], Tensor]:
        """Gives the same logits and KV as calling `forward` for each step, which it does only to record it."""
