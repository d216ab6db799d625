"""The kernel before attention: QK norm and RoPE, then the write of K and V to the paged cache.

The write is the counterpart of vLLM's `reshape_and_cache`. `attention_metadata.py` defines *slab*
and its layout.
"""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.attention_metadata import KvSlotPtr, slab_offset, slab_stride
from model_engine.kernels.cpu.dtypes import narrow, store_narrowed
from model_engine.kernels.cpu.jit import FloatPtr, StoredPtr
from model_engine.kernels.cpu.jobs import Job
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.rotary import rotate_head
from model_engine.kernels.cpu.rowwise import claim_rows, rms_norm_row
from model_engine.kernels.cpu.vectors import load


class RotateAndStoreArgs(NamedTuple):
    """The arguments of the `rotate_and_store` kernel."""

    num_rows: int
    qkv: FloatPtr
    cos_sin: FloatPtr
    rotary_half: int  # how many pairs of a head's elements are rotated, or 0 for no RoPE
    cache: StoredPtr
    slots: KvSlotPtr
    num_query_heads: int
    num_kv_heads: int
    block_size: int
    head_size: int
    has_norms: int
    query_norm: FloatPtr
    key_norm: FloatPtr
    epsilon: float


def rotate_and_store(args_ptr: Any, job: Job) -> None:
    """Normalises and rotates the job's queries and keys in place, and stores keys and values."""
    args = args_ptr[0]
    cache = args.cache
    num_query_heads = args.num_query_heads
    num_kv_heads = args.num_kv_heads
    block_size = args.block_size
    head_size = args.head_size
    slab_size = block_size * head_size
    for row in claim_rows(job, args.num_rows):
        heads = args.qkv + row * (num_query_heads + 2 * num_kv_heads) * head_size
        for head in range(num_query_heads + num_kv_heads if args.has_norms else 0):
            x = heads + head * head_size
            weight = args.query_norm if head < num_query_heads else args.key_norm
            rms_norm_row(
                x, weight, residual=x, has_residual=0, out=x, width=head_size, epsilon=args.epsilon
            )
        for head in range(num_query_heads + num_kv_heads if args.rotary_half else 0):
            cos_sin = args.cos_sin + row * 2 * args.rotary_half
            x = heads + head * head_size
            rotate_head(x, cos_sin, args.rotary_half, interleaved=0, inverse=0)
        block, token = args.slots[row]
        for head in range(num_kv_heads):
            key = heads + (num_query_heads + head) * head_size
            key_slab = cache + (2 * block * num_kv_heads + head) * slab_size
            value = key + num_kv_heads * head_size
            value_slab = key_slab + num_kv_heads * slab_size
            # A key is a column of its slab, so it is stored an element at a time.
            column = key_slab + slab_offset(0, token, head_size, block_size)
            stride = slab_stride(block_size)
            for index in range(head_size):
                column[index * stride] = narrow(key[index], cache)
            # A value is a row of its slab, so all but its tail is stored in whole vectors.
            tail_start = head_size // LANES * LANES
            for index in range(0, tail_start, LANES):
                target = value_slab + slab_offset(token, index, block_size, head_size)
                store_narrowed(target, load(value + index))
            for index in range(tail_start, head_size):
                element = narrow(value[index], cache)
                value_slab[slab_offset(token, index, block_size, head_size)] = element
