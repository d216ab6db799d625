"""The LoRA weights of the CUDA and reference back ends."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.attention_backend import Span
from model_engine.kernels.interface import LoraCapacity, LoraPair
from model_engine.kernels.upload import upload
from model_engine.step_plan import NO_LORA

RANK_STEP = 16  # A and B are padded with zeros to a multiple of this rank


class DenseLoraBank:
    """A `LoraBank` that stacks all its slots in tensors whose addresses never change.

    A CUDA graph therefore stays valid when a slot gets another adapter. `outputs` has the output
    size of each projection that is fused into the matrix.
    """

    def __init__(
        self,
        capacity: LoraCapacity,
        inputs: int,
        outputs: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        num_slots = capacity.num_slots
        num_projections = len(outputs)
        max_rank = _pad_rank(capacity.max_rank)
        self.outputs = list(outputs)
        # `down` holds the A matrices. `up` holds the Bs, transposed so that a low rank is compact.
        self.down = torch.zeros(
            num_slots, num_projections, max_rank, inputs, dtype=dtype, device=device
        )
        self.up = self.down.new_zeros(num_slots, max_rank, sum(outputs))
        self.ranks = torch.zeros(num_slots, num_projections, dtype=torch.int32, device=device)
        # Projection i has the output columns from bounds[i] up to bounds[i + 1].
        self.bounds = upload(np.cumsum([0, *outputs], dtype=np.int32), device)

    def fill(self, slot: int, pairs: Sequence[LoraPair | None]) -> None:
        ranks = [len(pair[0]) if pair else 0 for pair in pairs]
        upload(np.array(ranks, np.int32), self.ranks.device, into=self.ranks[slot])
        for pair, down, up in zip(pairs, self.down[slot], self._split_up(slot), strict=True):
            if pair:
                lora_a, lora_b = pair
                _upload_padded(lora_a, down)
                _upload_padded(lora_b.T, up)

    def compute_deltas(self, x: Tensor, spans: Sequence[Span]) -> Tensor:
        """Returns what each row's adapter adds to the matmul of `x`, in plain PyTorch."""
        deltas = x.new_zeros(len(x), sum(self.outputs))
        lengths = [span.length for span in spans]
        for span, rows, delta in zip(spans, x.split(lengths), deltas.split(lengths), strict=True):
            slot = span.lora_slot
            if slot == NO_LORA:
                continue
            ranks = self.ranks[slot].tolist()
            projections = zip(ranks, self.down[slot], self._split_up(slot), strict=True)
            columns = [rows @ down[:rank].T @ up[:rank] for rank, down, up in projections]
            delta += torch.cat(columns, dim=1)
        return deltas

    def _split_up(self, slot: int) -> Sequence[Tensor]:
        """Returns a view of `up` for each of a slot's projections."""
        return self.up[slot].split(self.outputs, dim=1)


def _upload_padded(source: Tensor, target: Tensor) -> None:
    """Copies a [rank, size] matrix to the first rows of `target`, and zeroes its padding."""
    rank = len(source)
    upload(source.to(target.dtype).contiguous(), target.device, into=target)
    target[rank : _pad_rank(rank)] = 0


def _pad_rank(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP
