"""Paged attention. A job takes one tile of tokens and one KV head: scores, then softmax, then the mix of values.

A row of a job is one token's query for one head of the KV head's group.
"""

from typing import Any, NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import Floats, Stored, helper, shared
from model_engine.kernels.cpu.jobs import Call, Job, claim
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    STRIP_STRIDE,
    Banded,
    Piece,
    Pieces,
    StoredMatrix,
    banded_size,
    ceil_div,
    from_strip,
    row_of,
)
from model_engine.kernels.cpu.paging import TOKENS_PER_TILE, QueryTile, QueryTiles, slab_offset, slab_stride
from model_engine.kernels.cpu.pointers import as_pointer_to
from model_engine.kernels.cpu.product import multiplier
from model_engine.kernels.cpu.softmax import Sight, exponentiate
from model_engine.kernels.cpu.vectors import LOG2_E, lane_sum, load, load_up_to, store, store_up_to

_PIECES_PER_PASS = 4  # of the context, which stay in the L1 cache for all rows
_AHEAD = 4  # pieces, for prefetching
_FLOATS_PER_PIECE = 4

_multiply_band = multiplier(may_read_before=False)
_as_pieces = as_pointer_to(Piece)


class Attend(NamedTuple):
    qkv: Floats
    cache: Stored
    out: Floats
    tiles: QueryTiles
    num_tiles: int
    query_heads: int
    kv_heads: int
    block_size: int
    head_size: int
    window: int
    sinks: int


class Gap(NamedTuple):
    """The positions between the sinks and the window."""

    start: int
    stop: int


def attend_call(arguments: Attend, longest_context: int) -> Call:
    rows = TOKENS_PER_TILE * arguments.query_heads // arguments.kv_heads
    head_pieces = ceil_div(arguments.head_size, LANES)
    context_pieces = _count_pieces(longest_context, arguments.block_size) + 1  # a gap can cut a piece in two
    lists = _FLOATS_PER_PIECE * (2 * head_pieces + 2 * context_pieces + _AHEAD)
    scratch_floats = banded_size(rows, 2 * head_pieces + context_pieces) + rows * LANES + lists
    return Call(_attend, arguments, arguments.kv_heads * arguments.num_tiles, scratch_floats)


@shared
def _count_pieces(tokens: int, block_size: int) -> int:
    """The context is cut at the end of each block, and every LANES tokens within one."""
    return tokens // block_size * ceil_div(block_size, LANES) + ceil_div(tokens % block_size, LANES)


@helper
def _gap_for(call: Attend, position: int) -> Gap:
    return Gap(call.sinks, max(call.sinks, position + 1 - call.window))


@helper
def _count_visible_pieces(end: int, gap: Gap, block_size: int) -> int:
    if gap.start == gap.stop:
        return _count_pieces(end, block_size)
    skipped = _count_pieces(gap.stop + 1, block_size) - 1
    return _count_pieces(gap.start, block_size) + _count_pieces(end, block_size) - skipped


def _attend(arguments: Any, job: Job) -> None:
    call = arguments[0]
    kv_head, tile = _job_at(call, job.number)
    group = call.query_heads // call.kv_heads
    rows, head_pieces = tile.num_tokens * group, ceil_div(call.head_size, LANES)
    gap = _gap_for(call, tile.first_position)
    context_pieces = _count_visible_pieces(tile.first_position + tile.num_tokens, gap, call.block_size)

    queries = Banded(job.scratch, head_pieces)
    mixed = Banded(queries.data + banded_size(rows, head_pieces), head_pieces)
    scores = Banded(mixed.data + banded_size(rows, head_pieces), context_pieces)
    totals = scores.data + banded_size(rows, context_pieces)
    key_segments = _as_pieces(totals + rows * LANES)
    value_strips = key_segments + head_pieces
    key_strips = value_strips + head_pieces
    value_segments = key_strips + context_pieces  # prefetching runs on from keys to values to the next job's keys
    _list_head(call, key_segments, value_strips)
    _list_context(call, tile, kv_head, gap, key_strips, value_segments)
    _list_next_keys(call, job.number, value_segments + context_pieces)

    _read_queries(call, tile, kv_head, queries)
    for first in range(0, context_pieces, _PIECES_PER_PASS):
        count, stride = min(_PIECES_PER_PASS, context_pieces - first), slab_stride(call.block_size)
        keys = StoredMatrix(call.cache, stride, key_strips + first, count, key_segments, head_pieces, _AHEAD, 0)
        for band in range(ceil_div(rows, BAND_ROWS)):
            _multiply_band(queries, keys, from_strip(scores, first), band, rows, False)

    for row in range(rows):
        position = tile.first_position + row // group
        sight = Sight(gap.start, gap.stop, _gap_for(call, position).stop, position + 1)
        exponentiate(row_of(scores, row), key_strips, context_pieces, sight, totals + row * LANES)

    for first in range(0, context_pieces, _PIECES_PER_PASS):
        count, stride = min(_PIECES_PER_PASS, context_pieces - first), slab_stride(call.head_size)
        values = StoredMatrix(call.cache, stride, value_strips, head_pieces, value_segments + first, count, 0, _AHEAD)
        for band in range(ceil_div(rows, BAND_ROWS)):
            _multiply_band(from_strip(scores, first), values, mixed, band, rows, first > 0)

    if claim(job):
        _write_outputs(call, tile, kv_head, mixed, totals)


@helper
def _list_head(call: Attend, key_segments: Pieces, value_strips: Pieces) -> None:
    for piece, start in enumerate(range(0, call.head_size, LANES)):
        length = min(LANES, call.head_size - start)
        key_segments[piece] = Piece(slab_offset(start, 0, call.head_size, call.block_size), length)
        value_strips[piece] = Piece(slab_offset(0, start, call.block_size, call.head_size), length)


@helper
def _list_context(
    call: Attend, tile: QueryTile, kv_head: int, gap: Gap, key_strips: Pieces, value_segments: Pieces
) -> None:
    block_size, head_size, slab = call.block_size, call.head_size, call.block_size * call.head_size
    end, piece = tile.first_position + tile.num_tokens, 0
    sinks_end, resume = (gap.start, gap.stop) if gap.start < gap.stop else (0, 0)
    for first, stop in ((0, sinks_end), (resume, end)):
        remaining, block, token = stop - first, first // block_size, first % block_size
        while remaining:
            keys = _keys_offset(call, tile.blocks[block], kv_head)
            values, length = keys + call.kv_heads * slab, min(LANES - token % LANES, block_size - token, remaining)
            key_strips[piece] = Piece(keys + slab_offset(0, token, head_size, block_size), length)
            value_segments[piece] = Piece(values + slab_offset(token, 0, block_size, head_size), length)
            remaining, piece, token = remaining - length, piece + 1, token + length
            if token == block_size:
                block, token = block + 1, 0


@helper
def _list_next_keys(call: Attend, job_number: int, pieces: Pieces) -> None:
    kv_head, tile = _job_at(call, (job_number + 1) % (call.kv_heads * call.num_tiles))
    first, last = (
        max(0, tile.first_position + 1 - call.window) // call.block_size,
        tile.first_position // call.block_size,
    )
    for ahead in range(_AHEAD):
        pieces[ahead] = Piece(_keys_offset(call, tile.blocks[min(first + ahead, last)], kv_head), 0)


@helper
def _job_at(call: Attend, number: int) -> tuple[int, QueryTile]:
    return number // call.num_tiles, call.tiles[number % call.num_tiles]


@helper
def _keys_offset(call: Attend, block: int, kv_head: int) -> int:
    return (2 * block * call.kv_heads + kv_head) * call.block_size * call.head_size


@helper
def _read_queries(call: Attend, tile: QueryTile, kv_head: int, queries: Banded) -> None:
    group, head_size, scale = call.query_heads // call.kv_heads, call.head_size, LOG2_E / np.sqrt(call.head_size)
    for token in range(tile.num_tokens):
        first_head = (tile.first_row + token) * (call.query_heads + 2 * call.kv_heads) + kv_head * group
        for member in range(group):
            source, target = call.qkv + (first_head + member) * head_size, row_of(queries, token * group + member)
            for strip in range(queries.num_strips):
                column = strip * LANES
                store(target + strip * STRIP_STRIDE, load_up_to(source + column, head_size - column) * scale)


@helper
def _write_outputs(call: Attend, tile: QueryTile, kv_head: int, mixed: Banded, totals: Floats) -> None:
    group, head_size = call.query_heads // call.kv_heads, call.head_size
    for token in range(tile.num_tokens):
        first_head = (tile.first_row + token) * call.query_heads + kv_head * group
        for member in range(group):
            row = token * group + member
            source, target = row_of(mixed, row), call.out + (first_head + member) * head_size
            total = lane_sum(load(totals + row * LANES))
            for strip in range(mixed.num_strips):
                column = strip * LANES
                store_up_to(target + column, head_size - column, load(source + strip * STRIP_STRIDE) / total)
