"""Stores keys and values in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.paging import Paging


def write_kv(qkv: Tensor, cache: Tensor, paging: Paging) -> None:
    rows, heads, head_size = qkv.shape
    kv_heads, tokens_per_block = cache.shape[2:4]
    _write_kv_kernel[rows, 2](
        qkv,
        cache,
        paging.slots,
        QUERY_HEADS=heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        TOKENS_PER_BLOCK=tokens_per_block,
        PADDED_WIDTH=triton.next_power_of_2(kv_heads * head_size),
    )


@triton.jit(do_not_specialize=["slots"])
def _write_kv_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """One program copies all the keys, or all the values, of one row."""
    row = tl.program_id(0).to(tl.int64)
    side = tl.program_id(1)  # 0 for keys, 1 for values
    block = tl.load(slots + 2 * row).to(tl.int64)
    slot = tl.load(slots + 2 * row + 1)

    columns = tl.arange(0, PADDED_WIDTH)
    in_row = columns < KV_HEADS * HEAD_SIZE
    first_head = row * (QUERY_HEADS + 2 * KV_HEADS) + QUERY_HEADS + side * KV_HEADS
    data = tl.load(qkv + first_head * HEAD_SIZE + columns, mask=in_row)

    cache_heads = (block * 2 + side) * KV_HEADS + columns // HEAD_SIZE
    tl.store(cache + (cache_heads * TOKENS_PER_BLOCK + slot) * HEAD_SIZE + columns % HEAD_SIZE, data, mask=in_row)
