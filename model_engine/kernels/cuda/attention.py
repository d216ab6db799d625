"""Paged attention: causal, or over the places that hold an encoder's output.

A context is cut into *segments* at fixed positions. Each is summed from nothing, and the results are merged in order.
A prefill tile does that in one program. A decode has too few rows to fill the GPU that way, so its segments go to
different programs and a second kernel merges them, which gives the same bits.
"""

import math
from typing import Any, NamedTuple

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
from model_engine.kernels.cuda.fp8 import readable
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.softmax import (
    count_encoded,
    merge,
    no_sums,
    sum_segment,
    weighted_mean,
)
from model_engine.kernels.cuda.tiles import AttentionTile

SMALLEST_DOT_SIZE = 16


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
    row_heads: int  # of `qkv`
    bias_width: int  # 0 for none
    window: int = 0  # likewise
    sinks: int = 0
    sees_encoded: bool = False  # and nothing else
    # These two may depend on the batch, since they change only which keys are read.
    skips_encoded: bool = False
    supports_tree_slots: bool = False


def attend(
    qkv: Tensor,
    cache: Tensor,
    attn_metadata: CudaAttentionMetadata,
    tile: AttentionTile,
    window: SlidingWindow | None,
    bias: Tensor | None,
) -> Tensor:
    size, sinks = window or SlidingWindow(0)
    sight = {
        "skips_encoded": attn_metadata.shape.has_encoded,
        "supports_tree_slots": attn_metadata.shape.has_tree_slots,
    }
    return _attend(
        qkv,
        qkv.shape[1] - 2 * cache.shape[2],
        cache,
        attn_metadata,
        tile,
        bias,
        window=size,
        sinks=sinks,
        **sight,
    )


def attend_encoded(
    qkv: Tensor,
    query_heads: int,
    cache: Tensor,
    attn_metadata: CudaAttentionMetadata,
    tile: AttentionTile,
    bias: Tensor | None,
) -> Tensor:
    return _attend(qkv, query_heads, cache, attn_metadata, tile, bias, sees_encoded=True)


def _attend(
    qkv: Tensor,
    query_heads: int,
    cache: Tensor,
    attn_metadata: CudaAttentionMetadata,
    tile: AttentionTile,
    bias: Tensor | None,
    **sight: Any,
) -> Tensor:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    padded_size = max(SMALLEST_DOT_SIZE, triton.next_power_of_2(head_size))
    keys, prefill, decode = tile
    scale = math.log2(math.e) / math.sqrt(head_size)
    sizes = head_size, padded_size, query_heads // kv_heads, kv_heads, tokens_per_block
    head = Head(
        *sizes, scale, keys, SEGMENT_KEYS, heads, 0 if bias is None else bias.shape[1], **sight
    )
    options = {"HEAD": Head(*map(tl.constexpr, head)), **launch_options()}

    output = qkv.new_empty(rows, query_heads * head_size)
    shape = attn_metadata.shape
    if shape.tiles:
        _prefill_kernel[
            kv_heads, triton.cdiv(ROWS_PER_TILE * head.group, prefill.lanes), shape.tiles
        ](
            qkv,
            readable(cache),
            bias,
            output,
            attn_metadata.tiles,
            attn_metadata.block_tables,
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
        _segments_kernel[
            kv_heads * triton.cdiv(head.group, decode.lanes), shape.decodes, programs_per_context
        ](
            qkv,
            readable(cache),
            bias,
            mixed,
            statistics,
            attn_metadata.decodes,
            attn_metadata.block_tables,
            decode.lanes,
            num_warps=decode.warps,
            num_stages=decode.stages,
            **options,
        )
        _merge_kernel[kv_heads, shape.decodes](
            mixed,
            statistics,
            output,
            attn_metadata.decodes,
            attn_metadata.block_tables,
            triton.next_power_of_2(head.group),
            **options,
        )
    return output


@triton.jit
def _prefill_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    HEAD: tl.tuple,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    kv_head = tl.program_id(0)
    first_lane = tl.program_id(1) * LANES
    first_row, first_position, table_start, num_rows = _entry(tiles, tl.program_id(2))
    if first_lane >= num_rows * HEAD.group:
        return
    lanes = first_lane + tl.arange(0, LANES)
    rows = first_row.to(tl.int64) + lanes // HEAD.group
    heads = kv_head * HEAD.group + lanes % HEAD.group
    in_tile = lanes < num_rows * HEAD.group
    own = _load_lanes(qkv, bias, rows, heads, first_position + lanes // HEAD.group, in_tile, HEAD)
    head_cache = cache + kv_head * HEAD.tokens_per_block * HEAD.size
    table = block_tables + table_start

    sums = no_sums(LANES, HEAD.padded_size)
    earliest = first_position + first_lane // HEAD.group
    if HEAD.sees_encoded:
        end = count_encoded(table)
        seen_by_all = end // HEAD.segment_keys * HEAD.segment_keys
    else:
        end = first_position + tl.minimum(num_rows, (first_lane + LANES - 1) // HEAD.group + 1)
        seen_by_all = 0 if HEAD.window else earliest // HEAD.segment_keys * HEAD.segment_keys
    for start in range(0, seen_by_all, HEAD.segment_keys):
        stop = start + HEAD.segment_keys
        sums = merge(sums, sum_segment(own, earliest, head_cache, table, start, stop, HEAD, False))
    for start in range(seen_by_all, end, HEAD.segment_keys):
        stop = tl.minimum(start + HEAD.segment_keys, end)
        sums = merge(sums, sum_segment(own, earliest, head_cache, table, start, stop, HEAD, True))
    _store_output(output, rows, heads, in_tile, sums, HEAD)


@triton.jit
def _segments_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    bias: tl.tensor,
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
    last = _last_seen(position, block_tables + table_start, HEAD)
    if tl.program_id(2) * HEAD.segment_keys > last:
        return
    kv_head = tl.program_id(0) % HEAD.kv_heads
    lanes = tl.program_id(0) // HEAD.kv_heads * LANES + tl.arange(0, LANES)
    heads = kv_head * HEAD.group + lanes
    in_group = lanes < HEAD.group
    own = _load_lanes(
        qkv, bias, row.to(tl.int64), heads, tl.full([LANES], position, tl.int32), in_group, HEAD
    )
    head_cache = cache + kv_head * HEAD.tokens_per_block * HEAD.size
    table = block_tables + table_start

    for segment in range(tl.program_id(2), last // HEAD.segment_keys + 1, tl.num_programs(2)):
        start = segment * HEAD.segment_keys
        stop = tl.minimum(start + HEAD.segment_keys, last + 1)
        sums = sum_segment(own, position, head_cache, table, start, stop, HEAD, True)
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
    block_tables: tl.tensor,
    LANES: tl.constexpr,
    HEAD: tl.tuple,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, position, table_start, first_segment = _entry(decodes, tl.program_id(1))
    if position < 0:
        return
    lanes = tl.arange(0, LANES)
    dims = tl.arange(0, HEAD.padded_size)[None, :]
    heads = tl.program_id(0) * HEAD.group + lanes
    in_group = lanes < HEAD.group
    sums = no_sums(LANES, HEAD.padded_size)
    last = _last_seen(position, block_tables + table_start, HEAD)
    for segment in tl.range((last + HEAD.segment_keys) // HEAD.segment_keys, num_stages=4):
        places = (first_segment.to(tl.int64) + segment) * (HEAD.group * HEAD.kv_heads) + heads
        maximum = tl.load(statistics + 2 * places, mask=in_group, other=0.0)
        total = tl.load(statistics + 2 * places + 1, mask=in_group, other=1.0)
        values = tl.load(
            mixed + places[:, None] * HEAD.padded_size + dims, mask=in_group[:, None], other=0.0
        )
        sums = merge(sums, (maximum, total, values))
    _store_output(output, row.to(tl.int64), heads, in_group, sums, HEAD)


@triton.jit
def _entry(entries: tl.tensor, index: tl.tensor) -> tl.tuple:
    entry = entries + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _last_seen(position: tl.tensor, table: tl.tensor, HEAD: tl.tuple) -> tl.tensor:
    """By a decode. It is -1 if the entry is unused or sees nothing."""
    last = position
    if HEAD.sees_encoded:  # noqa: SIM102, since only this one is decided as the kernel is compiled
        if position >= 0:
            last = count_encoded(table) - 1
    return last


@triton.jit
def _load_lanes(
    qkv: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    used: tl.tensor,
    HEAD: tl.tuple,
) -> tl.tuple:
    dims = tl.arange(0, HEAD.padded_size)[None, :]
    starts = (rows * HEAD.row_heads + heads) * HEAD.size
    queries = tl.load(
        qkv + starts[:, None] + dims, mask=used[:, None] & (dims < HEAD.size), other=0.0
    )
    middles = (
        bias + tl.where(used, heads, 0) * HEAD.bias_width + HEAD.bias_width // 2
        if HEAD.bias_width
        else 0
    )
    return queries, positions, middles


@triton.jit
def _store_output(
    output: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    sums: tl.tuple,
    HEAD: tl.tuple,
) -> None:
    dims = tl.arange(0, HEAD.padded_size)[None, :]
    starts = (rows * (HEAD.group * HEAD.kv_heads) + heads) * HEAD.size
    means = weighted_mean(sums, HEAD.sees_encoded)
    tl.store(output + starts[:, None] + dims, means, mask=used[:, None] & (dims < HEAD.size))
