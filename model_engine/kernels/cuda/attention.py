"""Causal paged attention.

A context is cut into *segments* at fixed positions. Each is summed from nothing, and the results are merged in order.
A prefill tile does that in one program. A decode has too few rows to fill the GPU that way, so its segments go to
different programs and a second kernel merges them, which gives the same bits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.messages import Window
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.paging import ROWS_PER_TILE, SEGMENT_KEYS, Paging
from model_engine.kernels.cuda.softmax import merge, no_sums, sum_segment, weighted_mean

SMALLEST_DOT_SIZE = 16


class Program(NamedTuple):
    lanes: int
    warps: int
    stages: int


def choose_programs(element_bytes: int, padded_size: int) -> tuple[int, Program, Program]:
    """The keys in a range, then the programs for prefill and decode. Both must add up a lane in one order."""
    if element_bytes == 4 or padded_size > 128:  # more lanes would not fit their operands and sums in registers
        return 32, Program(16, 4, 3), Program(16, 4, 3)
    return 64, Program(64, 4, 3), Program(64, 4, 3)


class Head(NamedTuple):
    """What the kernels are compiled for. It sets the order of sums, so none of it may depend on the batch."""

    size: int
    padded_size: int
    group: int  # query heads for each KV head
    kv_heads: int
    tokens_per_block: int
    scale: float  # for exp2
    keys: int  # in a range
    segment_keys: int
    window: int  # 0 for none
    sinks: int


def attend(qkv: Tensor, cache: Tensor, paging: Paging, window: Window | None) -> Tensor:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    query_heads = heads - 2 * kv_heads
    padded_size = max(SMALLEST_DOT_SIZE, triton.next_power_of_2(head_size))
    keys, prefill, decode = choose_programs(cache.element_size(), padded_size)
    scale = math.log2(math.e) / math.sqrt(head_size)
    sizes = head_size, padded_size, query_heads // kv_heads, kv_heads, tokens_per_block
    head = Head(*sizes, scale, keys, SEGMENT_KEYS, *window or Window(0))
    options = {"HEAD": Head(*map(tl.constexpr, head)), **launch_options()}

    output, shape = qkv.new_empty(rows, query_heads * head_size), paging.shape
    if shape.tiles:
        _prefill_kernel[kv_heads, triton.cdiv(ROWS_PER_TILE * head.group, prefill.lanes), shape.tiles](
            qkv,
            cache,
            output,
            paging.tiles,
            paging.block_tables,
            prefill.lanes,
            num_warps=prefill.warps,
            num_stages=prefill.stages,
            **options,
        )
    if shape.decodes:
        mixed = qkv.new_empty(shape.segments, query_heads, padded_size, dtype=torch.float32)
        statistics = mixed.new_empty(shape.segments, query_heads, 2)
        # Enough to fill the GPU, and always a few, so that one long context does not hold a whole batch up.
        programs_per_context = min(max(256 // shape.decodes, 4), 32)
        _segments_kernel[kv_heads * triton.cdiv(head.group, decode.lanes), shape.decodes, programs_per_context](
            qkv,
            cache,
            mixed,
            statistics,
            paging.decodes,
            paging.block_tables,
            decode.lanes,
            num_warps=decode.warps,
            num_stages=decode.stages,
            **options,
        )
        _merge_kernel[kv_heads, shape.decodes](
            mixed, statistics, output, paging.decodes, LANES=triton.next_power_of_2(head.group), **options
        )
    return output


@triton.jit
def _prefill_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    HEAD: tl.tuple,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    kv_head, first_lane = tl.program_id(0), tl.program_id(1) * LANES
    first_row, first_position, table_start, num_rows = _entry(tiles, tl.program_id(2))
    if first_lane >= num_rows * HEAD.group:
        return
    lanes = first_lane + tl.arange(0, LANES)
    rows, heads = first_row.to(tl.int64) + lanes // HEAD.group, kv_head * HEAD.group + lanes % HEAD.group
    in_tile = lanes < num_rows * HEAD.group
    queries = _load_queries(qkv, rows, heads, in_tile, HEAD)
    positions = first_position + lanes // HEAD.group
    head_cache, table = cache + kv_head * HEAD.tokens_per_block * HEAD.size, block_tables + table_start

    sums = no_sums(LANES, HEAD.padded_size)
    earliest = first_position + first_lane // HEAD.group
    seen_by_all = 0 if HEAD.window else earliest // HEAD.segment_keys * HEAD.segment_keys
    end = first_position + tl.minimum(num_rows, (first_lane + LANES - 1) // HEAD.group + 1)
    for start in range(0, seen_by_all, HEAD.segment_keys):
        stop = start + HEAD.segment_keys
        sums = merge(sums, sum_segment(queries, positions, earliest, head_cache, table, start, stop, HEAD, False))
    for start in range(seen_by_all, end, HEAD.segment_keys):
        stop = tl.minimum(start + HEAD.segment_keys, end)
        sums = merge(sums, sum_segment(queries, positions, earliest, head_cache, table, start, stop, HEAD, True))
    _store_output(output, rows, heads, in_tile, sums, HEAD)


@triton.jit
def _segments_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    mixed: tl.tensor,
    statistics: tl.tensor,
    decodes: tl.tensor,
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    HEAD: tl.tuple,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, position, table_start, first_segment = _entry(decodes, tl.program_id(1))
    if tl.program_id(2) * HEAD.segment_keys > position:
        return
    kv_head, lanes = tl.program_id(0) % HEAD.kv_heads, tl.program_id(0) // HEAD.kv_heads * LANES + tl.arange(0, LANES)
    heads, in_group = kv_head * HEAD.group + lanes, lanes < HEAD.group
    queries = _load_queries(qkv, row.to(tl.int64), heads, in_group, HEAD)
    positions = tl.full([LANES], position, tl.int32)
    head_cache, table = cache + kv_head * HEAD.tokens_per_block * HEAD.size, block_tables + table_start

    for segment in range(tl.program_id(2), position // HEAD.segment_keys + 1, tl.num_programs(2)):
        start = segment * HEAD.segment_keys
        stop = tl.minimum(start + HEAD.segment_keys, position + 1)
        sums = sum_segment(queries, positions, position, head_cache, table, start, stop, HEAD, True)
        places = (first_segment + segment).to(tl.int64) * (HEAD.group * HEAD.kv_heads) + heads
        tl.store(statistics + 2 * places, sums[0], mask=in_group)
        tl.store(statistics + 2 * places + 1, sums[1], mask=in_group)
        dims = tl.arange(0, HEAD.padded_size)[None, :]
        tl.store(mixed + places[:, None] * HEAD.padded_size + dims, sums[2], mask=in_group[:, None])


@triton.jit
def _merge_kernel(
    mixed: tl.tensor,
    statistics: tl.tensor,
    output: tl.tensor,
    decodes: tl.tensor,
    LANES: tl.constexpr,
    HEAD: tl.tuple,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, position, _, first_segment = _entry(decodes, tl.program_id(1))
    if position < 0:
        return
    lanes, dims = tl.arange(0, LANES), tl.arange(0, HEAD.padded_size)[None, :]
    heads, in_group = tl.program_id(0) * HEAD.group + lanes, lanes < HEAD.group
    sums = no_sums(LANES, HEAD.padded_size)
    for segment in tl.range(position // HEAD.segment_keys + 1, num_stages=4):
        places = (first_segment.to(tl.int64) + segment) * (HEAD.group * HEAD.kv_heads) + heads
        maximum = tl.load(statistics + 2 * places, mask=in_group, other=0.0)
        total = tl.load(statistics + 2 * places + 1, mask=in_group, other=1.0)
        values = tl.load(mixed + places[:, None] * HEAD.padded_size + dims, mask=in_group[:, None], other=0.0)
        sums = merge(sums, (maximum, total, values))
    _store_output(output, row.to(tl.int64), heads, in_group, sums, HEAD)


@triton.jit
def _entry(entries: tl.tensor, index: tl.tensor) -> tl.tuple:
    entry = entries + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _load_queries(qkv: tl.tensor, rows: tl.tensor, heads: tl.tensor, used: tl.tensor, HEAD: tl.tuple) -> tl.tensor:
    dims = tl.arange(0, HEAD.padded_size)[None, :]
    starts = (rows * ((HEAD.group + 2) * HEAD.kv_heads) + heads) * HEAD.size
    return tl.load(qkv + starts[:, None] + dims, mask=used[:, None] & (dims < HEAD.size), other=0.0)


@triton.jit
def _store_output(
    output: tl.tensor, rows: tl.tensor, heads: tl.tensor, used: tl.tensor, sums: tl.tuple, HEAD: tl.tuple
) -> None:
    dims = tl.arange(0, HEAD.padded_size)[None, :]
    starts = (rows * (HEAD.group * HEAD.kv_heads) + heads) * HEAD.size
    tl.store(output + starts[:, None] + dims, weighted_mean(sums), mask=used[:, None] & (dims < HEAD.size))
