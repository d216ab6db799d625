"""The soft cap, position bias, mask and softmax for one row of attention scores.

The row has a panel for each KV slice (see `kv_slices.py`), so its panels differ in length. The
scores have been multiplied by log2(e), so that the softmax can use `exp2`.
"""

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
    lane,
    lane_max,
    load,
    splat,
    store,
    with_lane,
)


class VisibleRange(NamedTuple):
    """One query's attention mask: it sees the first `num_sinks` positions, and `first` to `end`."""

    num_sinks: int
    after_gap: int  # the position that follows the sinks in the row of scores
    first: int
    end: int
    num_unmasked_panels: int  # how many leading panels are full and wholly visible


@jit_helper
def soft_cap(scores: FloatPtr, num_panels: int, cap: float) -> None:
    """Replaces each score by `cap * tanh(score / cap)`, where tanh(x) is 1 - 2 / (exp(2x) + 1)."""
    for panel in range(num_panels):
        panel_scores = scores + panel * PANEL_STRIDE
        tanh = 1.0 - 2.0 / (exp2(load(panel_scores) * (2 / cap)) + 1.0)
        store(panel_scores, tanh * (cap * LOG2_E))


@jit_helper
def add_position_bias(
    scores: FloatPtr,
    panels: SlicePtr,
    num_panels: int,
    visible: VisibleRange,
    bias: FloatPtr,
    width: int,
    query_position: int,
) -> None:
    """Adds one head's relative position bias, a table of `width` entries, to a row of scores.

    The middle entry is for the query's own position. A key beyond the table gets the nearest entry.
    """
    position = 0
    for panel in range(num_panels):
        position = visible.after_gap if position == visible.num_sinks else position
        entry = width // 2 + position - query_position
        if 0 <= entry <= width - LANES:
            biases = load(bias + entry)
        else:
            biases = splat(bias[0 if entry < 0 else width - 1])
            for index in range(max(0, -entry), min(LANES, width - entry)):
                biases = with_lane(biases, bias[entry + index], index)
            # A table narrower than a panel can be overrun at both ends.
            for index in range(width - entry, LANES if entry < 0 else 0):
                biases = with_lane(biases, bias[width - 1], index)
        panel_scores = scores + panel * PANEL_STRIDE
        store(panel_scores, fma(biases, LOG2_E, load(panel_scores)))
        position += panels[panel].length


@jit_helper
def exponentiate(
    scores: FloatPtr, panels: SlicePtr, num_panels: int, visible: VisibleRange, exp_sums: FloatPtr
) -> np.float32:
    """Turns a row of scores into the softmax's numerators, in place, and returns the top score.

    It writes LANES partial sums to `exp_sums`, which add up to the denominator.

    Masked positions become zeros. Adding those changes no bit, so the result does not depend on
    which query tile the row is in. Position p is added to partial sum p % LANES, so the result does
    not depend on the block size either.
    """
    max_score = _mask_and_find_max(scores, panels, num_panels, visible)
    sums = splat(0)
    for panel in range(visible.num_unmasked_panels):
        powers = exp2(load(scores + panel * PANEL_STRIDE) - max_score)
        store(scores + panel * PANEL_STRIDE, powers)
        sums = sums + powers
    store(exp_sums, sums)
    position = visible.num_unmasked_panels * LANES
    for panel in range(visible.num_unmasked_panels, num_panels):
        position = visible.after_gap if position == visible.num_sinks else position
        numerators = scores + panel * PANEL_STRIDE
        length = panels[panel].length
        store(numerators, exp2(load(numerators) - max_score))
        _mask_panel(numerators, position, length, visible, 0)  # `exp2` never returns zero
        if position % LANES == 0:
            store(exp_sums, load(exp_sums) + load(numerators))
        else:
            for index in range(length):
                exp_sums[(position + index) % LANES] += numerators[index]
        position += length
    return max_score


@jit_helper
def add_learned_sink(exp_sums: FloatPtr, sink: float, max_score: float) -> None:
    """Adds a learned sink to the denominator, after `exponentiate`, which returned `max_score`.

    If the sink is far above every score, `exp2` saturates, and the outputs are rightly about zero.
    """
    exp_sums[0] += lane(exp2(splat(sink) * LOG2_E - max_score), 0)


@jit_helper
def _mask_and_find_max(
    scores: FloatPtr, panels: SlicePtr, num_panels: int, visible: VisibleRange
) -> np.float32:
    """Sets the masked scores to -inf, and returns the row's maximum."""
    maxima = splat(-np.inf)
    position = visible.num_unmasked_panels * LANES
    for panel in range(visible.num_unmasked_panels):
        maxima = at_least(maxima, load(scores + panel * PANEL_STRIDE))
    for panel in range(visible.num_unmasked_panels, num_panels):
        position = visible.after_gap if position == visible.num_sinks else position
        _mask_panel(scores + panel * PANEL_STRIDE, position, panels[panel].length, visible, -np.inf)
        maxima = at_least(maxima, load(scores + panel * PANEL_STRIDE))
        position += panels[panel].length
    return lane_max(maxima)


@jit_helper
def _mask_panel(
    panel: FloatPtr, position: int, length: int, visible: VisibleRange, filler: float
) -> None:
    """Writes `filler` to the lanes that are masked or past `length`. Lane 0 is at `position`."""
    count = min(length, visible.end - position)
    if count < LANES:
        store(panel, keep_first(load(panel), count, filler))
    if position < visible.first:
        first_masked = max(0, visible.num_sinks - position)
        for index in range(first_masked, min(length, visible.first - position)):
            panel[index] = filler
