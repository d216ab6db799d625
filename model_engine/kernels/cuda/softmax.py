"""Attention's inner loop, an online softmax. Prefill and decode share it to agree in every bit.

A program works on *lanes*, each one query head of one row. All its lanes use the same KV head, so a
GQA group shares each load of K and V. A lane's *state* is FlashAttention's (m, l, acc): its maximum
score, its sum of exponentials, and its accumulator of weighted values. The last two are relative to
the maximum.

Keys are taken in fixed tiles counted from position 0. A tile that is wholly masked for a lane
scales its state by one and adds zero, so chunked prefill cannot change a row's result.
"""

import math

import triton
import triton.language as tl

from model_engine.kernels.cuda.fp8 import widen_fp8

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def load_num_encoded(block_table: tl.tensor) -> tl.tensor:
    """Loads a span's number of encoder slots from the header of its block table."""
    return tl.load(block_table - 1)


@triton.jit
def init_state(LANES: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    """Returns the state of lanes that have seen no key."""
    # The maximum is finite, because the difference of two infinite maxima is NaN.
    return (
        tl.full([LANES], -1e30, tl.float32),
        tl.zeros([LANES], tl.float32),
        tl.zeros([LANES, DIMS], tl.float32),
    )


@triton.jit
def init_merged_state(
    learned_sinks: tl.tensor, heads: tl.tensor, lane_mask: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """Returns the state that segments are merged into. A learned sink is a key of value zero."""
    max_score, exp_sum, acc = init_state(heads.shape[0], DIMS)
    if learned_sinks is not None:
        max_score = tl.load(learned_sinks + heads, mask=lane_mask, other=0.0) * _LOG2_E
        exp_sum += 1
    return max_score, exp_sum, acc


@triton.jit
def _find_window_start(positions: tl.tensor, ATTN: tl.tuple) -> tl.tensor:
    """Returns the first position in both the window and the chunk of a query. It may be under 0."""
    start = positions + 1 - ATTN.window
    if ATTN.chunk_size:
        start = tl.maximum(start, positions // ATTN.chunk_size * ATTN.chunk_size)
    return start


@triton.jit
def attend_segment(
    lane_inputs: tl.tuple,
    earliest: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ATTN: tl.tuple,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Returns the lanes' state over the keys from `start` to `end`, beginning from an empty one.

    Unless `MASKED`, those keys fill whole tiles and every lane sees them all. `lane_inputs` has the
    lanes' queries, their positions, and pointers to their bias at distance 0 if there is a bias. No
    lane's position is before `earliest`.
    """
    queries = lane_inputs[0]
    lane_positions = lane_inputs[1]
    max_score, exp_sum, acc = init_state(queries.shape[0], ATTN.padded_size)
    dims = tl.arange(0, ATTN.padded_size)[None, :]
    k_to_v_stride: tl.constexpr = ATTN.kv_heads * ATTN.tokens_per_block * ATTN.head_size
    if ATTN.window:
        first_in_window = tl.maximum(_find_window_start(earliest, ATTN), 0)
        start = tl.where(
            start < ATTN.sinks,
            start,
            tl.maximum(start, first_in_window // ATTN.tile_keys * ATTN.tile_keys),
        )
    if ATTN.skips_encoder:
        num_encoded = load_num_encoded(block_table)
        start = tl.maximum(start, num_encoded // ATTN.tile_keys * ATTN.tile_keys)
    tree_start = tl.load(block_table - 2) if ATTN.supports_tree_slots else 0
    for first_key in range(start, end, ATTN.tile_keys):
        positions = tl.multiple_of(first_key, ATTN.tile_keys) + tl.arange(0, ATTN.tile_keys)
        # Later slots may hold NaN, which a zero weight would not cancel, so they are never loaded.
        key_mask = positions < end if MASKED else tl.full([ATTN.tile_keys], True, tl.int1)
        if ATTN.window:
            key_mask &= (positions < ATTN.sinks) | (positions >= first_in_window)
        if ATTN.skips_encoder:
            key_mask &= positions >= num_encoded
        blocks, offsets = _locate_keys(block_table, positions, key_mask, tree_start, ATTN)
        key_starts = blocks * (2 * k_to_v_stride) + offsets * ATTN.head_size
        key_pointers = head_cache + key_starts[:, None] + dims
        load_mask = key_mask[:, None] & (dims < ATTN.head_size)
        keys = widen_fp8(tl.load(key_pointers, mask=load_mask, other=0.0), queries.dtype)
        values = widen_fp8(
            tl.load(key_pointers + k_to_v_stride, mask=load_mask, other=0.0), queries.dtype
        )

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if ATTN.softcap > 0:
            # tanh(x) is 1 - 2 / (exp(2x) + 1). The scores stay unscaled.
            exp_2x = tl.exp2(tl.minimum(scores * (2 * ATTN.scale / ATTN.softcap), 64.0))
            scores = (1 - 2 / (exp_2x + 1)) * (ATTN.softcap * _LOG2_E / ATTN.scale)
        if ATTN.bias_width:
            max_distance: tl.constexpr = ATTN.bias_width // 2
            distances = tl.minimum(
                tl.maximum(positions[None, :] - lane_positions[:, None], -max_distance),
                max_distance,
            )
            scores = tl.fma(
                tl.load(lane_inputs[2][:, None] + distances), _LOG2_E / ATTN.scale, scores
            )
        if MASKED:
            last_visible = end - 1 if ATTN.encoder_only else lane_positions[:, None]
            scores = tl.where(positions[None, :] <= last_visible, scores, float("-inf"))
        if ATTN.skips_encoder:
            scores = tl.where(positions[None, :] >= num_encoded, scores, float("-inf"))
        if ATTN.window:
            window_starts = _find_window_start(lane_positions, ATTN)[:, None]
            in_window = (positions[None, :] < ATTN.sinks) | (positions[None, :] >= window_starts)
            scores = tl.where(in_window, scores, float("-inf"))
        max_score, exp_sum, acc = update_state(max_score, exp_sum, acc, scores, values, ATTN.scale)
    return max_score, exp_sum, acc


@triton.jit
def _locate_keys(
    block_table: tl.tensor,
    positions: tl.tensor,
    key_mask: tl.tensor,
    tree_start: tl.tensor,
    ATTN: tl.tuple,
) -> tl.tuple:
    """Returns each position's block, and its offset in that block.

    Positions from `tree_start` on are looked up in the block table's header. Neither load waits for
    the other, which would keep Triton from prefetching keys.
    """
    entries = positions // ATTN.tokens_per_block
    offsets = positions % ATTN.tokens_per_block
    if ATTN.supports_tree_slots:
        in_tree = key_mask & (positions >= tree_start)
        entries = tl.where(in_tree, -3 - 2 * (positions - tree_start), entries)
        offsets = tl.where(
            in_tree, tl.load(block_table + entries - 1, mask=in_tree, other=0), offsets
        )
    return tl.load(block_table + entries, mask=key_mask, other=0).to(tl.int64), offsets


@triton.jit
def update_state(
    max_score: tl.tensor,
    exp_sum: tl.tensor,
    acc: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    SCALE: tl.constexpr,
) -> tl.tuple:
    """Returns the state after one more tile of keys. `scores` are unscaled, and -inf if masked."""
    new_max = tl.maximum(max_score, tl.max(scores, axis=1) * SCALE)
    weights = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
    rescale = tl.exp2(max_score - new_max)
    exp_sum = exp_sum * rescale + tl.sum(weights, axis=1)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, exp_sum, acc


@triton.jit
def merge_states(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Returns the state over two segments, given the state over each."""
    max_score = tl.maximum(earlier[0], later[0])
    earlier_scale = tl.exp2(earlier[0] - max_score)
    later_scale = tl.exp2(later[0] - max_score)
    exp_sum = earlier[1] * earlier_scale + later[1] * later_scale
    return (
        max_score,
        exp_sum,
        tl.fma(later[2], later_scale[:, None], earlier[2] * earlier_scale[:, None]),
    )


@triton.jit
def normalize_state(state: tl.tuple, MAY_BE_EMPTY: tl.constexpr) -> tl.tensor:
    """Returns attention's output. With `MAY_BE_EMPTY`, a lane that saw no key gets zeros."""
    exp_sum = tl.where(state[1] == 0, 1.0, state[1]) if MAY_BE_EMPTY else state[1]
    return state[2] * (1 / exp_sum)[:, None]
