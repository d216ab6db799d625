"""Writes a step's K and V to the paged cache, fused with the query and key norms and with RoPE.

One kernel does the work of vLLM's `rotary_embedding` and `reshape_and_cache`. Another applies
RoPE alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.attention_backend import HeadNorms
from model_engine.kernels.cuda.attention_metadata import CudaAttentionMetadata
from model_engine.kernels.cuda.fp8 import to_cache_dtype, to_kernel_dtype
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.tiles import ROWWISE_WARPS

_HEADS_PER_PROGRAM = 16  # of the kernel that applies RoPE alone


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: Tensor,
    attn_metadata: CudaAttentionMetadata,
    norms: HeadNorms | None,
) -> None:
    """Normalises, rotates and stores, as `AttentionBackend.rotate_and_store` specifies."""
    num_rows, num_heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    query_norm, key_norm, epsilon = norms or (None, None, None)
    _rotary_kernel[(num_rows,)](
        qkv,
        cos_sin,
        query_norm,
        key_norm,
        to_kernel_dtype(cache),
        attn_metadata.slots,
        attn_metadata.table_starts,
        attn_metadata.block_tables,
        EPSILON=epsilon,
        HEADS=num_heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        ROTARY_HALF=head_size // 2 if cos_sin is None else cos_sin.shape[2],
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_HALF=triton.next_power_of_2(head_size // 2),
        TOKENS_PER_BLOCK=tokens_per_block,
        num_warps=ROWWISE_WARPS,
        **launch_options(),
    )


def store_kv(qkv: Tensor, cache: Tensor, attn_metadata: CudaAttentionMetadata) -> None:
    """Stores keys and values with no norm and no rotation, so the queries are not read."""
    num_rows, num_heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    _store_kernel[(num_rows,)](
        qkv,
        to_kernel_dtype(cache),
        attn_metadata.slots,
        attn_metadata.table_starts,
        attn_metadata.block_tables,
        HEADS=num_heads,
        KV_HEADS=kv_heads,
        SIZE=head_size,
        PADDED_HEADS=triton.next_power_of_2(2 * kv_heads),
        PADDED_SIZE=triton.next_power_of_2(head_size),
        TOKENS_PER_BLOCK=tokens_per_block,
        **launch_options(),
    )


def rotate(x: Tensor, cos_sin: Tensor, first: int, interleaved: bool, inverse: bool) -> None:
    """Applies RoPE in place, as `KernelBackend.rotate` specifies."""
    num_rows, num_heads, head_size = x.shape
    _rotate_kernel[num_rows, triton.cdiv(num_heads, _HEADS_PER_PROGRAM)](
        x,
        cos_sin,
        HEADS=num_heads,
        HEADS_PER_PROGRAM=_HEADS_PER_PROGRAM,
        SIZE=head_size,
        FIRST=first,
        HALF=cos_sin.shape[2],
        PADDED_HALF=triton.next_power_of_2(cos_sin.shape[2]),
        INTERLEAVED=interleaved,
        INVERSE=inverse,
        **launch_options(),
    )


@triton.jit
def _rotate_kernel(
    x: tl.tensor,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Rotates `HALF` pairs in each of some heads of one row."""
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    mask = (heads < HEADS) & (pairs < HALF)
    lows = x + (row * HEADS + heads) * SIZE + FIRST + (2 * pairs if INTERLEAVED else pairs)
    highs = lows + (1 if INTERLEAVED else HALF)
    low = tl.load(lows, mask=mask).to(tl.float32)
    high = tl.load(highs, mask=mask).to(tl.float32)
    cos = tl.load(cos_sin + 2 * row * HALF + pairs, mask=pairs < HALF)
    sin = tl.load(cos_sin + (2 * row + 1) * HALF + pairs, mask=pairs < HALF)
    if INVERSE:
        sin = -sin
    tl.store(lows, low * cos - high * sin, mask=mask)
    tl.store(highs, high * cos + low * sin, mask=mask)


@triton.jit
def _find_cache_index(
    slots: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    row: tl.tensor,
    KV_HEADS: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
) -> tl.tuple:
    """Returns whether the row is real and not padding, and where its first KV head's key goes.

    The index counts vectors of one head size from the start of the cache.
    """
    slot = tl.load(slots + row)
    block = tl.load(
        block_tables + tl.load(table_starts + row) + slot // TOKENS_PER_BLOCK,
        mask=slot >= 0,
        other=0,
    )
    return slot >= 0, block.to(tl.int64) * (
        2 * KV_HEADS * TOKENS_PER_BLOCK
    ) + slot % TOKENS_PER_BLOCK


@triton.jit
def _store_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Stores one row's keys and values."""
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    is_real, first_index = _find_cache_index(
        slots, table_starts, block_tables, row, KV_HEADS, TOKENS_PER_BLOCK
    )
    # The heads are the keys, and then the values.
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    store_mask = (heads < 2 * KV_HEADS) & (dims < SIZE) & is_real
    numbers = tl.load(
        qkv + ((row + 1) * HEADS - 2 * KV_HEADS + heads) * SIZE + dims, mask=store_mask
    )
    tl.store(
        cache + (first_index + heads * TOKENS_PER_BLOCK) * SIZE + dims,
        to_cache_dtype(numbers, cache.dtype.element_ty),
        mask=store_mask,
    )


@triton.jit
def _rotary_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Handles all the heads of one row. It splits each head into the pairs that RoPE rotates.

    A pair is a `low` and a `high` element. If only part of a head is rotated, the other elements
    are paired too, and turned by an angle of zero.
    """
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    is_real, first_index = _find_cache_index(
        slots, table_starts, block_tables, row, KV_HEADS, TOKENS_PER_BLOCK
    )

    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    mask = (heads < HEADS) & (dims < HALF)
    low_dims = dims
    high_dims = dims + HALF
    if ROTARY_HALF < HALF:
        low_dims = tl.where(dims < ROTARY_HALF, dims, dims + ROTARY_HALF)
        high_dims = tl.where(dims < ROTARY_HALF, dims + ROTARY_HALF, dims + HALF)
    source = qkv + (row * HEADS + heads) * (2 * HALF)
    low = tl.load(source + low_dims, mask=mask).to(tl.float32)
    high = tl.load(source + high_dims, mask=mask).to(tl.float32)
    cache_heads = heads - (HEADS - 2 * KV_HEADS)  # keys, then values; negative for queries
    is_query = cache_heads < 0
    is_value = cache_heads >= KV_HEADS
    if query_norm is not None:
        squares = tl.sum(tl.where(mask, low * low + high * high, 0.0), axis=1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * HALF) + EPSILON)
        low_weights = _load_norm_weights(query_norm, key_norm, is_query, low_dims, dims < HALF)
        low = tl.where(is_value, low, low * scale * low_weights)
        high_weights = _load_norm_weights(query_norm, key_norm, is_query, high_dims, dims < HALF)
        high = tl.where(is_value, high, high * scale * high_weights)
    if cos_sin is not None:
        cosines = cos_sin + row * (2 * ROTARY_HALF) + dims
        cos = tl.load(cosines, mask=dims < ROTARY_HALF, other=1.0)
        sin = tl.load(cosines + ROTARY_HALF, mask=dims < ROTARY_HALF, other=0.0)
        rotated_low = low * cos - high * sin
        high = tl.where(is_value, high, high * cos + low * sin)
        low = tl.where(is_value, low, rotated_low)

    tl.store(source + low_dims, low, mask=mask & is_query)
    tl.store(source + high_dims, high, mask=mask & is_query)
    indices = first_index + cache_heads * TOKENS_PER_BLOCK
    store_mask = mask & ~is_query & is_real
    tl.store(
        cache + indices * (2 * HALF) + low_dims,
        to_cache_dtype(low, cache.dtype.element_ty),
        mask=store_mask,
    )
    tl.store(
        cache + indices * (2 * HALF) + high_dims,
        to_cache_dtype(high, cache.dtype.element_ty),
        mask=store_mask,
    )


@triton.jit
def _load_norm_weights(
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    is_query: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    for_queries = tl.load(query_norm + dims, mask=mask)
    return tl.where(is_query, for_queries, tl.load(key_norm + dims, mask=mask))
