"""Packs adapters in the order that the tiles read them. A slot takes memory only for the ranks that it has."""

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

_AHEAD = 4  # pieces that are prefetched


class LoraMatrix(NamedTuple):
    """A slot's first is the A of all its projections, each from a new panel on. Then comes each one's B."""

    matrix: StoredMatrix
    outputs: int


LoraMatrixPtr = Annotated[Any, LoraMatrix]


class PackedLoras:
    def __init__(
        self, capacity: LoraCapacity, inputs: int, outputs: Sequence[int], dtype: torch.dtype
    ) -> None:
        self.inputs = inputs
        self.outputs = list(outputs)
        self.dtype = dtype
        self.max_rank_panels = len(outputs) * ceil_div(capacity.max_rank, LANES)
        self.factors = np.zeros(
            (capacity.num_slots, 1 + len(outputs), len(StoredMatrix._fields) + 1), np.int64
        )
        self.factors[:, 1:, -1] = outputs
        self._numbers: dict[int, Tensor] = {}

    def fill(self, slot: int, pairs: Sequence[LoraPair | None]) -> None:
        self.factors[slot, :, :-1] = 0
        if not any(pairs):
            self._numbers.pop(slot, None)
            return
        down = torch.cat([_whole_panels(pair[0]) for pair in pairs if pair])
        weights = {0: down} | {
            1 + part: _whole_panels(pair[1]) for part, pair in enumerate(pairs) if pair
        }
        sizes = [weight.numel() for weight in weights.values()]
        numbers = torch.from_numpy(aligned_floats(sum(sizes) * self.dtype.itemsize // 4)).view(
            self.dtype
        )
        for (index, weight), target in zip(weights.items(), numbers.split(sizes), strict=True):
            depth = weight.shape[1]
            target.view(-1, depth, LANES).copy_(weight.reshape(-1, LANES, depth).mT)
            panels, segments = _pieces(*weight.shape)
            lists = (
                panels.ctypes.data,
                len(panels) - _AHEAD,
                segments.ctypes.data,
                len(segments) - _AHEAD,
            )
            ahead = (_AHEAD, 0) if index else (0, _AHEAD)  # A is deep, and B is wide
            self.factors[slot, index, :-1] = target.data_ptr(), LANES, *lists, *ahead
        self._numbers[slot] = numbers


def _whole_panels(weight: Tensor) -> Tensor:
    missing = -len(weight) % LANES
    return functional.pad(weight, (0, 0, 0, missing)) if missing else weight


@cache
def _pieces(outputs: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    panels = [
        MatrixSlice(start * depth, LANES) for start in range(0, outputs + _AHEAD * LANES, LANES)
    ]
    segments = [
        MatrixSlice(start * LANES, min(LANES, depth - start))
        for start in range(0, depth + _AHEAD * LANES, LANES)
    ]
    return np.array(panels, np.int64), np.array(segments, np.int64)
