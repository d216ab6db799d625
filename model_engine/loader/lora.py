"""Puts a rank's part of each adapter beside the matrices that it changes."""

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


def tensor_names(module: str) -> tuple[str, str]:
    """As PEFT saves A and B."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


class Part(NamedTuple):
    """What a rank has of a projection."""

    module: str
    outputs: range
    inputs: range

    def pair_from(self, tensors: dict[str, Tensor], scales: dict[str, float]) -> LoraPair | None:
        if self.module not in scales:
            return None
        down, up = (tensors[name].float() for name in tensor_names(self.module))
        own_up = up[self.outputs.start : self.outputs.stop]
        return down[:, self.inputs.start : self.inputs.stop], own_up * scales[self.module]


class Projection:
    def __init__(self, kernels: Kernels, matrix: PackedWeight, bank: LoraBank | None) -> None:
        self._kernels = kernels
        self._matrix = matrix
        self._bank = bank

    def __call__(
        self, x: Tensor, attn_metadata: AttentionMetadata, residual: Tensor | None = None
    ) -> Tensor:
        return self._kernels.linear(
            x, self._matrix, residual, (self._bank, attn_metadata) if self._bank else None
        )


class Loras:
    def __init__(self, kernels: Kernels, capacity: LoraCapacity) -> None:
        self._kernels = kernels
        self._capacity = capacity
        self._banks: list[tuple[LoraBank, Sequence[Part]]] = []

    def projection(self, matrix: PackedWeight, parts: Sequence[Part]) -> Projection:
        if not self._capacity.num_slots:
            return Projection(self._kernels, matrix, None)
        bank = self._kernels.new_lora_bank(
            self._capacity, len(parts[0].inputs), [len(part.outputs) for part in parts]
        )
        self._banks.append((bank, parts))
        return Projection(self._kernels, matrix, bank)

    def load(self, loads: Iterable[tuple[int, LoraWeights]]) -> None:
        for slot, lora in loads:
            tensors = safetensors.torch.load(lora.weights)
            for bank, parts in self._banks:
                bank.fill(slot, [part.pair_from(tensors, lora.scales) for part in parts])
