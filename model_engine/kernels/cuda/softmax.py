"""The sums of attention, which prefill and decode share so that they agree in every bit.

A program works on *lanes*, each one query head of one row. All its lanes use the same KV head, so a GQA group shares
each load of K and V. A lane's *sums* are its highest score, and its total weight and weighted values relative to that.

Keys are taken in fixed ranges counted from position 0. A range wholly out of a lane's sight scales its sums by one and
adds zero, so a row cannot tell where its chunk lies.
"""

import math

import triton
import triton.language as tl

from model_engine.kernels.cuda.fp8 import widened

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def count_encoded(block_table: tl.tensor) -> tl.tensor:
    return tl.load(block_table - 1)


@triton.jit
def no_sums(LANES: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    # Finite, because the difference of two infinite maxima is NaN.
    return (
        tl.full([LANES], -1e30, tl.float32),
        tl.zeros([LANES], tl.float32),
        tl.zeros([LANES, DIMS], tl.float32),
    )


@triton.jit
def sum_segment(
    lanes: tl.tuple,
    earliest: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    HEAD: tl.tuple,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Over the keys from `start` to `end`. Unless MASKED, they fill whole ranges and every lane sees them all.

    `lanes` has their queries, their positions, and the middles of their rows of the bias if there is one.
    No lane's position is before `earliest`.
    """
    queries = lanes[0]
    lane_positions = lanes[1]
    maximum, total, mixed = no_sums(queries.shape[0], HEAD.padded_size)
    dims = tl.arange(0, HEAD.padded_size)[None, :]
    side_stride: tl.constexpr = HEAD.kv_heads * HEAD.tokens_per_block * HEAD.size
    if HEAD.window:
        first_in_window = tl.maximum(earliest + 1 - HEAD.window, 0)
        start = tl.where(
            start < HEAD.sinks, start, tl.maximum(start, first_in_window // HEAD.keys * HEAD.keys)
        )
    if HEAD.skips_encoded:
        num_encoded = count_encoded(block_table)
        start = tl.maximum(start, num_encoded // HEAD.keys * HEAD.keys)
    turn = tl.load(block_table - 2) if HEAD.supports_tree_slots else 0
    for first_key in range(start, end, HEAD.keys):
        positions = tl.multiple_of(first_key, HEAD.keys) + tl.arange(0, HEAD.keys)
        # Later slots may hold NaN, which a weight of zero would not cancel, so they are never loaded.
        written = positions < end if MASKED else tl.full([HEAD.keys], True, tl.int1)
        if HEAD.window:
            written &= (positions < HEAD.sinks) | (positions >= first_in_window)
        if HEAD.skips_encoded:
            written &= positions >= num_encoded
        blocks, slots = _locate(block_table, positions, written, turn, HEAD)
        key_starts = blocks * (2 * side_stride) + slots * HEAD.size
        key_pointers = head_cache + key_starts[:, None] + dims
        readable = written[:, None] & (dims < HEAD.size)
        keys = widened(tl.load(key_pointers, mask=readable, other=0.0), queries.dtype)
        values = widened(
            tl.load(key_pointers + side_stride, mask=readable, other=0.0), queries.dtype
        )

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if HEAD.bias_width:
            window_policy: tl.constexpr = HEAD.bias_width // 2
            distances = tl.minimum(
                tl.maximum(positions[None, :] - lane_positions[:, None], -window_policy),
                window_policy,
            )
            scores = tl.fma(tl.load(lanes[2][:, None] + distances), _LOG2_E / HEAD.scale, scores)
        if MASKED:
            last_seen = end - 1 if HEAD.sees_encoded else lane_positions[:, None]
            scores = tl.where(positions[None, :] <= last_seen, scores, float("-inf"))
        if HEAD.skips_encoded:
            scores = tl.where(positions[None, :] >= num_encoded, scores, float("-inf"))
        if HEAD.window:
            in_sight = (positions[None, :] < HEAD.sinks) | (
                positions[None, :] > lane_positions[:, None] - HEAD.window
            )
            scores = tl.where(in_sight, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1) * HEAD.scale)
        weights = tl.exp2(tl.fma(scores, HEAD.scale, -new_maximum[:, None]))
        rescale = tl.exp2(maximum - new_maximum)
        total = total * rescale + tl.sum(weights, axis=1)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee"
        )
        maximum = new_maximum
    return maximum, total, mixed


@triton.jit
def _locate(
    block_table: tl.tensor,
    positions: tl.tensor,
    written: tl.tensor,
    turn: tl.tensor,
    HEAD: tl.tuple,
) -> tl.tuple:
    """Blocks and slots. Neither load waits for the other, which would keep Triton from fetching keys ahead."""
    entries = positions // HEAD.tokens_per_block
    slots = positions % HEAD.tokens_per_block
    if HEAD.supports_tree_slots:
        moved = written & (positions >= turn)
        entries = tl.where(moved, -3 - 2 * (positions - turn), entries)
        slots = tl.where(moved, tl.load(block_table + entries - 1, mask=moved, other=0), slots)
    return tl.load(block_table + entries, mask=written, other=0).to(tl.int64), slots


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    maximum = tl.maximum(earlier[0], later[0])
    earlier_scale = tl.exp2(earlier[0] - maximum)
    later_scale = tl.exp2(later[0] - maximum)
    total = earlier[1] * earlier_scale + later[1] * later_scale
    return (
        maximum,
        total,
        tl.fma(later[2], later_scale[:, None], earlier[2] * earlier_scale[:, None]),
    )


@triton.jit
def weighted_mean(sums: tl.tuple, MAY_BE_EMPTY: tl.constexpr) -> tl.tensor:
    total = tl.where(sums[1] == 0, 1.0, sums[1]) if MAY_BE_EMPTY else sums[1]
    return sums[2] * (1 / total)[:, None]
