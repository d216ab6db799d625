"""Applies penalties and bans to logits, in place."""

import triton
import triton.language as tl
from torch import Tensor

BANNED = tl.constexpr(-1)
_MARKS_AT_ONCE = tl.constexpr(1024)


def penalise(logits: Tensor, penalties: Tensor, mark_ranges: Tensor, marks: Tensor, last_drawn: Tensor) -> None:
    """Each row has float64 penalties (repetition, presence, frequency) and a range (start, end, carried) of `marks`.

    A mark is a token and how often the output has it, or BANNED. A row marks a token once at most. Unless `carried` is
    negative, the output also has `last_drawn[carried]`.
    """
    _penalty_kernel[(len(logits),)](logits, penalties, mark_ranges, marks, last_drawn, VOCABULARY=logits.shape[1])


@triton.jit
def _penalty_kernel(
    logits: tl.tensor,
    penalties: tl.tensor,
    mark_ranges: tl.tensor,
    marks: tl.tensor,
    last_drawn: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores, row_penalties = logits + row * VOCABULARY, penalties + 3 * row
    start, end = tl.load(mark_ranges + 3 * row), tl.load(mark_ranges + 3 * row + 1)
    carried = tl.load(mark_ranges + 3 * row + 2)
    newest = tl.load(last_drawn + carried, mask=carried >= 0, other=-1)
    newest_is_unmarked = newest >= 0
    for first in range(start, end, _MARKS_AT_ONCE):
        indices = first + tl.arange(0, _MARKS_AT_ONCE)
        tokens = tl.load(marks + 2 * indices, mask=indices < end, other=-2)
        counts = tl.load(marks + 2 * indices + 1, mask=indices < end, other=0)
        is_newest = tokens == newest
        newest_is_unmarked &= tl.sum(is_newest.to(tl.int32)) == 0
        _apply(scores + tokens, counts + (is_newest & (counts != BANNED)).to(tl.int32), indices < end, row_penalties)
    _apply(scores + newest, tl.full([], 1, tl.int32), newest_is_unmarked, row_penalties)


@triton.jit
def _apply(pointers: tl.tensor, counts: tl.tensor, mask: tl.tensor, penalties: tl.tensor) -> None:
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    scores = tl.load(pointers, mask=mask, other=0.0).to(tl.float64)
    scores = tl.where(scores > 0, scores / repetition, scores * repetition)
    scores = tl.where(counts > 0, scores - (presence + frequency * counts.to(tl.float64)), scores)
    tl.store(pointers, tl.where(counts == BANNED, float("-inf"), scores.to(tl.float32)), mask=mask)
