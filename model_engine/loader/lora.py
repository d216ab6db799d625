"""LoRA on a rank: each adapter's shard is kept beside the matrices that it changes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from baton.messages import LoraWeights
from model_engine.kernels.interface import (
    AttentionMetadata,
    Kernels,
    LoraBank,
    LoraCapacity,
    LoraPair,
    PackedWeight,
)


def lora_tensor_names(module: str) -> tuple[str, str]:
    """Returns the names under which PEFT saves a module's A and B."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


class ProjectionShard(NamedTuple):
    """The rows (outputs) and columns (inputs) that a rank has of one projection."""

    module: str
    outputs: range
    inputs: range

    def slice_lora(self, tensors: dict[str, Tensor], scales: dict[str, float]) -> LoraPair | None:
        """Returns this shard of an adapter's A and scaled B, or None if it has no such module."""
        if self.module not in scales:
            return None
        lora_a, lora_b = (tensors[name].float() for name in lora_tensor_names(self.module))
        local_b = lora_b[self.outputs.start : self.outputs.stop]
        return lora_a[:, self.inputs.start : self.inputs.stop], local_b * scales[self.module]


class LinearWithLora:
    """A linear layer that also applies each row's LoRA adapter, if it has a bank of them."""

    def __init__(self, kernels: Kernels, matrix: PackedWeight, bank: LoraBank | None) -> None:
        self._kernels = kernels
        self._matrix = matrix
        self._bank = bank

    def __call__(
        self, x: Tensor, attn_metadata: AttentionMetadata, residual: Tensor | None = None
    ) -> Tensor:
        loras = (self._bank, attn_metadata) if self._bank else None
        return self._kernels.linear(x, self._matrix, residual, loras)


class LoraManager:
    """A model's LoRA banks, one for each linear layer. The scheduler assigns their slots."""

    def __init__(self, kernels: Kernels, capacity: LoraCapacity) -> None:
        self._kernels = kernels
        self._capacity = capacity
        self._banks: list[tuple[LoraBank, Sequence[ProjectionShard]]] = []

    def wrap(self, matrix: PackedWeight, parts: Sequence[ProjectionShard]) -> LinearWithLora:
        """Returns the layer for a matrix that fuses `parts`, with a new bank if LoRA is enabled."""
        if not self._capacity.num_slots:
            return LinearWithLora(self._kernels, matrix, None)
        bank = self._kernels.new_lora_bank(
            self._capacity, len(parts[0].inputs), [len(part.outputs) for part in parts]
        )
        self._banks.append((bank, parts))
        return LinearWithLora(self._kernels, matrix, bank)

    def load(self, loads: Iterable[tuple[int, LoraWeights]]) -> None:
        """Copies each adapter into its slot, in every bank."""
        for slot, lora in loads:
            tensors = safetensors.torch.load(lora.weights)
            for bank, parts in self._banks:
                bank.fill(slot, [part.slice_lora(tensors, lora.scales) for part in parts])
