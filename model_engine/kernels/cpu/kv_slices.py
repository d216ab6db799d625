"""The keys and values that an attention job reads, as a list of pieces.

The context is cut at the end of each block, every LANES tokens within one, and after each token of a detour.
"""

from typing import NamedTuple

from model_engine.kernels.cpu.attention_metadata import slab_offset
from model_engine.kernels.cpu.jit import IntPtr, jit_helper, jit_or_python
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import MatrixSlice, SlicePtr, ceil_div
from model_engine.kernels.interface import MAX_TREE_SLOTS


class KvHeadBlocks(NamedTuple):
    """One KV head's, in one sequence's blocks."""

    blocks: IntPtr
    kv_head: int
    kv_heads: int
    block_size: int
    head_size: int


class KvRange(NamedTuple):
    """The positions before `sinks`, and those from `resume` to `end`."""

    sinks: int
    resume: int
    end: int
    tree_slots_start: int
    tree_slots: IntPtr  # indexed by position


def max_kv_slices(tokens: int, block_size: int) -> int:
    return _count_before(tokens, block_size) + 1 + MAX_TREE_SLOTS  # a gap can cut a piece in two


@jit_or_python
def _count_before(end: int, block_size: int) -> int:
    return end // block_size * ceil_div(block_size, LANES) + ceil_div(end % block_size, LANES)


@jit_helper
def count_kv_slices(context: KvRange, block_size: int) -> int:
    count = 0
    for first, stop in ((0, context.sinks), (context.resume, context.end)):
        turn = max(first, min(stop, context.tree_slots_start))
        if first < turn:
            count += _count_before(turn, block_size) - _count_before(first + 1, block_size) + 1
        count += stop - turn
    return count


@jit_helper
def list_kv_slices(
    context: KvRange, head_blocks: KvHeadBlocks, key_panels: SlicePtr, value_segments: SlicePtr
) -> None:
    block_size = head_blocks.block_size
    head_size = head_blocks.head_size
    piece = 0
    for position, stop in ((0, context.sinks), (context.resume, context.end)):
        turn = min(stop, context.tree_slots_start)
        block = position // block_size
        token = position % block_size
        while position < stop:
            if position < turn:
                length = min(LANES - token % LANES, block_size - token, turn - position)
            else:
                block = context.tree_slots[position] // block_size
                token = context.tree_slots[position] % block_size
                length = 1
            keys = keys_offset(head_blocks, block)
            values = keys + head_blocks.kv_heads * block_size * head_size
            key_panels[piece] = MatrixSlice(
                keys + slab_offset(0, token, head_size, block_size), length
            )
            value_segments[piece] = MatrixSlice(
                values + slab_offset(token, 0, block_size, head_size), length
            )
            position = position + length
            piece = piece + 1
            token = token + length
            if token == block_size:
                block = block + 1
                token = 0


@jit_helper
def keys_offset(head_blocks: KvHeadBlocks, block: int) -> int:
    """Of the sequence's block with that index."""
    return (
        (2 * head_blocks.blocks[block] * head_blocks.kv_heads + head_blocks.kv_head)
        * head_blocks.block_size
        * head_blocks.head_size
    )
