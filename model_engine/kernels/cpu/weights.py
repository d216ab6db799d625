"""Packs a weight into panels, in the order that the micro-kernel reads it.

The weight is the matmul's right operand: its outputs are the columns, and its inputs the depth.
`operands.py` defines *panel* and *segment*.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cpu.jobs import Program
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.memory import WeightArena
from model_engine.kernels.cpu.operands import MatrixSlice, ceil_div
from model_engine.kernels.scaled_weight import ScaledWeight, Weight

# A panel's segments alternate between this many regions of the matrix, because a core reads several
# sequential streams faster than one.
_STREAMS = 2
# A job of a compute-bound matmul takes this many panels, and prefetches those of the next job.
PANELS_PER_LONG_JOB = 6
# This replaces `UNIT.panels_ahead` for 8-bit weights, where prefetching pays on Zen 3 too.
SCALED_PANELS_AHEAD = 4
# The list of panels has this many entries past its end, for the prefetches to read.
_MAX_PANELS_AHEAD = max(PANELS_PER_LONG_JOB, SCALED_PANELS_AHEAD, UNIT.panels_ahead)


class PackedMatrix(NamedTuple):
    """A linear layer's packed weight, with its bias and the activation that is fused into it.

    In a gated weight, each panel of the gate projection is followed by the matching panel of the up
    projection.
    """

    numbers: Tensor  # [streams, panels, a stream's segments, LANES inputs, LANES outputs]
    bias: Tensor | None  # float32 [panels, LANES]
    panels: np.ndarray  # a MatrixSlice for each panel
    segments: np.ndarray  # a MatrixSlice for each segment
    num_panels: int
    inputs: int
    outputs: int  # the width of the result, which is half of the weight's if it is gated
    gate: Gate
    activation: Activation
    scales: Tensor | None  # float32 [panels, groups, LANES], for an 8-bit weight
    group_size: int  # how many inputs share a scale, or 0 without scales
    # This keeps the program of the latest eager call, by its number of rows.
    programs: dict[int, Program]

    @property
    def scales_address(self) -> int:
        return 0 if self.scales is None else self.scales.data_ptr()

    @property
    def num_groups(self) -> int:
        return 0 if self.scales is None else self.scales.shape[1]


class PackedExperts:
    """One packed weight for each expert, all of one shape. The kernel finds them from the first."""

    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self.matrices = matrices
        self.first = matrices[0]
        addresses = np.array(
            [(matrix.numbers.data_ptr(), matrix.scales_address) for matrix in matrices], np.int64
        )
        # This has the offsets of each expert's weight and scales from the first's, in elements.
        self.offsets = (addresses - addresses[0]) // (self.first.numbers.itemsize, 4)


def pack(
    weight: Weight,
    bias: Tensor | None,
    gate: Gate,
    activation: Activation,
    dtype: torch.dtype,
    arena: WeightArena,
) -> PackedMatrix:
    """Packs an [outputs, inputs] weight into the arena, as `dtype` unless it is an 8-bit one."""
    num_halves = 2 if gate else 1
    outputs, inputs = weight.shape
    scales = None
    group_size = 0
    if isinstance(weight, ScaledWeight):
        scales_by_panel = _split_into_panels(weight.scales, num_halves).flatten(0, 1).mT
        group_size = weight.group
        scales = arena.empty(scales_by_panel.shape, torch.float32).copy_(scales_by_panel)
        # The values are packed as bytes, because torch has few operations on FP8.
        as_bytes = _pack_values(weight.numbers.view(torch.int8), num_halves, torch.int8, arena)
        values = as_bytes.view(weight.numbers.dtype)
    else:
        values = _pack_values(weight, num_halves, dtype, arena)
    if bias is not None:
        bias_column = bias.to(dtype).float()[:, None]
        bias = _split_into_panels(bias_column, num_halves).reshape(-1, LANES).clone()

    num_panels, segments_per_stream = values.shape[1:3]
    panels, segments = _list_slices(num_panels, segments_per_stream, inputs)
    return PackedMatrix(
        numbers=values,
        bias=bias,
        panels=panels,
        segments=segments,
        num_panels=num_panels,
        inputs=inputs,
        outputs=outputs // num_halves,
        gate=gate,
        activation=activation,
        scales=scales,
        group_size=group_size,
        programs={},
    )


def _pack_values(weight: Tensor, num_halves: int, dtype: torch.dtype, arena: WeightArena) -> Tensor:
    """Copies a weight into the arena, in the layout of `PackedMatrix.numbers`."""
    panels = _split_into_panels(_pad_last_axis(weight, LANES * _STREAMS), num_halves)
    permuted = panels.unflatten(-1, (-1, _STREAMS, LANES)).permute(4, 0, 1, 3, 5, 2)
    return arena.empty(permuted.shape, dtype).copy_(permuted).flatten(1, 2)


@cache
def _list_slices(
    num_panels: int, segments_per_stream: int, inputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the panels and the segments of a packed weight, as arrays of `MatrixSlice`."""
    segment_size = LANES * LANES
    panel_size = segments_per_stream * segment_size
    stream_size = num_panels * panel_size
    panels = [
        MatrixSlice(panel * panel_size, LANES) for panel in range(num_panels + _MAX_PANELS_AHEAD)
    ]
    segments = [
        MatrixSlice(
            offset=segment % _STREAMS * stream_size + segment // _STREAMS * segment_size,
            length=min(LANES, inputs - segment * LANES),
        )
        for segment in range(ceil_div(inputs, LANES))
    ]
    return np.array(panels, np.int64), np.array(segments, np.int64)


def _split_into_panels(weight: Tensor, num_halves: int) -> Tensor:
    """Returns the weight as [panels of a half, halves, LANES outputs, inputs], padded with zeros.

    A gated weight has two halves, the gate and up projections. Any other weight has one.
    """
    halves = _pad_last_axis(weight.unflatten(0, (num_halves, -1)).mT, LANES).mT
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1)


def _pad_last_axis(tensor: Tensor, multiple: int) -> Tensor:
    padding = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, padding)) if padding else tensor
