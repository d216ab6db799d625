"""Norms and rotates queries and keys, and stores keys and values in their blocks."""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.attention_metadata import KvSlotPtr, slab_offset, slab_stride
from model_engine.kernels.cpu.dtypes import narrow, store_narrowed
from model_engine.kernels.cpu.jit import FloatPtr, StoredPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.rowwise import claim_rows, rms_norm_row
from model_engine.kernels.cpu.vectors import load


class RotateAndStoreArgs(NamedTuple):
    rows: int
    qkv: FloatPtr
    cos_sin: FloatPtr
    rotates: int
    cache: StoredPtr
    slots: KvSlotPtr
    query_heads: int
    kv_heads: int
    block_size: int
    head_size: int
    has_norms: int = 0
    query_norm: FloatPtr = 0
    key_norm: FloatPtr = 0
    epsilon: float = 0.0


def rotate_and_store(arguments: Any, job: Job) -> None:
    rows, qkv, cos_sin, rotates, cache, slots, query_heads, kv_heads, block_size, head_size = (
        arguments[0][:10]
    )
    has_norms, query_norm, key_norm, epsilon = arguments[0][10:]
    slab = block_size * head_size
    for row in claim_rows(job, rows):
        heads = qkv + row * (query_heads + 2 * kv_heads) * head_size
        for head in range(query_heads + kv_heads if has_norms else 0):
            own = heads + head * head_size
            weight = query_norm if head < query_heads else key_norm
            rms_norm_row(own, weight, own, 0, own, head_size, epsilon)
        for head in range(query_heads + kv_heads if rotates else 0):
            _rotate(heads + head * head_size, cos_sin + row * head_size, head_size // 2)
        block, token = slots[row]
        for head in range(kv_heads):
            key = heads + (query_heads + head) * head_size
            keys = cache + (2 * block * kv_heads + head) * slab
            value = key + kv_heads * head_size
            values = keys + kv_heads * slab
            column = keys + slab_offset(0, token, head_size, block_size)
            stride = slab_stride(block_size)
            for index in range(head_size):
                column[index * stride] = narrow(key[index], cache)
            whole_panels_end = head_size // LANES * LANES
            for index in range(0, whole_panels_end, LANES):
                store_narrowed(
                    values + slab_offset(token, index, block_size, head_size), load(value + index)
                )
            for index in range(whole_panels_end, head_size):
                values[slab_offset(token, index, block_size, head_size)] = narrow(
                    value[index], cache
                )


@jit_helper
def _rotate(head: FloatPtr, cos_sin: FloatPtr, half: int) -> None:
    for index in range(half):
        low = head[index]
        high = head[half + index]
        cos = cos_sin[index]
        sin = cos_sin[half + index]
        head[index] = low * cos - high * sin
        head[half + index] = high * cos + low * sin
