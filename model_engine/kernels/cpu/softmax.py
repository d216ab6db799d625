"""The softmax over one row of attention scores, which lie in strips of uneven length."""

from typing import NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import Floats, helper
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import STRIP_STRIDE, Pieces
from model_engine.kernels.cpu.vectors import (
    LOG2_E,
    at_least,
    exp2,
    fma,
    keep_first,
    lane_max,
    load,
    splat,
    store,
    with_lane,
)


class VisibleRange(NamedTuple):
    """A row sees the positions before `sinks`, and those from `first` to `end`. Its strips skip to `resume`."""

    sinks: int
    resume: int
    first: int
    end: int
    whole_strips: int  # so many leading strips are full and wholly in sight


@helper
def add_bias(
    scores: Floats,
    strips: Pieces,
    num_strips: int,
    sight: VisibleRange,
    bias: Floats,
    width: int,
    own: int,
) -> None:
    """The middle entry of `bias` is for the row's `own` position."""
    position = 0
    for strip in range(num_strips):
        position = sight.resume if position == sight.sinks else position
        entry = width // 2 + position - own
        if 0 <= entry <= width - LANES:
            added = load(bias + entry)
        else:
            added = splat(bias[0 if entry < 0 else width - 1])
            for index in range(max(0, -entry), min(LANES, width - entry)):
                added = with_lane(added, bias[entry + index], index)
            for index in range(width - entry, LANES if entry < 0 else 0):
                added = with_lane(added, bias[width - 1], index)
        store(
            scores + strip * STRIP_STRIDE, fma(added, LOG2_E, load(scores + strip * STRIP_STRIDE))
        )
        position += strips[strip].length


@helper
def exponentiate(
    scores: Floats, strips: Pieces, num_strips: int, sight: VisibleRange, totals: Floats
) -> None:
    """Turns scores in base 2 into numerators, and leaves LANES totals whose sum is the denominator.

    Positions out of sight become zeros. Adding those changes no bit, so a row cannot tell where its tile lies.
    Position p is added to total p % LANES, so a row cannot tell the size of the blocks either.
    """
    highest = _highest(scores, strips, num_strips, sight)
    sums = splat(0)
    for strip in range(sight.whole_strips):
        powers = exp2(load(scores + strip * STRIP_STRIDE) - highest)
        store(scores + strip * STRIP_STRIDE, powers)
        sums = sums + powers
    store(totals, sums)
    position = sight.whole_strips * LANES
    for strip in range(sight.whole_strips, num_strips):
        position = sight.resume if position == sight.sinks else position
        numerators = scores + strip * STRIP_STRIDE
        length = strips[strip].length
        store(numerators, exp2(load(numerators) - highest))
        _hide(numerators, position, length, sight, 0)
        if position % LANES == 0:
            store(totals, load(totals) + load(numerators))
        else:
            for index in range(length):
                totals[(position + index) % LANES] += numerators[index]
        position += length


@helper
def _highest(scores: Floats, strips: Pieces, num_strips: int, sight: VisibleRange) -> np.float32:
    highest = splat(-np.inf)
    position = sight.whole_strips * LANES
    for strip in range(sight.whole_strips):
        highest = at_least(highest, load(scores + strip * STRIP_STRIDE))
    for strip in range(sight.whole_strips, num_strips):
        position = sight.resume if position == sight.sinks else position
        _hide(scores + strip * STRIP_STRIDE, position, strips[strip].length, sight, -np.inf)
        highest = at_least(highest, load(scores + strip * STRIP_STRIDE))
        position += strips[strip].length
    return lane_max(highest)


@helper
def _hide(strip: Floats, position: int, length: int, sight: VisibleRange, filler: float) -> None:
    count = min(length, sight.end - position)
    if count < LANES:
        store(strip, keep_first(load(strip), count, filler))
    if position < sight.first:
        for index in range(max(0, sight.sinks - position), min(length, sight.first - position)):
            strip[index] = filler
