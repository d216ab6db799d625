"""The softmax over one row of attention scores, which lie in panels of uneven length."""

from typing import NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import FloatPtr, jit_helper
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import PANEL_STRIDE, SlicePtr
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
    """A row sees the positions before `sinks`, and those from `first` to `end`. Its panels skip to `resume`."""

    sinks: int
    resume: int
    first: int
    end: int
    whole_panels: int  # so many leading panels are full and wholly in visible


@jit_helper
def add_bias(
    scores: FloatPtr,
    panels: SlicePtr,
    num_panels: int,
    visible: VisibleRange,
    bias: FloatPtr,
    width: int,
    own: int,
) -> None:
    """The middle entry of `bias` is for the row's `own` position."""
    position = 0
    for panel in range(num_panels):
        position = visible.resume if position == visible.sinks else position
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
            scores + panel * PANEL_STRIDE, fma(added, LOG2_E, load(scores + panel * PANEL_STRIDE))
        )
        position += panels[panel].length


@jit_helper
def exponentiate(
    scores: FloatPtr, panels: SlicePtr, num_panels: int, visible: VisibleRange, totals: FloatPtr
) -> None:
    """Turns scores in base 2 into numerators, and leaves LANES totals whose sum is the denominator.

    Positions out of visible become zeros. Adding those changes no bit, so a row cannot tell where its tile lies.
    Position p is added to total p % LANES, so a row cannot tell the size of the blocks either.
    """
    highest = _highest(scores, panels, num_panels, visible)
    sums = splat(0)
    for panel in range(visible.whole_panels):
        powers = exp2(load(scores + panel * PANEL_STRIDE) - highest)
        store(scores + panel * PANEL_STRIDE, powers)
        sums = sums + powers
    store(totals, sums)
    position = visible.whole_panels * LANES
    for panel in range(visible.whole_panels, num_panels):
        position = visible.resume if position == visible.sinks else position
        numerators = scores + panel * PANEL_STRIDE
        length = panels[panel].length
        store(numerators, exp2(load(numerators) - highest))
        _hide(numerators, position, length, visible, 0)
        if position % LANES == 0:
            store(totals, load(totals) + load(numerators))
        else:
            for index in range(length):
                totals[(position + index) % LANES] += numerators[index]
        position += length


@jit_helper
def _highest(
    scores: FloatPtr, panels: SlicePtr, num_panels: int, visible: VisibleRange
) -> np.float32:
    highest = splat(-np.inf)
    position = visible.whole_panels * LANES
    for panel in range(visible.whole_panels):
        highest = at_least(highest, load(scores + panel * PANEL_STRIDE))
    for panel in range(visible.whole_panels, num_panels):
        position = visible.resume if position == visible.sinks else position
        _hide(scores + panel * PANEL_STRIDE, position, panels[panel].length, visible, -np.inf)
        highest = at_least(highest, load(scores + panel * PANEL_STRIDE))
        position += panels[panel].length
    return lane_max(highest)


@jit_helper
def _hide(
    panel: FloatPtr, position: int, length: int, visible: VisibleRange, filler: float
) -> None:
    count = min(length, visible.end - position)
    if count < LANES:
        store(panel, keep_first(load(panel), count, filler))
    if position < visible.first:
        for index in range(max(0, visible.sinks - position), min(length, visible.first - position)):
            panel[index] = filler
