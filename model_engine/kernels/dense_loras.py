"""A bank of adapters as whole tensors, whose addresses never change."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.interface import LoraPair, LoraRoom, Span
from model_engine.kernels.upload import upload
from model_engine.step_plan import NO_LORA

RANK_STEP = 16  # up to a whole step past its rank, a pair is padded with zeros


class DenseLoras:
    def __init__(
        self,
        room: LoraRoom,
        inputs: int,
        outputs: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        max_rank = _padded(room.max_rank)
        self.outputs = list(outputs)
        self.down = torch.zeros(
            room.num_slots, len(outputs), max_rank, inputs, dtype=dtype, device=device
        )
        # transposed, so a low rank is compact
        self.up = self.down.new_zeros(room.num_slots, max_rank, sum(outputs))
        self.ranks = torch.zeros(room.num_slots, len(outputs), dtype=torch.int32, device=device)
        self.bounds = upload(np.cumsum([0, *outputs], dtype=np.int32), device)

    def fill(self, slot: int, pairs: Sequence[LoraPair | None]) -> None:
        ranks = [len(pair[0]) if pair else 0 for pair in pairs]
        upload(np.array(ranks, np.int32), self.ranks.device, into=self.ranks[slot])
        for pair, rank, down, up in zip(
            pairs, ranks, self.down[slot], self._ups(slot), strict=True
        ):
            for source, target in [(pair[0], down), (pair[1].T, up)] if pair else ():
                upload(source.to(target.dtype).contiguous(), target.device, into=target)
                target[rank : _padded(rank)] = 0

    def deltas(self, x: Tensor, spans: Sequence[Span]) -> Tensor:
        """In plain PyTorch."""
        result = x.new_zeros(len(x), sum(self.outputs))
        lengths = [span.length for span in spans]
        for span, rows, added in zip(spans, x.split(lengths), result.split(lengths), strict=True):
            if (slot := span.lora_slot) != NO_LORA:
                parts = zip(
                    self.ranks[slot].tolist(), self.down[slot], self._ups(slot), strict=True
                )
                added += torch.cat(
                    [rows @ down[:rank].T @ up[:rank] for rank, down, up in parts], dim=1
                )
        return result

    def _ups(self, slot: int) -> Sequence[Tensor]:
        return self.up[slot].split(self.outputs, dim=1)


def _padded(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP
