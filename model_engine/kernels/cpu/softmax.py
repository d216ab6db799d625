"""The softmax over one row of attention scores, which lie in strips of uneven length."""

from typing import NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import Floats, helper
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import STRIP_STRIDE, Pieces
from model_engine.kernels.cpu.vectors import at_least, exp2, keep_first, lane_max, load, splat, store


class Sight(NamedTuple):
    """A row sees the positions before `sinks`, and those from `first` to `end`. Its strips skip to `resume`."""

    sinks: int
    resume: int
    first: int
    end: int


@helper
def exponentiate(scores: Floats, strips: Pieces, num_strips: int, sight: Sight, totals: Floats) -> None:
    """Turns scores in base 2 into numerators, and leaves LANES totals whose sum is the denominator.

    Positions out of sight become zeros. Adding those changes no bit, so a row cannot tell where its tile lies.
    Position p is added to total p % LANES, so a row cannot tell the size of the blocks either.
    """
    highest = _highest(scores, strips, num_strips, sight)
    store(totals, splat(0))
    position = 0
    for strip in range(num_strips):
        position = sight.resume if position == sight.sinks else position
        numerators, length = scores + strip * STRIP_STRIDE, strips[strip].length
        store(numerators, exp2(load(numerators) - highest))
        _hide(numerators, position, length, sight, 0)
        if position % LANES == 0:
            store(totals, load(totals) + load(numerators))
        else:
            for index in range(length):
                totals[(position + index) % LANES] += numerators[index]
        position += length


@helper
def _highest(scores: Floats, strips: Pieces, num_strips: int, sight: Sight) -> np.float32:
    highest, position = splat(-np.inf), 0
    for strip in range(num_strips):
        position = sight.resume if position == sight.sinks else position
        _hide(scores + strip * STRIP_STRIDE, position, strips[strip].length, sight, -np.inf)
        highest = at_least(highest, load(scores + strip * STRIP_STRIDE))
        position += strips[strip].length
    return lane_max(highest)


@helper
def _hide(strip: Floats, position: int, length: int, sight: Sight, filler: float) -> None:
    count = min(length, sight.end - position)
    if count < LANES:
        store(strip, keep_first(load(strip), count, filler))
    if position < sight.first:
        for index in range(max(0, sight.sinks - position), min(length, sight.first - position)):
            strip[index] = filler
