"""Packs a weight in the order that the tiles read it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.memory import WeightArena
from model_engine.kernels.cpu.operands import MatrixSlice, ceil_div
from model_engine.quantization.scaled_weight import ScaledWeight, Weight

# A panel's segments alternate between this many parts of the matrix, because a core reads several streams faster.
_STREAMS = 2
PANELS_PER_LONG_JOB = 6  # such a job prefetches the next one's
SCALED_PANELS_AHEAD = 4  # for weights in 8 bits, prefetching pays on Zen 3 too
# The list of panels goes on this far.
_MAX_PANELS_AHEAD = max(PANELS_PER_LONG_JOB, SCALED_PANELS_AHEAD, UNIT.panels_ahead)


class PackedMatrix(NamedTuple):
    """If it is gated, each panel of gates is followed by the panel that it scales."""

    numbers: Tensor  # [streams, panels, a stream's segments, LANES inputs, LANES outputs]
    bias: Tensor | None  # float32 [panels, LANES]
    panels: np.ndarray  # of Piece
    segments: np.ndarray  # likewise
    num_panels: int
    inputs: int
    outputs: int  # of the product, so half of the weight's if gated
    gate: Gate
    activation: Activation
    scales: Tensor | None  # float32 [panels, groups, LANES], if the numbers have 8 bits
    group: int

    @property
    def scaling(self) -> tuple[int, int]:
        """The scales' address, and the number of groups."""
        return (0, 0) if self.scales is None else (self.scales.data_ptr(), self.scales.shape[1])


class PackedExperts:
    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self.matrices = matrices
        self.first = matrices[0]
        addresses = np.array(
            [(each.numbers.data_ptr(), each.scaling[0]) for each in matrices], np.int64
        )
        # For each expert, how many elements its numbers and its scales lie after the first one's.
        self.offsets = (addresses - addresses[0]) // (self.first.numbers.itemsize, 4)


def pack(
    weight: Weight,
    bias: Tensor | None,
    gate: Gate,
    activation: Activation,
    dtype: torch.dtype,
    arena: WeightArena,
) -> PackedMatrix:
    halves = 2 if gate else 1
    outputs, inputs = weight.shape
    scales = None
    group = 0
    if isinstance(weight, ScaledWeight):
        by_group = _in_panels(weight.scales, halves).flatten(0, 1).mT
        group = weight.group
        scales = arena.empty(by_group.shape, torch.float32).copy_(by_group)
        # As bytes, because torch can do little with FP8.
        numbers = _arranged(weight.numbers.view(torch.int8), halves, torch.int8, arena).view(
            weight.numbers.dtype
        )
    else:
        numbers = _arranged(weight, halves, dtype, arena)
    if bias is not None:
        bias = _in_panels(bias.to(dtype).float()[:, None], halves).reshape(-1, LANES).clone()

    pieces = _pieces(numbers.shape[1], numbers.shape[2], inputs)
    return PackedMatrix(
        numbers,
        bias,
        *pieces,
        numbers.shape[1],
        inputs,
        outputs // halves,
        gate,
        activation,
        scales,
        group,
    )


def _arranged(weight: Tensor, halves: int, dtype: torch.dtype, arena: WeightArena) -> Tensor:
    in_panels = _in_panels(_padded(weight, LANES * _STREAMS), halves)
    arranged = in_panels.unflatten(-1, (-1, _STREAMS, LANES)).permute(4, 0, 1, 3, 5, 2)
    return arena.empty(arranged.shape, dtype).copy_(arranged).flatten(1, 2)


@cache
def _pieces(
    num_panels: int, segments_per_stream: int, inputs: int
) -> tuple[np.ndarray, np.ndarray]:
    segment_size = LANES * LANES
    panel_size = segments_per_stream * segment_size
    panels = [
        MatrixSlice(panel * panel_size, LANES) for panel in range(num_panels + _MAX_PANELS_AHEAD)
    ]
    segments = [
        MatrixSlice(
            offset=segment % _STREAMS * num_panels * panel_size
            + segment // _STREAMS * segment_size,
            length=min(LANES, inputs - segment * LANES),
        )
        for segment in range(ceil_div(inputs, LANES))
    ]
    return np.array(panels, np.int64), np.array(segments, np.int64)


def _in_panels(weight: Tensor, halves: int) -> Tensor:
    """[panels of a half, halves, LANES outputs, inputs]"""
    whole_panels = _padded(weight.unflatten(0, (halves, -1)).mT, LANES).mT
    return whole_panels.unflatten(1, (-1, LANES)).transpose(0, 1)


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, missing)) if missing else tensor
