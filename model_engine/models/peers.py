"""What a rank exchanges with the other ranks of its worker during a step."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.models.sharding import Shard, parts_of


class Group(Protocol):
    """Every member makes the same calls in the same order, with contiguous tensors of the same shape."""

    def all_gather(self, part: Tensor, parts: Tensor) -> None: ...

    def all_reduce(self, tensor: Tensor) -> None: ...

    def broadcast(self, tensor: Tensor) -> None:
        """From its first member."""


class Peers(NamedTuple):
    shard: Shard = Shard()
    tensor_group: Group | None = None
    previous_stage: Group | None = None  # that rank and this one
    next_stage: Group | None = None  # this rank and that one
    sums_in_order: bool = True

    def sum(self, part: Tensor) -> Tensor:
        """A library's all-reduce changes its order of sums with the tensor's size, and so with the batch."""
        assert self.tensor_group
        if not self.sums_in_order:
            self.tensor_group.all_reduce(part)
            return part
        first, *others = self._gather(part)
        total = first.float()
        for other in others:
            total += other
        return total.to(part.dtype)

    def join_columns(self, part: Tensor, width: int) -> Tensor:
        widths = [len(each) for each in parts_of(width, self.shard.tensor_size)]
        parts = self._gather(functional.pad(part, (0, max(widths) - part.shape[1])))
        return torch.cat([each[:, :own] for each, own in zip(parts, widths, strict=True)], dim=1)

    def take_from_leader(self, tensor: Tensor) -> None:
        if self.tensor_group:
            self.tensor_group.broadcast(tensor)

    def receive(self, hidden_states: Tensor) -> Tensor:
        assert self.previous_stage
        self.previous_stage.broadcast(hidden_states)
        return hidden_states

    def pass_on(self, hidden_states: Tensor) -> Tensor:
        """Nothing is left of them here."""
        assert self.next_stage
        self.next_stage.broadcast(hidden_states)
        return hidden_states[:, :0]

    def _gather(self, part: Tensor) -> Tensor:
        assert self.tensor_group
        parts = part.new_empty(self.shard.tensor_size, *part.shape)
        self.tensor_group.all_gather(part, parts)
        return parts


ALONE = Peers()
