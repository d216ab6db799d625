"""Rotates queries and keys, and stores keys and values in the paged cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.paging import Paging


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, cache: Tensor, paging: Paging) -> None:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    _rotary_kernel[(rows,)](
        qkv,
        cos_sin,
        cache,
        paging.positions,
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


@triton.jit
def _rotary_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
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
    position = tl.load(positions + row)
    in_step = position >= 0
    block = tl.load(block_tables + tl.load(table_starts + row) + position // TOKENS_PER_BLOCK, mask=in_step, other=0)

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
    slots = (block.to(tl.int64) * (2 * KV_HEADS) + cache_heads) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK
    stored = present & (cache_heads >= 0) & in_step
    tl.store(cache + slots * (2 * HALF) + dims, new_low, mask=stored)
    tl.store(cache + slots * (2 * HALF) + HALF + dims, new_high, mask=stored)
