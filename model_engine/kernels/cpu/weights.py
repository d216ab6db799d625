"""Packs a weight in the order that the tiles read it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.memory import WeightArena
from model_engine.kernels.cpu.operands import Piece, ceil_div

# A strip's segments alternate between this many parts of the matrix, because a core reads several streams faster.
_STREAMS = 2
STRIPS_PER_LONG_JOB = 6  # such a job prefetches the next one's
_MOST_STRIPS_AHEAD = max(STRIPS_PER_LONG_JOB, UNIT.strips_ahead)  # the list of strips goes on this far


class PackedMatrix(NamedTuple):
    """If it is gated, each strip of gates is followed by the strip that it scales."""

    numbers: Tensor  # [streams, strips, a stream's segments, LANES inputs, LANES outputs]
    bias: Tensor | None  # float32 [strips, LANES]
    strips: np.ndarray  # of Piece
    segments: np.ndarray  # likewise
    num_strips: int
    inputs: int
    outputs: int  # of the product, so half of the weight's if gated
    gate: Gate
    activation: Activation


def pack(
    weight: Tensor, bias: Tensor | None, gate: Gate, activation: Activation, dtype: torch.dtype, arena: WeightArena
) -> PackedMatrix:
    halves, inputs = 2 if gate else 1, weight.shape[1]
    in_strips = _in_strips(_padded(weight, LANES * _STREAMS), halves)
    arranged = in_strips.unflatten(-1, (-1, _STREAMS, LANES)).permute(4, 0, 1, 3, 5, 2)
    numbers = arena.empty(arranged.shape, dtype).copy_(arranged).flatten(1, 2)
    if bias is not None:
        bias = _in_strips(bias.to(dtype).float()[:, None], halves).reshape(-1, LANES).clone()

    num_strips, segment_size = numbers.shape[1], LANES * LANES
    strip_size = numbers.shape[2] * segment_size
    strips = [Piece(strip * strip_size, LANES) for strip in range(num_strips + _MOST_STRIPS_AHEAD)]
    segments = [
        Piece(
            offset=segment % _STREAMS * num_strips * strip_size + segment // _STREAMS * segment_size,
            length=min(LANES, inputs - segment * LANES),
        )
        for segment in range(ceil_div(inputs, LANES))
    ]
    pieces = np.array(strips, np.int64), np.array(segments, np.int64)
    return PackedMatrix(numbers, bias, *pieces, num_strips, inputs, len(weight) // halves, gate, activation)


def _in_strips(weight: Tensor, halves: int) -> Tensor:
    """[strips of a half, halves, LANES outputs, inputs]"""
    whole_strips = _padded(weight.unflatten(0, (halves, -1)).mT, LANES).mT
    return whole_strips.unflatten(1, (-1, LANES)).transpose(0, 1)


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, missing)) if missing else tensor
