"""Norms and rotates queries and keys, and stores keys and values in the paged cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.attention_metadata import CudaAttentionMetadata
from model_engine.kernels.cuda.fp8 import narrowed, readable
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.tiles import ROWWISE_WARPS
from model_engine.kernels.interface import HeadNorms


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: Tensor,
    attn_metadata: CudaAttentionMetadata,
    norms: HeadNorms | None,
) -> None:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    query_norm, key_norm, epsilon = norms or (None, None, None)
    _rotary_kernel[(rows,)](
        qkv,
        cos_sin,
        query_norm,
        key_norm,
        readable(cache),
        attn_metadata.places,
        attn_metadata.table_starts,
        attn_metadata.block_tables,
        EPSILON=epsilon,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_HALF=triton.next_power_of_2(head_size // 2),
        TOKENS_PER_BLOCK=tokens_per_block,
        num_warps=ROWWISE_WARPS,
        **launch_options(),
    )


def store(qkv: Tensor, cache: Tensor, attn_metadata: CudaAttentionMetadata) -> None:
    """Stores keys and values with no norm and no rotation, so the queries are not read."""
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    tables = (attn_metadata.places, attn_metadata.table_starts, attn_metadata.block_tables)
    padded = triton.next_power_of_2(head_size)
    sizes = (
        heads,
        kv_heads,
        head_size,
        triton.next_power_of_2(2 * kv_heads),
        padded,
        tokens_per_block,
    )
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
    block = tl.load(
        block_tables + tl.load(table_starts + row) + place // TOKENS_PER_BLOCK,
        mask=place >= 0,
        other=0,
    )
    return place >= 0, block.to(tl.int64) * (
        2 * KV_HEADS * TOKENS_PER_BLOCK
    ) + place % TOKENS_PER_BLOCK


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
    in_step, first_slot = _find_slot(
        places, table_starts, block_tables, row, KV_HEADS, TOKENS_PER_BLOCK
    )
    # keys, then values
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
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
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    EPSILON: tl.constexpr,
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
    in_step, first_slot = _find_slot(
        places, table_starts, block_tables, row, KV_HEADS, TOKENS_PER_BLOCK
    )

    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    present = (heads < HEADS) & (dims < HALF)
    source = qkv + (row * HEADS + heads) * (2 * HALF) + dims
    low = tl.load(source, mask=present).to(tl.float32)
    high = tl.load(source + HALF, mask=present).to(tl.float32)
    cache_heads = heads - (HEADS - 2 * KV_HEADS)  # keys, then values; negative for queries
    is_query = cache_heads < 0
    is_value = cache_heads >= KV_HEADS
    if query_norm is not None:
        squares = tl.sum(tl.where(present, low * low + high * high, 0.0), axis=1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * HALF) + EPSILON)
        low = tl.where(
            is_value, low, low * scale * _norm_weights(query_norm, key_norm, is_query, dims, HALF)
        )
        high_weights = _norm_weights(query_norm + HALF, key_norm + HALF, is_query, dims, HALF)
        high = tl.where(is_value, high, high * scale * high_weights)
    if cos_sin is not None:
        cos = tl.load(cos_sin + row * (2 * HALF) + dims, mask=dims < HALF)
        sin = tl.load(cos_sin + row * (2 * HALF) + HALF + dims, mask=dims < HALF)
        rotated_low = low * cos - high * sin
        high = tl.where(is_value, high, high * cos + low * sin)
        low = tl.where(is_value, low, rotated_low)

    tl.store(source, low, mask=present & is_query)
    tl.store(source + HALF, high, mask=present & is_query)
    slots = first_slot + cache_heads * TOKENS_PER_BLOCK
    stored = present & ~is_query & in_step
    tl.store(cache + slots * (2 * HALF) + dims, narrowed(low, cache.dtype.element_ty), mask=stored)
    tl.store(
        cache + slots * (2 * HALF) + HALF + dims,
        narrowed(high, cache.dtype.element_ty),
        mask=stored,
    )


@triton.jit
def _norm_weights(
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    is_query: tl.tensor,
    dims: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    for_queries = tl.load(query_norm + dims, mask=dims < HALF)
    return tl.where(is_query, for_queries, tl.load(key_norm + dims, mask=dims < HALF))
