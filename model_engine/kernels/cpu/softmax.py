"""The softmax over one row of attention scores, which lie in strips of uneven length."""

import numpy as np

from model_engine.kernels.cpu.jit import Floats, helper
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import STRIP_STRIDE, Pieces
from model_engine.kernels.cpu.vectors import at_least, exp2, keep_first, lane_max, load, splat, store


@helper
def exponentiate(scores: Floats, strips: Pieces, num_strips: int, visible: int, totals: Floats) -> None:
    """Turns scores in base 2 into numerators, and leaves LANES totals whose sum is the denominator.

    Positions from `visible` on become zeros. Adding those changes no bit, so a row cannot tell where its tile ends.
    Position p is added to total p % LANES, so a row cannot tell the size of the blocks either.
    """
    highest = _highest(scores, strips, num_strips, visible)
    store(totals, splat(0))
    position = 0
    for strip in range(num_strips):
        count = min(strips[strip].length, visible - position)
        numerators = exp2(load(scores + strip * STRIP_STRIDE) - highest)
        if count < LANES:
            numerators = keep_first(numerators, count, 0)
        store(scores + strip * STRIP_STRIDE, numerators)
        if position % LANES == 0:
            store(totals, load(totals) + numerators)
        else:
            for index in range(count):
                totals[(position + index) % LANES] += scores[strip * STRIP_STRIDE + index]
        position += strips[strip].length


@helper
def _highest(scores: Floats, strips: Pieces, num_strips: int, visible: int) -> np.float32:
    highest, position = splat(-np.inf), 0
    for strip in range(num_strips):
        count, numbers = min(strips[strip].length, visible - position), load(scores + strip * STRIP_STRIDE)
        highest = at_least(highest, numbers if count == LANES else keep_first(numbers, count, -np.inf))
        position += strips[strip].length
    return lane_max(highest)
