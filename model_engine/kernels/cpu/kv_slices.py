"""Lists the paged keys and values that an attention job reads, as operands for the micro-kernel.

A *KV slice* is up to LANES tokens that are consecutive in one block. Its keys are a panel of the
matmul `Q @ K.T`, and its values a segment of `P @ V` (see `operands.py`). A slice ends with its
block, at every LANES tokens within a block, and after each token that is in a tree slot.
"""

from typing import NamedTuple

from model_engine.kernels.attention_backend import MAX_TREE_SLOTS
from model_engine.kernels.cpu.attention_metadata import slab_offset
from model_engine.kernels.cpu.jit import IntPtr, jit_helper, jit_or_python
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import MatrixSlice, SlicePtr, ceil_div


class KvHeadBlocks(NamedTuple):
    """What locates one KV head of one sequence in the cache."""

    block_table: IntPtr
    kv_head: int
    num_kv_heads: int
    block_size: int
    head_size: int


class KvRange(NamedTuple):
    """The positions that a job reads: the first `num_sinks`, and those from `start` to `end`.

    The gap between them is what a sliding window hides, or the encoder slots of a decoder.
    """

    num_sinks: int
    start: int
    end: int
    tree_slots_start: int
    tree_slots: IntPtr  # indexed by position, from `tree_slots_start` on


def max_kv_slices(context_len: int, block_size: int) -> int:
    """Returns an upper bound on `count_kv_slices`, for a range that ends by `context_len`."""
    # The gap after the sinks can cut one slice in two.
    return _count_slices_before(context_len, block_size) + 1 + MAX_TREE_SLOTS


@jit_or_python
def _count_slices_before(end: int, block_size: int) -> int:
    """Returns how many slices cover the positions before `end`, if none is in a tree slot."""
    return end // block_size * ceil_div(block_size, LANES) + ceil_div(end % block_size, LANES)


@jit_helper
def count_kv_slices(kv_range: KvRange, block_size: int) -> int:
    """Returns how many slices `list_kv_slices` writes."""
    count = 0
    for first, stop in ((0, kv_range.num_sinks), (kv_range.start, kv_range.end)):
        tree_start = max(first, min(stop, kv_range.tree_slots_start))
        if first < tree_start:
            up_to_tree = _count_slices_before(tree_start, block_size)
            count += up_to_tree - _count_slices_before(first + 1, block_size) + 1
        count += stop - tree_start
    return count


@jit_helper
def list_kv_slices(
    kv_range: KvRange, head_blocks: KvHeadBlocks, key_panels: SlicePtr, value_segments: SlicePtr
) -> None:
    """Writes each slice's offset in the cache, and its length, to both lists, by position."""
    block_size = head_blocks.block_size
    head_size = head_blocks.head_size
    index = 0
    for position, stop in ((0, kv_range.num_sinks), (kv_range.start, kv_range.end)):
        tree_start = min(stop, kv_range.tree_slots_start)
        block = position // block_size
        token = position % block_size
        while position < stop:
            if position < tree_start:
                length = min(LANES - token % LANES, block_size - token, tree_start - position)
            else:
                block = kv_range.tree_slots[position] // block_size
                token = kv_range.tree_slots[position] % block_size
                length = 1
            key_slab = key_slab_offset(head_blocks, block)
            value_slab = key_slab + head_blocks.num_kv_heads * block_size * head_size
            first_key = key_slab + slab_offset(0, token, head_size, block_size)
            key_panels[index] = MatrixSlice(first_key, length)
            first_value = value_slab + slab_offset(token, 0, block_size, head_size)
            value_segments[index] = MatrixSlice(first_value, length)
            position = position + length
            index = index + 1
            token = token + length
            if token == block_size:
                block = block + 1
                token = 0


@jit_helper
def key_slab_offset(head_blocks: KvHeadBlocks, block: int) -> int:
    """Returns where the head's keys start in the cache, for entry `block` of the block table."""
    slab = 2 * head_blocks.block_table[block] * head_blocks.num_kv_heads + head_blocks.kv_head
    return slab * head_blocks.block_size * head_blocks.head_size
