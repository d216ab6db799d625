"""The CPU's LoRA bank: adapters' weights, packed into panels for the LoRA kernel.

A slot takes memory only for the ranks that its adapter has. `operands.py` defines *panel* and
*segment*.
"""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.memory import aligned_floats
from model_engine.kernels.cpu.operands import MatrixSlice, StoredMatrix, ceil_div
from model_engine.kernels.interface import LoraCapacity, LoraPair

_SLICES_AHEAD = 4  # the prefetch distance, in panels or segments


class LoraMatrix(NamedTuple):
    """One of a slot's matrices, as the kernel reads it.

    A slot's first matrix is the A of all its projections, each starting on a new panel. Then comes
    each projection's B, which has no panels if the adapter leaves that projection alone.
    """

    matrix: StoredMatrix
    outputs: int  # the projection's width, for a B


LoraMatrixPtr = Annotated[Any, LoraMatrix]


class PackedLoras:
    """The LoRA weights of every adapter slot for one linear layer, which may fuse projections."""

    def __init__(
        self, capacity: LoraCapacity, inputs: int, outputs: Sequence[int], dtype: torch.dtype
    ) -> None:
        self.inputs = inputs
        self.outputs = list(outputs)
        self.dtype = dtype
        self.max_rank_panels = len(outputs) * ceil_div(capacity.max_rank, LANES)
        # The last axis has the fields of a LoraMatrix: those of its StoredMatrix, then `outputs`.
        num_fields = len(StoredMatrix._fields) + 1
        self.matrices = np.zeros((capacity.num_slots, 1 + len(outputs), num_fields), np.int64)
        self.matrices[:, 1:, -1] = outputs
        self._buffers: dict[int, Tensor] = {}  # by slot, the memory that `matrices` points to

    def fill(self, slot: int, pairs: Sequence[LoraPair | None]) -> None:
        self.matrices[slot, :, :-1] = 0
        if not any(pairs):
            self._buffers.pop(slot, None)
            return
        weights = {0: torch.cat([_pad_to_panels(pair[0]) for pair in pairs if pair])}
        for index, pair in enumerate(pairs, start=1):
            if pair:
                weights[index] = _pad_to_panels(pair[1])
        sizes = [weight.numel() for weight in weights.values()]
        memory = aligned_floats(sum(sizes) * self.dtype.itemsize // 4)
        buffer = torch.from_numpy(memory).view(self.dtype)
        for (index, weight), target in zip(weights.items(), buffer.split(sizes), strict=True):
            depth = weight.shape[1]
            target.view(-1, depth, LANES).copy_(weight.reshape(-1, LANES, depth).mT)
            panels, segments = _list_slices(*weight.shape)
            # A is deep and B is wide, so each prefetches along its long side.
            is_lora_a = index == 0
            self.matrices[slot, index, :-1] = StoredMatrix(
                data=target.data_ptr(),
                stride=LANES,
                panels=panels.ctypes.data,
                num_panels=len(panels) - _SLICES_AHEAD,
                segments=segments.ctypes.data,
                num_segments=len(segments) - _SLICES_AHEAD,
                panels_ahead=0 if is_lora_a else _SLICES_AHEAD,
                segments_ahead=_SLICES_AHEAD if is_lora_a else 0,
            )
        self._buffers[slot] = buffer


def _pad_to_panels(weight: Tensor) -> Tensor:
    """Pads an [outputs, depth] weight with zeros, so that its outputs fill whole panels."""
    padding = -len(weight) % LANES
    return functional.pad(weight, (0, 0, 0, padding)) if padding else weight


@cache
def _list_slices(outputs: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a matrix's panels and segments, each with extra entries for the prefetches to read.

    The cache keeps the arrays alive, since a bank holds only their addresses.
    """
    extra = _SLICES_AHEAD * LANES
    panels = [MatrixSlice(start * depth, LANES) for start in range(0, outputs + extra, LANES)]
    segments = [
        MatrixSlice(start * LANES, min(LANES, depth - start))
        for start in range(0, depth + extra, LANES)
    ]
    return np.array(panels, np.int64), np.array(segments, np.int64)
