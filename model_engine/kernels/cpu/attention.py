"""The paged attention kernel, for prefill and decode alike.

A job takes one query tile and one KV head, and computes `Q @ K.T`, the softmax and `P @ V` in turn.
It keeps whole rows of scores, so there is no online softmax. A row of those matmuls is one token's
query for one of the query heads that share the KV head (its GQA group).

Where that gives a tile too few rows, a job also computes the next tiles of its span, and their own
jobs do nothing. `operands.py` defines *panel*, *segment* and *band*, and `kv_slices.py` *KV slice*.
"""

from typing import Any, NamedTuple

import torch

from model_engine.kernels.cpu.attention_metadata import (
    TOKENS_PER_TILE,
    QueryTile,
    QueryTilePtr,
    slab_offset,
    slab_stride,
)
from model_engine.kernels.cpu.jit import FloatPtr, StoredPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.kv_slices import (
    KvHeadBlocks,
    KvRange,
    count_kv_slices,
    key_slab_offset,
    list_kv_slices,
    max_kv_slices,
)
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    MatrixSlice,
    SlicePtr,
    StoredMatrix,
    banded_size,
    ceil_div,
    from_panel,
    row_pointer,
)
from model_engine.kernels.cpu.pointers import make_pointer_cast
from model_engine.kernels.cpu.softmax import VisibleRange, add_position_bias, exponentiate, soft_cap
from model_engine.kernels.cpu.tile import make_band_matmul
from model_engine.kernels.cpu.vectors import (
    LOG2_E,
    lane_sum,
    load,
    load_up_to,
    splat,
    store,
    store_up_to,
)

_SLICES_PER_PASS = 4  # this many KV slices stay in the L1 cache while every row uses them
_SLICES_AHEAD = 4  # the prefetch distance
_FLOATS_PER_SLICE = 4  # the size of a MatrixSlice in scratch memory
# A job aims at this many rows. A causal job has fewer, as a taller one computes more masked scores.
_CAUSAL_ROWS = 24
_ENCODED_ROWS = 48

_multiply_band = make_band_matmul(may_read_before=False)
_as_slices = make_pointer_cast(MatrixSlice)


class AttentionArgs(NamedTuple):
    """The arguments of the attention kernel."""

    qkv: FloatPtr
    cache: StoredPtr
    out: FloatPtr
    tiles: QueryTilePtr
    num_tiles: int
    tokens_per_job: int  # a multiple of TOKENS_PER_TILE
    num_qkv_heads: int  # all the heads in a row of `qkv`
    num_query_heads: int
    num_kv_heads: int
    block_size: int
    head_size: int
    sees_encoded: int  # 1 for `attend_encoded`, 0 for causal attention
    window_size: int
    num_sinks: int
    scale: float
    softcap: float  # 0 for none
    bias: FloatPtr  # the relative position bias, [query heads, bias_width]
    bias_width: int  # 0 for no bias


def choose_tokens_per_job(group_size: int, sees_encoded: bool) -> int:
    """Returns how many tokens a job takes, if `group_size` query heads share each KV head."""
    target_rows = _ENCODED_ROWS if sees_encoded else _CAUSAL_ROWS
    return TOKENS_PER_TILE * max(target_rows // (TOKENS_PER_TILE * group_size), 1)


def make_attention_call(
    args: AttentionArgs, max_context_len: int, kv_dtype: torch.dtype
) -> KernelCall:
    """Returns a call with a job for each KV head and query tile, and sizes its scratch memory."""
    num_rows = args.tokens_per_job * args.num_query_heads // args.num_kv_heads
    num_head_slices = ceil_div(args.head_size, LANES)
    num_kv_slices = max_kv_slices(max_context_len, args.block_size)
    matrix_floats = banded_size(num_rows, 2 * num_head_slices + num_kv_slices)
    list_floats = _FLOATS_PER_SLICE * (2 * num_head_slices + 2 * num_kv_slices + _SLICES_AHEAD)
    scratch_floats = matrix_floats + num_rows * LANES + list_floats
    return KernelCall(_attend, args, args.num_kv_heads * args.num_tiles, scratch_floats, kv_dtype)


def _attend(args_ptr: Any, job: Job) -> None:
    """Computes one job: the attention of a few tokens, for the query heads of one KV head."""
    args = args_ptr[0]
    head_blocks, tile = _locate_job(args, job.number)
    if (tile.first_position - tile.span_start) % args.tokens_per_job:
        claim(job)  # an earlier tile's job computes this tile
        return
    num_tokens = min(args.tokens_per_job, tile.span_end - tile.first_position)
    group_size = args.num_query_heads // args.num_kv_heads
    num_rows = num_tokens * group_size
    num_head_slices = ceil_div(args.head_size, LANES)
    kv_range = _find_kv_range(args, tile, num_tokens)
    num_kv_slices = count_kv_slices(kv_range, args.block_size)

    # The scratch memory holds three matrices, the softmax's sums and four lists of slices.
    queries = BandedMatrix(job.scratch, num_head_slices)
    outputs = BandedMatrix(queries.data + banded_size(num_rows, num_head_slices), num_head_slices)
    scores = BandedMatrix(outputs.data + banded_size(num_rows, num_head_slices), num_kv_slices)
    exp_sums = scores.data + banded_size(num_rows, num_kv_slices)
    key_segments = _as_slices(exp_sums + num_rows * LANES)
    value_panels = key_segments + num_head_slices
    # These lists adjoin, so that prefetching runs on from keys to values to the next job's keys.
    key_panels = value_panels + num_head_slices
    value_segments = key_panels + num_kv_slices
    _list_head_slices(args, key_segments, value_panels)
    list_kv_slices(kv_range, head_blocks, key_panels, value_segments)
    _list_next_keys(args, job.number, value_segments + num_kv_slices)

    # The first matmul is scores = Q @ K.T.
    _pack_queries(args, tile.first_row, num_tokens, head_blocks.kv_head, queries)
    for first in range(0, num_kv_slices, _SLICES_PER_PASS):
        count = min(_SLICES_PER_PASS, num_kv_slices - first)
        keys = StoredMatrix(
            data=args.cache,
            stride=slab_stride(args.block_size),
            panels=key_panels + first,
            num_panels=count,
            segments=key_segments,
            num_segments=num_head_slices,
            panels_ahead=_SLICES_AHEAD,
            segments_ahead=0,
        )
        for band in range(ceil_div(num_rows, BAND_ROWS)):
            part = from_panel(scores, first)
            _multiply_band(queries, keys, part, band, num_rows, accumulate=False, scales=None)

    # The scores become P, the softmax's numerators. `_write_outputs` divides by their sum.
    for token in range(num_tokens):
        position = tile.first_position + token
        visible = _find_visible_range(args, kv_range, position)
        for head in range(group_size):
            row = token * group_size + head
            if args.softcap:
                soft_cap(row_pointer(scores, row), num_kv_slices, args.softcap)
            if args.bias_width:
                add_position_bias(
                    scores=row_pointer(scores, row),
                    panels=key_panels,
                    num_panels=num_kv_slices,
                    visible=visible,
                    bias=args.bias + (head_blocks.kv_head * group_size + head) * args.bias_width,
                    width=args.bias_width,
                    query_position=position,
                )
            row_scores = row_pointer(scores, row)
            exponentiate(row_scores, key_panels, num_kv_slices, visible, exp_sums + row * LANES)

    # The second matmul is outputs = P @ V.
    for first in range(0, num_kv_slices, _SLICES_PER_PASS):
        count = min(_SLICES_PER_PASS, num_kv_slices - first)
        values = StoredMatrix(
            data=args.cache,
            stride=slab_stride(args.head_size),
            panels=value_panels,
            num_panels=num_head_slices,
            segments=value_segments + first,
            num_segments=count,
            panels_ahead=0,
            segments_ahead=_SLICES_AHEAD,
        )
        for band in range(ceil_div(num_rows, BAND_ROWS)):
            part = from_panel(scores, first)
            _multiply_band(part, values, outputs, band, num_rows, accumulate=first > 0, scales=None)

    if claim(job):
        _write_outputs(
            args,
            first_row=tile.first_row,
            num_tokens=num_tokens,
            kv_head=head_blocks.kv_head,
            outputs=outputs,
            exp_sums=exp_sums,
            has_no_keys=num_kv_slices == 0,
        )


@jit_helper
def _locate_job(args: AttentionArgs, job_number: int) -> tuple[KvHeadBlocks, QueryTile]:
    """Returns a job's KV head and query tile. The jobs of one KV head are consecutive."""
    tile = args.tiles[job_number % args.num_tiles]
    head_blocks = KvHeadBlocks(
        block_table=tile.block_table,
        kv_head=job_number // args.num_tiles,
        num_kv_heads=args.num_kv_heads,
        block_size=args.block_size,
        head_size=args.head_size,
    )
    return head_blocks, tile


@jit_helper
def _find_kv_range(args: AttentionArgs, tile: QueryTile, num_tokens: int) -> KvRange:
    """Returns the positions that any of the job's tokens attends to."""
    tree_slots = tile.block_table + -tile.span_end
    if args.sees_encoded:
        return KvRange(0, 0, tile.num_encoded, tile.num_encoded, tree_slots)
    start = _first_visible(args, tile)
    end = tile.first_position + num_tokens
    # If the window reaches the sinks, there is no gap, and the range starts at position 0.
    num_sinks, start = (args.num_sinks, start) if args.num_sinks < start else (0, 0)
    return KvRange(num_sinks, start, end, tile.tree_slots_start, tree_slots)


@jit_helper
def _first_visible(args: AttentionArgs, tile: QueryTile) -> int:
    """Returns the first position that the tile's first token attends to, apart from the sinks."""
    if args.sees_encoded:
        return 0
    return max(tile.num_encoded, tile.first_position + 1 - args.window_size)


@jit_helper
def _find_visible_range(args: AttentionArgs, kv_range: KvRange, position: int) -> VisibleRange:
    """Returns the mask for the query at `position`."""
    first = max(kv_range.start, position + 1 - args.window_size)
    end = kv_range.end if args.sees_encoded else position + 1
    has_full_panels = first <= args.num_sinks and args.block_size % LANES == 0
    num_unmasked_panels = min(end, kv_range.tree_slots_start) // LANES if has_full_panels else 0
    after_gap = max(args.num_sinks, kv_range.start)
    return VisibleRange(args.num_sinks, after_gap, first, end, num_unmasked_panels)


@jit_helper
def _list_head_slices(args: AttentionArgs, key_segments: SlicePtr, value_panels: SlicePtr) -> None:
    """Lists the slices of the head dimension: the keys' segments, and the values' panels."""
    for index, start in enumerate(range(0, args.head_size, LANES)):
        length = min(LANES, args.head_size - start)
        key_offset = slab_offset(start, 0, args.head_size, args.block_size)
        key_segments[index] = MatrixSlice(key_offset, length)
        value_offset = slab_offset(0, start, args.block_size, args.head_size)
        value_panels[index] = MatrixSlice(value_offset, length)


@jit_helper
def _list_next_keys(args: AttentionArgs, job_number: int, slices: SlicePtr) -> None:
    """Lists the keys of the next job's first blocks, for the end of this job to prefetch."""
    head_blocks, tile = _locate_job(args, (job_number + 1) % (args.num_kv_heads * args.num_tiles))
    first_block = _first_visible(args, tile) // args.block_size
    last_position = max(tile.num_encoded - 1, 0) if args.sees_encoded else tile.first_position
    last_block = last_position // args.block_size
    for ahead in range(_SLICES_AHEAD):
        block = min(first_block + ahead, last_block)
        slices[ahead] = MatrixSlice(key_slab_offset(head_blocks, block), 0)


@jit_helper
def _pack_queries(
    args: AttentionArgs, first_row: int, num_tokens: int, kv_head: int, queries: BandedMatrix
) -> None:
    """Packs the job's queries, times the scale and log2(e), for a softmax in base 2."""
    group_size = args.num_query_heads // args.num_kv_heads
    head_size = args.head_size
    scale = LOG2_E * args.scale
    for token in range(num_tokens):
        first_head = (first_row + token) * args.num_qkv_heads + kv_head * group_size
        for head in range(group_size):
            source = args.qkv + (first_head + head) * head_size
            target = row_pointer(queries, token * group_size + head)
            for panel in range(queries.num_panels):
                column = panel * LANES
                query = load_up_to(source + column, head_size - column) * scale
                store(target + panel * PANEL_STRIDE, query)


@jit_helper
def _write_outputs(
    args: AttentionArgs,
    first_row: int,
    num_tokens: int,
    kv_head: int,
    outputs: BandedMatrix,
    exp_sums: FloatPtr,
    has_no_keys: bool,
) -> None:
    """Writes each row of `outputs`, divided by its softmax denominator, or zeros if no keys."""
    group_size = args.num_query_heads // args.num_kv_heads
    head_size = args.head_size
    for token in range(num_tokens):
        first_head = (first_row + token) * args.num_query_heads + kv_head * group_size
        for head in range(group_size):
            row = token * group_size + head
            source = row_pointer(outputs, row)
            target = args.out + (first_head + head) * head_size
            total = lane_sum(load(exp_sums + row * LANES))
            for panel in range(outputs.num_panels):
                result = splat(0) if has_no_keys else load(source + panel * PANEL_STRIDE) / total
                store_up_to(target + panel * LANES, head_size - panel * LANES, result)
