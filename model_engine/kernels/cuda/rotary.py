"""Rotates queries and keys, and stores keys and values in the paged cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.fp8 import narrowed, readable
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.paging import Paging


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, cache: Tensor, paging: Paging) -> None:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    _rotary_kernel[(rows,)](
        qkv,
        cos_sin,
        readable(cache),
        paging.places,
        paging.table_starts,
        paging.block_tables,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_HALF=triton.next_power_of_2(head_size // 2),
        TOKENS_PER_BLOCK=tokens_per_block,
        num_warps=8,
        **launch_options(),
    )


def store(qkv: Tensor, cache: Tensor, paging: Paging) -> None:
    """With no rotation, so the queries are not read."""
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    tables, padded = (paging.places, paging.table_starts, paging.block_tables), triton.next_power_of_2(head_size)
    sizes = heads, kv_heads, head_size, triton.next_power_of_2(2 * kv_heads), padded, tokens_per_block
    _store_kernel[(rows,)](qkv, readable(cache), *tables, *sizes, **launch_options())


@triton.jit
def _find_slot(
    places: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    row: tl.tensor,
    KV_HEADS: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
) -> tl.tuple:
    """Whether the row is in the step, and how many heads' worth of the cache lie before its first key."""
    place = tl.load(places + row)
    block = tl.load(block_tables + tl.load(table_starts + row) + place // TOKENS_PER_BLOCK, mask=place >= 0, other=0)
    return place >= 0, block.to(tl.int64) * (2 * KV_HEADS * TOKENS_PER_BLOCK) + place % TOKENS_PER_BLOCK


@triton.jit
def _store_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    in_step, first_slot = _find_slot(places, table_starts, block_tables, row, KV_HEADS, TOKENS_PER_BLOCK)
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]  # keys, then values
    stored = (heads < 2 * KV_HEADS) & (dims < SIZE) & in_step
    numbers = tl.load(qkv + ((row + 1) * HEADS - 2 * KV_HEADS + heads) * SIZE + dims, mask=stored)
    tl.store(
        cache + (first_slot + heads * TOKENS_PER_BLOCK) * SIZE + dims,
        narrowed(numbers, cache.dtype.element_ty),
        mask=stored,
    )


@triton.jit
def _rotary_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program does all the heads of one row."""
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    in_step, first_slot = _find_slot(places, table_starts, block_tables, row, KV_HEADS, TOKENS_PER_BLOCK)

    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    present = (heads < HEADS) & (dims < HALF)
    source = qkv + (row * HEADS + heads) * (2 * HALF) + dims
    low, high = tl.load(source, mask=present).to(tl.float32), tl.load(source + HALF, mask=present).to(tl.float32)
    cos = tl.load(cos_sin + row * (2 * HALF) + dims, mask=dims < HALF)
    sin = tl.load(cos_sin + row * (2 * HALF) + HALF + dims, mask=dims < HALF)
    turns = heads < HEADS - KV_HEADS
    new_low, new_high = tl.where(turns, low * cos - high * sin, low), tl.where(turns, high * cos + low * sin, high)

    cache_heads = heads - (HEADS - 2 * KV_HEADS)  # keys, then values; negative for queries
    tl.store(source, new_low, mask=present & (cache_heads < 0))
    tl.store(source + HALF, new_high, mask=present & (cache_heads < 0))
    slots = first_slot + cache_heads * TOKENS_PER_BLOCK
    stored = present & (cache_heads >= 0) & in_step
    tl.store(cache + slots * (2 * HALF) + dims, narrowed(new_low, cache.dtype.element_ty), mask=stored)
    tl.store(cache + slots * (2 * HALF) + HALF + dims, narrowed(new_high, cache.dtype.element_ty), mask=stored)
