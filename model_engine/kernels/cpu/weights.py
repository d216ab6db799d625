"""Packs a weight in the order that the tiles read it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.memory import WeightArena
from model_engine.kernels.cpu.operands import Piece

MOST_PIECES_AHEAD = 8


class PackedMatrix(NamedTuple):
    numbers: Tensor  # [strips, inputs, LANES]. If gated, each strip of gates is followed by the strip that it scales.
    bias: Tensor | None  # float32 [strips, LANES]
    strips: np.ndarray  # of Piece
    segments: np.ndarray  # likewise
    outputs: int  # of the product, so half of the weight's if gated
    gated: bool


def pack(weight: Tensor, bias: Tensor | None, gated: bool, dtype: torch.dtype, arena: WeightArena) -> PackedMatrix:
    halves, inputs = 2 if gated else 1, weight.shape[1]
    strips = _in_strips(weight, halves)
    numbers = arena.empty(strips.shape, dtype).copy_(strips).flatten(0, 1)
    if bias is not None:
        bias = _in_strips(bias.to(dtype).float()[:, None], halves).reshape(-1, LANES).clone()
    strip_pieces = [Piece(strip * inputs * LANES, LANES) for strip in range(len(numbers) + MOST_PIECES_AHEAD)]
    segment_pieces = [
        Piece(start * LANES, min(LANES, inputs - start))
        for start in range(0, inputs + MOST_PIECES_AHEAD * LANES, LANES)
    ]
    pieces = np.array(strip_pieces, np.int64), np.array(segment_pieces, np.int64)
    return PackedMatrix(numbers, bias, *pieces, len(weight) // halves, gated)


def _in_strips(weight: Tensor, halves: int) -> Tensor:
    """[strips of a half, halves, inputs, LANES]"""
    parts = weight.unflatten(0, (halves, -1))
    if missing := -parts.shape[1] % LANES:
        parts = functional.pad(parts, (0, 0, 0, missing))
    return parts.unflatten(1, (-1, LANES)).permute(1, 0, 3, 2)
