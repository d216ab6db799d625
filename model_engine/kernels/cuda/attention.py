"""Causal paged attention: one kernel for prefill and decode.

A program works on *lanes*, each one query head of one row. All its lanes use the same KV head, so a GQA group shares
each load of K and V.

Keys are taken in fixed ranges counted from position 0, with tile shapes that depend only on the model. A range wholly
in a lane's future scales its sums by one and adds zero. So a row gets the same bits in any batch and any chunk.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.paging import Paging

SMALLEST_DOT_SIZE = 16


class Tiling(NamedTuple):
    lanes: int
    keys: int


def choose_tiling(element_bytes: int, padded_head_size: int) -> Tiling:
    """Must not depend on the batch, because the tiling sets the order of sums."""
    if element_bytes == 4:
        return Tiling(lanes=16, keys=32)  # exact float32 has no tensor cores, and holds its operands in registers
    if padded_head_size > 128:
        return Tiling(lanes=32, keys=32)  # more lanes would not fit their sums in registers
    return Tiling(lanes=64, keys=64)


def attend(qkv: Tensor, cache: Tensor, paging: Paging) -> Tensor:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    query_heads = heads - 2 * kv_heads
    group_size = query_heads // kv_heads
    padded_head_size = max(SMALLEST_DOT_SIZE, triton.next_power_of_2(head_size))
    tiling = choose_tiling(cache.element_size(), padded_head_size)
    programs_per_tile = triton.cdiv(paging.longest_tile_rows * group_size, tiling.lanes)

    output = qkv.new_empty(rows, query_heads * head_size)
    _attention_kernel[paging.num_tiles, programs_per_tile, kv_heads](
        qkv,
        cache,
        output,
        paging.tiles,
        paging.block_tables,
        SCALE=math.log2(math.e) / math.sqrt(head_size),  # for exp2
        GROUP_SIZE=group_size,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PADDED_HEAD_SIZE=padded_head_size,
        TOKENS_PER_BLOCK=tokens_per_block,
        LANES=tiling.lanes,
        KEYS=tiling.keys,
        num_warps=4,
        num_stages=3,
    )
    return output


# These two are views whose alignment changes with the batch, which would otherwise compile a new variant.
@triton.jit(do_not_specialize=["tiles", "block_tables"])
def _attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    SCALE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile = tiles + 4 * tl.program_id(0)
    first_lane = tl.program_id(1) * LANES
    kv_head = tl.program_id(2)
    tile_rows = tl.load(tile + 2)
    if first_lane >= tile_rows * GROUP_SIZE:
        return
    first_row = tl.load(tile).to(tl.int64)
    first_position = tl.load(tile + 1)
    block_table = block_tables + tl.load(tile + 3)

    lanes = first_lane + tl.arange(0, LANES)
    lane_rows = lanes // GROUP_SIZE
    lane_heads = kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    lane_positions = first_position + lane_rows
    dims = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    in_head = dims < HEAD_SIZE
    in_tile = (lane_rows < tile_rows)[:, None] & in_head
    query_starts = ((first_row + lane_rows) * ((GROUP_SIZE + 2) * KV_HEADS) + lane_heads) * HEAD_SIZE
    queries = tl.load(qkv + query_starts[:, None] + dims, mask=in_tile, other=0.0)

    # Every lane sees position 0, so the maximum is finite from the first range on.
    maximum = tl.full([LANES], float("-inf"), tl.float32)
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, PADDED_HEAD_SIZE], tl.float32)
    end = first_position + tl.minimum(tile_rows, (first_lane + LANES - 1) // GROUP_SIZE + 1)
    for first_key in range(0, end, KEYS):
        positions = first_key + tl.arange(0, KEYS)
        # Later slots may hold NaN, which a weight of zero would not cancel, so they are never loaded.
        written = positions < end
        blocks = tl.load(block_table + positions // TOKENS_PER_BLOCK, mask=written, other=0).to(tl.int64)
        key_starts = ((blocks * (2 * KV_HEADS) + kv_head) * TOKENS_PER_BLOCK + positions % TOKENS_PER_BLOCK) * HEAD_SIZE
        key_pointers = cache + key_starts[:, None] + dims
        readable = written[:, None] & in_head
        keys = tl.load(key_pointers, mask=readable, other=0.0)
        values = tl.load(key_pointers + KV_HEADS * TOKENS_PER_BLOCK * HEAD_SIZE, mask=readable, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where(positions[None, :] <= lane_positions[:, None], scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_maximum[:, None])
        rescale = tl.exp2(maximum - new_maximum)
        total = total * rescale + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
        maximum = new_maximum

    output_starts = ((first_row + lane_rows) * (GROUP_SIZE * KV_HEADS) + lane_heads) * HEAD_SIZE
    tl.store(output + output_starts[:, None] + dims, mixed / total[:, None], mask=in_tile)
