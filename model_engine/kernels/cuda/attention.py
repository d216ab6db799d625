"""Paged attention in Triton: causal, or over the slots that hold an encoder's output.

A context is cut into split-KV *segments* at fixed positions. Each segment gets an online softmax of
its own, and the results are merged in order. `_prefill_kernel` does all that in one program. A
decode has too few rows to fill the GPU that way, so `_decode_segments_kernel` gives its segments to
different programs and `_decode_merge_kernel` merges them. Both ways give the same bits.

The inner loop, and the terms *lane* and *state*, are in `softmax.py`.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.cuda.attention_metadata import (
    ROWS_PER_TILE,
    SEGMENT_KEYS,
    CudaAttentionMetadata,
)
from model_engine.kernels.cuda.fp8 import to_kernel_dtype
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.softmax import (
    attend_segment,
    init_merged_state,
    load_num_encoded,
    merge_states,
    normalize_state,
)
from model_engine.kernels.cuda.tiles import AttentionTile

_MIN_DOT_SIZE = 16  # the shortest side that `tl.dot` accepts


class AttentionConstants(NamedTuple):
    """The compile-time constants of the attention kernels, which get them as `ATTN`.

    They set the order of sums, so they may not depend on the batch, except for the last two.
    """

    head_size: int
    padded_size: int  # the head size, rounded up to a power of two
    group_size: int  # query heads for each KV head
    kv_heads: int
    tokens_per_block: int
    scale: float  # the softmax scale times log2(e), for exp2
    softcap: float  # 0 for none
    tile_keys: int  # keys in each iteration of the inner loop
    segment_keys: int
    qkv_heads: int  # all the heads in a row of `qkv`
    bias_width: int  # 0 for no bias
    window: int  # 0 for no sliding window
    sinks: int  # the window's
    chunk_size: int  # 0 for none
    encoder_only: bool  # whether rows see their encoder slots and no other
    # These two may depend on the batch, since they change only which keys are read.
    skips_encoder: bool  # whether causal attention must leave out encoder slots
    supports_tree_slots: bool


def attend(
    qkv: Tensor,
    query_heads: int,
    cache: Tensor,
    attn_metadata: CudaAttentionMetadata,
    tile: AttentionTile,
    bias: Tensor | None,
    scale: float | None,
    window: SlidingWindow | None = None,
    softcap: float | None = None,
    learned_sinks: Tensor | None = None,
    chunk_size: int | None = None,
    encoder_only: bool = False,
) -> Tensor:
    """Launches the prefill kernel for the step's tiles, and the decode kernels for its decodes.

    It is `AttentionBackend.attend`, or with `encoder_only`, `AttentionBackend.attend_encoded`.
    """
    num_rows, qkv_heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    padded_size = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size))
    group_size = query_heads // kv_heads
    tile_keys, prefill, decode = tile
    window_size, num_sinks = window or (0, 0)
    shape = attn_metadata.shape
    constants = AttentionConstants(
        head_size=head_size,
        padded_size=padded_size,
        group_size=group_size,
        kv_heads=kv_heads,
        tokens_per_block=tokens_per_block,
        scale=math.log2(math.e) * (scale or 1 / math.sqrt(head_size)),
        softcap=softcap or 0.0,
        tile_keys=tile_keys,
        segment_keys=SEGMENT_KEYS,
        qkv_heads=qkv_heads,
        bias_width=0 if bias is None else bias.shape[1],
        window=window_size,
        sinks=num_sinks,
        chunk_size=chunk_size or 0,
        encoder_only=encoder_only,
        skips_encoder=shape.has_encoded and not encoder_only,
        supports_tree_slots=shape.has_tree_slots and not encoder_only,
    )
    options = {"ATTN": AttentionConstants(*map(tl.constexpr, constants)), **launch_options()}

    output = qkv.new_empty(num_rows, query_heads * head_size)
    if shape.tiles:
        programs_per_tile = triton.cdiv(ROWS_PER_TILE * group_size, prefill.lanes)
        _prefill_kernel[kv_heads, programs_per_tile, shape.tiles](
            qkv,
            to_kernel_dtype(cache),
            bias,
            learned_sinks,
            output,
            attn_metadata.tiles,
            attn_metadata.block_tables,
            prefill.lanes,
            num_warps=prefill.warps,
            num_stages=prefill.stages,
            **options,
        )
    if shape.decodes:
        partial_accs = qkv.new_empty(shape.segments, query_heads, padded_size, dtype=torch.float32)
        partial_stats = partial_accs.new_empty(shape.segments, query_heads, 2)
        # There are enough programs to fill the GPU, and always a few for each context, so that one
        # long context does not hold a whole batch up.
        programs_per_context = min(max(256 // shape.decodes, 4), 32)
        programs_across_heads = kv_heads * triton.cdiv(group_size, decode.lanes)
        _decode_segments_kernel[programs_across_heads, shape.decodes, programs_per_context](
            qkv,
            to_kernel_dtype(cache),
            bias,
            partial_accs,
            partial_stats,
            attn_metadata.decodes,
            attn_metadata.block_tables,
            decode.lanes,
            num_warps=decode.warps,
            num_stages=decode.stages,
            **options,
        )
        _decode_merge_kernel[kv_heads, shape.decodes](
            partial_accs,
            partial_stats,
            learned_sinks,
            output,
            attn_metadata.decodes,
            attn_metadata.block_tables,
            triton.next_power_of_2(group_size),
            **options,
        )
    return output


@triton.jit
def _prefill_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    bias: tl.tensor,
    learned_sinks: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    ATTN: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """Attends `LANES` lanes of one prefill tile and one KV head, over all their segments."""
    await_inputs(USE_PDL)
    kv_head = tl.program_id(0)
    first_lane = tl.program_id(1) * LANES
    first_row, first_position, table_start, num_rows = _load_entry(tiles, tl.program_id(2))
    if first_lane >= num_rows * ATTN.group_size:
        return
    lanes = first_lane + tl.arange(0, LANES)
    rows = first_row.to(tl.int64) + lanes // ATTN.group_size
    heads = kv_head * ATTN.group_size + lanes % ATTN.group_size
    in_tile = lanes < num_rows * ATTN.group_size
    lane_inputs = _load_lanes(
        qkv, bias, rows, heads, first_position + lanes // ATTN.group_size, in_tile, ATTN
    )
    head_cache = cache + kv_head * ATTN.tokens_per_block * ATTN.head_size
    table = block_tables + table_start

    state = init_merged_state(learned_sinks, heads, in_tile, ATTN.padded_size)
    earliest = first_position + first_lane // ATTN.group_size
    if ATTN.encoder_only:
        end = load_num_encoded(table)
        unmasked_end = end // ATTN.segment_keys * ATTN.segment_keys
    else:
        end = first_position + tl.minimum(num_rows, (first_lane + LANES - 1) // ATTN.group_size + 1)
        unmasked_end = 0 if ATTN.window else earliest // ATTN.segment_keys * ATTN.segment_keys
    # Every lane sees the whole of the segments before `unmasked_end`, so they need no mask.
    for start in range(0, unmasked_end, ATTN.segment_keys):
        stop = start + ATTN.segment_keys
        state = merge_states(
            state,
            attend_segment(lane_inputs, earliest, head_cache, table, start, stop, ATTN, False),
        )
    for start in range(unmasked_end, end, ATTN.segment_keys):
        stop = tl.minimum(start + ATTN.segment_keys, end)
        state = merge_states(
            state, attend_segment(lane_inputs, earliest, head_cache, table, start, stop, ATTN, True)
        )
    _store_output(output, rows, heads, in_tile, state, ATTN)


@triton.jit
def _decode_segments_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    bias: tl.tensor,
    partial_accs: tl.tensor,
    partial_stats: tl.tensor,
    decodes: tl.tensor,
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    ATTN: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """Attends one decode over some of its segments, and stores each segment's state.

    The programs along the grid's last axis take the segments in turn. `partial_stats` gets each
    lane's maximum and sum of exponentials, and `partial_accs` its accumulator.
    """
    await_inputs(USE_PDL)
    row, position, table_start, first_segment = _load_entry(decodes, tl.program_id(1))
    last_key = _last_visible_key(position, block_tables + table_start, ATTN)
    if tl.program_id(2) * ATTN.segment_keys > last_key:
        return
    kv_head = tl.program_id(0) % ATTN.kv_heads
    lanes = tl.program_id(0) // ATTN.kv_heads * LANES + tl.arange(0, LANES)
    heads = kv_head * ATTN.group_size + lanes
    in_group = lanes < ATTN.group_size
    lane_inputs = _load_lanes(
        qkv, bias, row.to(tl.int64), heads, tl.full([LANES], position, tl.int32), in_group, ATTN
    )
    head_cache = cache + kv_head * ATTN.tokens_per_block * ATTN.head_size
    table = block_tables + table_start

    for segment in range(tl.program_id(2), last_key // ATTN.segment_keys + 1, tl.num_programs(2)):
        start = segment * ATTN.segment_keys
        stop = tl.minimum(start + ATTN.segment_keys, last_key + 1)
        state = attend_segment(lane_inputs, position, head_cache, table, start, stop, ATTN, True)
        indices = (first_segment + segment).to(tl.int64) * (ATTN.group_size * ATTN.kv_heads) + heads
        tl.store(partial_stats + 2 * indices, state[0], mask=in_group)
        tl.store(partial_stats + 2 * indices + 1, state[1], mask=in_group)
        dims = tl.arange(0, ATTN.padded_size)[None, :]
        tl.store(
            partial_accs + indices[:, None] * ATTN.padded_size + dims,
            state[2],
            mask=in_group[:, None],
        )


@triton.jit
def _decode_merge_kernel(
    partial_accs: tl.tensor,
    partial_stats: tl.tensor,
    learned_sinks: tl.tensor,
    output: tl.tensor,
    decodes: tl.tensor,
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    ATTN: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """Merges one decode's segments in order, for one KV head's group, and stores the output."""
    await_inputs(USE_PDL)
    row, position, table_start, first_segment = _load_entry(decodes, tl.program_id(1))
    if position < 0:
        return
    lanes = tl.arange(0, LANES)
    dims = tl.arange(0, ATTN.padded_size)[None, :]
    heads = tl.program_id(0) * ATTN.group_size + lanes
    in_group = lanes < ATTN.group_size
    state = init_merged_state(learned_sinks, heads, in_group, ATTN.padded_size)
    last_key = _last_visible_key(position, block_tables + table_start, ATTN)
    for segment in tl.range((last_key + ATTN.segment_keys) // ATTN.segment_keys, num_stages=4):
        indices = (first_segment.to(tl.int64) + segment) * (ATTN.group_size * ATTN.kv_heads) + heads
        max_score = tl.load(partial_stats + 2 * indices, mask=in_group, other=0.0)
        exp_sum = tl.load(partial_stats + 2 * indices + 1, mask=in_group, other=1.0)
        acc = tl.load(
            partial_accs + indices[:, None] * ATTN.padded_size + dims,
            mask=in_group[:, None],
            other=0.0,
        )
        state = merge_states(state, (max_score, exp_sum, acc))
    _store_output(output, row.to(tl.int64), heads, in_group, state, ATTN)


@triton.jit
def _load_entry(entries: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Loads the four numbers of one of the metadata's `decodes` or `tiles`."""
    entry = entries + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _last_visible_key(position: tl.tensor, table: tl.tensor, ATTN: tl.tuple) -> tl.tensor:
    """Returns the last position that a decode sees, or -1 if it is padding or sees nothing."""
    last = position
    # The two tests stay apart, because only the first is decided at compile time.
    if ATTN.encoder_only:  # noqa: SIM102
        if position >= 0:
            last = load_num_encoded(table) - 1
    return last


@triton.jit
def _load_lanes(
    qkv: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    lane_mask: tl.tensor,
    ATTN: tl.tuple,
) -> tl.tuple:
    """Returns the lanes' queries, their positions, and pointers to their bias at distance 0."""
    dims = tl.arange(0, ATTN.padded_size)[None, :]
    starts = (rows * ATTN.qkv_heads + heads) * ATTN.head_size
    queries = tl.load(
        qkv + starts[:, None] + dims, mask=lane_mask[:, None] & (dims < ATTN.head_size), other=0.0
    )
    bias_centers = (
        bias + tl.where(lane_mask, heads, 0) * ATTN.bias_width + ATTN.bias_width // 2
        if ATTN.bias_width
        else 0
    )
    return queries, positions, bias_centers


@triton.jit
def _store_output(
    output: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    lane_mask: tl.tensor,
    state: tl.tuple,
    ATTN: tl.tuple,
) -> None:
    dims = tl.arange(0, ATTN.padded_size)[None, :]
    starts = (rows * (ATTN.group_size * ATTN.kv_heads) + heads) * ATTN.head_size
    attended = normalize_state(state, ATTN.encoder_only)
    tl.store(
        output + starts[:, None] + dims, attended, mask=lane_mask[:, None] & (dims < ATTN.head_size)
    )
