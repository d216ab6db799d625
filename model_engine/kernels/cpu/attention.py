"""Paged attention.

Inside a block, keys lie as [head size, tokens] and values as [tokens, head size], so that both products run along
the vector lanes with no sum across them. Where either size is not a multiple of LANES, a tile reads on past the
block's end and the surplus lanes are thrown away. That is why the pool ends with a spare block.
"""

import numpy as np
from numba import prange

from model_engine.kernels.cpu.jit import helper, kernel, reduction
from model_engine.kernels.cpu.scalars import exp, narrow, next_ticket
from model_engine.kernels.cpu.tile import LANES, multiply

TOKENS_PER_JOB = 8
_PREFETCH_BLOCKS = 2  # blocks are scattered, so the hardware cannot guess the next one


@kernel
def write_kv(qkv: np.ndarray, cache: np.ndarray, slots: np.ndarray) -> None:
    _, _, kv_heads, block_size, head_size = cache.shape
    first_key = qkv.shape[1] - 2 * kv_heads
    for head in prange(kv_heads):
        for row in range(len(qkv)):
            block, slot = slots[row]
            key, value = qkv[row, first_key + head], qkv[row, first_key + kv_heads + head]
            keys, values = cache[block, 0, head].reshape(-1), cache[block, 1, head, slot]
            for index in range(head_size):
                keys[index * block_size + slot] = narrow(key[index], cache)
                values[index] = narrow(value[index], cache)


@kernel
def attend(
    qkv: np.ndarray, cache: np.ndarray, jobs: np.ndarray, blocks: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """A job is (first row, first position, tokens, where its block table starts in `blocks`), longest first."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _run_jobs(qkv, cache, jobs, blocks, out, counter)


@helper
def _run_jobs(
    qkv: np.ndarray, cache: np.ndarray, jobs: np.ndarray, blocks: np.ndarray, out: np.ndarray, counter: np.ndarray
) -> None:
    _, _, kv_heads, block_size, head_size = cache.shape
    group = out.shape[1] // kv_heads
    head_vectors, block_vectors = -(-head_size // LANES), -(-block_size // LANES)
    slab = block_size * head_size
    block_stride = 2 * kv_heads * slab
    score_stride = (jobs[0, 1] + jobs[0, 2] + block_size) // LANES * LANES + 3 * LANES
    max_rows = TOKENS_PER_JOB * group
    queries = np.empty((max_rows, head_size), np.float32)
    scores = np.empty((max_rows, score_stride), np.float32)
    mixed = np.empty((max_rows, head_vectors * LANES), np.float32)
    totals = np.empty(max_rows, np.float32)
    flat_cache, flat_scores = cache.reshape(-1), scores.reshape(-1)
    all_queries, all_mixed = (queries.reshape(-1), 0, head_size), (mixed.reshape(-1), 0, mixed.shape[1])
    scale = np.float32(head_size**-0.5)

    while True:  # Numba cannot type an assignment expression here
        ticket = next_ticket(counter)
        if ticket >= len(jobs) * kv_heads:
            return
        job, kv_head = divmod(ticket, kv_heads)
        first_row, position, tokens, table = jobs[job]
        rows, end = tokens * group, position + tokens  # a row is one token's query for one head of the group
        for row in range(rows):
            query = qkv[first_row + row // group, kv_head * group + row % group]
            for index in range(head_size):
                queries[row, index] = query[index] * scale

        used_blocks = blocks[table : table + -(-end // block_size)]
        for index, block in enumerate(used_blocks):
            keys = (flat_cache, block * block_stride + kv_head * slab, block_size, LANES)
            block_scores = (flat_scores, index * block_size, score_stride)
            ahead = _blocks_ahead(used_blocks, index) * block_stride
            multiply(all_queries, keys, block_scores, rows, block_vectors, head_size, False, ahead)

        for row in range(rows):
            visible = position + row // group + 1
            totals[row] = _exponentiate(scores[row, :visible])
            scores[row, visible:end] = 0  # adding zeros changes no bit, so a row cannot tell where its job ends

        for index, block in enumerate(used_blocks):
            values = (flat_cache, block * block_stride + (kv_heads + kv_head) * slab, head_size, LANES)
            block_scores = (flat_scores, index * block_size, score_stride)
            depth, ahead = min(block_size, end - index * block_size), _blocks_ahead(used_blocks, index) * block_stride
            multiply(block_scores, values, all_mixed, rows, head_vectors, depth, index > 0, ahead)

        for row in range(rows):
            target = out[first_row + row // group, kv_head * group + row % group]
            for index in range(head_size):
                target[index] = mixed[row, index] / totals[row]


@helper
def _blocks_ahead(blocks: np.ndarray, index: int) -> int:
    return blocks[min(index + _PREFETCH_BLOCKS, len(blocks) - 1)] - blocks[index]


@helper
def _exponentiate(scores: np.ndarray) -> np.float32:
    """The softmax's numerators, in place. Gives its denominator."""
    highest = _highest(scores)
    for index in range(len(scores)):
        scores[index] = exp(scores[index] - highest)
    return _total(scores)


@helper
def _highest(scores: np.ndarray) -> np.float32:
    # LLVM vectorises a maximum of integers but not one of floats. Flipping a negative's other bits keeps the order.
    bits, highest = scores.view(np.int32), np.int32(-(2**31))
    for index in range(len(bits)):
        highest = max(highest, np.int32(bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF)))
    return np.int32(highest ^ ((highest >> 31) & 0x7FFFFFFF)).view(np.float32)


@reduction
def _total(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index]
    return total
