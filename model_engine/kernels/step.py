"""A step's rows as a back end sees them, for back ends that can run a whole step at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from model_engine.kernels.interface import Span

# From token IDs, positions, given embeddings, each cache group's paging and a number of leading rows, to their logits.
Forward = Callable[[Tensor, Tensor, Tensor, Sequence[Any], int], Tensor]


class Step(NamedTuple):
    """The rows whose logits are wanted come first, in spans of their own."""

    token_ids: list[int]
    positions: list[int]
    spans: list[list[Span]]  # for each cache group
    num_logits: int
    given: Tensor | None = None  # a row for each token ID that is GIVEN


@runtime_checkable
class Replaying(Protocol):
    def replayer(self, forward: Forward, tokens_per_block: int, width: int) -> Callable[[Step], Tensor]:
        """Gives the same logits and KV as calling `forward` for each step, which it does only to record it."""
