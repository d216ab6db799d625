"""Paged attention. A job takes one tile of tokens and one KV head: scores, then softmax, then the mix of values.

A row of a job is one token's query for one head of the KV head's group. Where a tile has too few rows, a job takes on
the next tiles of its span too, and their own jobs do nothing.
"""

from typing import Any, NamedTuple

import numpy as np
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
    keys_offset,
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
from model_engine.kernels.cpu.softmax import VisibleRange, add_bias, exponentiate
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

_PIECES_PER_PASS = 4  # of the context, which stay in the L1 cache for all rows
_AHEAD = 4  # pieces, for prefetching
_FLOATS_PER_PIECE = 4
# that a job should have. A taller causal job computes more that is masked.
_CAUSAL_ROWS, _ENCODED_ROWS = 24, 48

_multiply_band = make_band_matmul(may_read_before=False)
_as_pieces = make_pointer_cast(MatrixSlice)


class AttentionArgs(NamedTuple):
    qkv: FloatPtr
    cache: StoredPtr
    out: FloatPtr
    tiles: QueryTilePtr
    num_tiles: int
    tokens_per_job: int
    heads: int  # in a row of `qkv`
    query_heads: int
    kv_heads: int
    block_size: int
    head_size: int
    sees_encoded: int
    window: int
    sinks: int
    bias: FloatPtr
    bias_width: int  # 0 for none


def tokens_per_job(group: int, sees_encoded: bool) -> int:
    return TOKENS_PER_TILE * max(
        (_ENCODED_ROWS if sees_encoded else _CAUSAL_ROWS) // (TOKENS_PER_TILE * group), 1
    )


def make_attention_call(
    arguments: AttentionArgs, longest_context: int, stored: torch.dtype
) -> KernelCall:
    rows = arguments.tokens_per_job * arguments.query_heads // arguments.kv_heads
    head_pieces = ceil_div(arguments.head_size, LANES)
    context_pieces = max_kv_slices(longest_context, arguments.block_size)
    lists = _FLOATS_PER_PIECE * (2 * head_pieces + 2 * context_pieces + _AHEAD)
    scratch_floats = banded_size(rows, 2 * head_pieces + context_pieces) + rows * LANES + lists
    return KernelCall(
        _attend, arguments, arguments.kv_heads * arguments.num_tiles, scratch_floats, stored
    )


def _attend(arguments: Any, job: Job) -> None:
    call = arguments[0]
    head_blocks, tile = _job_at(call, job.number)
    if (tile.first_position - tile.span_start) % call.tokens_per_job:
        claim(job)
        return
    tokens = min(call.tokens_per_job, tile.span_end - tile.first_position)
    group = call.query_heads // call.kv_heads
    rows = tokens * group
    head_pieces = ceil_div(call.head_size, LANES)
    context = _context_of(call, tile, tokens)
    context_pieces = count_kv_slices(context, call.block_size)

    queries = BandedMatrix(job.scratch, head_pieces)
    mixed = BandedMatrix(queries.data + banded_size(rows, head_pieces), head_pieces)
    scores = BandedMatrix(mixed.data + banded_size(rows, head_pieces), context_pieces)
    totals = scores.data + banded_size(rows, context_pieces)
    key_segments = _as_pieces(totals + rows * LANES)
    value_panels = key_segments + head_pieces
    key_panels = value_panels + head_pieces
    # prefetching runs on from keys to values to the next job's keys
    value_segments = key_panels + context_pieces
    _list_head(call, key_segments, value_panels)
    list_kv_slices(context, head_blocks, key_panels, value_segments)
    _list_next_keys(call, job.number, value_segments + context_pieces)

    _read_queries(call, tile.first_row, tokens, head_blocks.kv_head, queries)
    for first in range(0, context_pieces, _PIECES_PER_PASS):
        count = min(_PIECES_PER_PASS, context_pieces - first)
        stride = slab_stride(call.block_size)
        keys = StoredMatrix(
            call.cache, stride, key_panels + first, count, key_segments, head_pieces, _AHEAD, 0
        )
        for band in range(ceil_div(rows, BAND_ROWS)):
            _multiply_band(queries, keys, from_panel(scores, first), band, rows, False, None)

    for token in range(tokens):
        position = tile.first_position + token
        visible = _sight_of(call, context, position)
        for member in range(group):
            row = token * group + member
            if call.bias_width:
                bias = call.bias + (head_blocks.kv_head * group + member) * call.bias_width
                add_bias(
                    row_pointer(scores, row),
                    key_panels,
                    context_pieces,
                    visible,
                    bias,
                    call.bias_width,
                    position,
                )
            exponentiate(
                row_pointer(scores, row), key_panels, context_pieces, visible, totals + row * LANES
            )

    for first in range(0, context_pieces, _PIECES_PER_PASS):
        count = min(_PIECES_PER_PASS, context_pieces - first)
        stride = slab_stride(call.head_size)
        values = StoredMatrix(
            call.cache, stride, value_panels, head_pieces, value_segments + first, count, 0, _AHEAD
        )
        for band in range(ceil_div(rows, BAND_ROWS)):
            _multiply_band(from_panel(scores, first), values, mixed, band, rows, first > 0, None)

    if claim(job):
        _write_outputs(
            call, tile.first_row, tokens, head_blocks.kv_head, mixed, totals, context_pieces == 0
        )


@jit_helper
def _context_of(call: AttentionArgs, tile: QueryTile, tokens: int) -> KvRange:
    tree_slots = tile.blocks + -tile.span_end
    if call.sees_encoded:
        return KvRange(0, 0, tile.num_encoded, tile.num_encoded, tree_slots)
    resume = _first_seen(call, tile)
    end = tile.first_position + tokens
    sinks, resume = (call.sinks, resume) if call.sinks < resume else (0, 0)
    return KvRange(sinks, resume, end, tile.tree_slots_start, tree_slots)


@jit_helper
def _first_seen(call: AttentionArgs, tile: QueryTile) -> int:
    """Not counting the sinks."""
    return 0 if call.sees_encoded else max(tile.num_encoded, tile.first_position + 1 - call.window)


@jit_helper
def _sight_of(call: AttentionArgs, context: KvRange, position: int) -> VisibleRange:
    first = max(context.resume, position + 1 - call.window)
    end = context.end if call.sees_encoded else position + 1
    is_regular = first <= call.sinks and call.block_size % LANES == 0
    whole_panels = min(end, context.tree_slots_start) // LANES if is_regular else 0
    return VisibleRange(call.sinks, max(call.sinks, context.resume), first, end, whole_panels)


@jit_helper
def _list_head(call: AttentionArgs, key_segments: SlicePtr, value_panels: SlicePtr) -> None:
    for piece, start in enumerate(range(0, call.head_size, LANES)):
        length = min(LANES, call.head_size - start)
        key_segments[piece] = MatrixSlice(
            slab_offset(start, 0, call.head_size, call.block_size), length
        )
        value_panels[piece] = MatrixSlice(
            slab_offset(0, start, call.block_size, call.head_size), length
        )


@jit_helper
def _list_next_keys(call: AttentionArgs, job_number: int, pieces: SlicePtr) -> None:
    head_blocks, tile = _job_at(call, (job_number + 1) % (call.kv_heads * call.num_tiles))
    first = _first_seen(call, tile) // call.block_size
    last = (
        max(tile.num_encoded - 1, 0) if call.sees_encoded else tile.first_position
    ) // call.block_size
    for ahead in range(_AHEAD):
        pieces[ahead] = MatrixSlice(keys_offset(head_blocks, min(first + ahead, last)), 0)


@jit_helper
def _job_at(call: AttentionArgs, number: int) -> tuple[KvHeadBlocks, QueryTile]:
    tile = call.tiles[number % call.num_tiles]
    return KvHeadBlocks(
        tile.blocks, number // call.num_tiles, call.kv_heads, call.block_size, call.head_size
    ), tile


@jit_helper
def _read_queries(
    call: AttentionArgs, first_row: int, tokens: int, kv_head: int, queries: BandedMatrix
) -> None:
    group = call.query_heads // call.kv_heads
    head_size = call.head_size
    scale = LOG2_E / np.sqrt(call.head_size)
    for token in range(tokens):
        first_head = (first_row + token) * call.heads + kv_head * group
        for member in range(group):
            source = call.qkv + (first_head + member) * head_size
            target = row_pointer(queries, token * group + member)
            for panel in range(queries.num_panels):
                column = panel * LANES
                store(
                    target + panel * PANEL_STRIDE,
                    load_up_to(source + column, head_size - column) * scale,
                )


@jit_helper
def _write_outputs(
    call: AttentionArgs,
    first_row: int,
    tokens: int,
    kv_head: int,
    mixed: BandedMatrix,
    totals: FloatPtr,
    saw_nothing: bool,
) -> None:
    group = call.query_heads // call.kv_heads
    head_size = call.head_size
    for token in range(tokens):
        first_head = (first_row + token) * call.query_heads + kv_head * group
        for member in range(group):
            row = token * group + member
            source = row_pointer(mixed, row)
            target = call.out + (first_head + member) * head_size
            total = lane_sum(load(totals + row * LANES))
            for panel in range(mixed.num_panels):
                mean = splat(0) if saw_nothing else load(source + panel * PANEL_STRIDE) / total
                store_up_to(target + panel * LANES, head_size - panel * LANES, mean)
