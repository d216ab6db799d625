"""The KV cache as a transfer sees it, between workers whose parallelism or block size differ.

A KvFormat tells the other worker which layers and heads each rank holds. A KvSlice copies the part
that one route carries, between this rank's pools and a staging buffer.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.messages import KvFormat, KvPart
from model_engine.config.cache_spec import count_block_bytes
from model_engine.distributed.sharding import Shard
from model_engine.kv_cache.tensors import KvLayout, KvTensors, LayerStack, copy_rows

# The type of AttentionBackend.slab_order. A *slab* is one head's keys, or its values, in one block.
SlabOrder = Callable[[int, int], np.ndarray]

_WORD_DTYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def build_kv_format(whole: KvLayout, shard: Shard) -> KvFormat:
    """Describes the KV of the worker that `shard` is a rank of. `whole` is the unsharded layout."""
    cache = whole.spec.cache
    parts = []
    for rank_shard in shard.all_shards():
        layers = rank_shard.cache_layers(whole.spec)
        heads = rank_shard.kv_heads(cache.num_head_sets)
        parts.append(KvPart(layers.start, layers.stop, heads.start, heads.stop))
    return KvFormat(
        tokens_per_block=whole.tokens_per_block,
        parts=tuple(parts),
        layer_groups=tuple(map(tuple, cache.layer_groups)),
        head_bytes=tuple(
            count_block_bytes(layer, 1, whole.dtype.itemsize) // cache.num_head_sets
            for layer in cache.layers
        ),
        dtype=str(whole.dtype).removeprefix("torch."),
        windows=cache.windows,
    )


class _StackSlice:
    """Some layers and heads of one LayerStack, as a pool of *runs*.

    A run is elements that are contiguous both there and in the buffer. With all the heads and equal
    block sizes, it is a whole block.
    """

    def __init__(
        self, stack: LayerStack, layers: slice, heads: range, grain: int, slab_order: SlabOrder
    ) -> None:
        block_shape = stack.blocks.shape[2:]
        offsets = _offsets_in_block(block_shape, heads, grain, slab_order)
        block_elements = math.prod(block_shape)
        self._grain = grain
        # Runs all have one length, and are aligned to it in the pool and in the buffer.
        run_starts = np.nonzero(np.diff(offsets, prepend=-2) != 1)
        boundaries = [block_elements, offsets.shape[1], *run_starts[1], *offsets[run_starts]]
        run_length = int(np.gcd.reduce(boundaries))
        self._runs = offsets[:, ::run_length] // run_length  # each grain's, within a block
        self._runs_per_block = block_elements // run_length
        run_bytes = run_length * stack.blocks.itemsize
        word_bytes = math.gcd(8, run_bytes)
        words = stack.words[layers].view(_WORD_DTYPES[word_bytes])
        self._pool = words.unflatten(2, (-1, run_bytes // word_bytes)).flatten(1, 2)

    def select(self, blocks: Sequence[int], tokens: range) -> tuple[Tensor, np.ndarray]:
        """Returns the pool, and the indices of its runs with these tokens in the buffer's order."""
        first_runs = np.array(blocks, np.int64)[:, None, None] * self._runs_per_block
        by_grain = (first_runs + self._runs).reshape(-1, self._runs.shape[1])
        runs = by_grain[tokens.start // self._grain : tokens.stop // self._grain].ravel()
        return self._pool, runs


class KvSlice:
    """Some layers and KV heads of a rank's pools, which it gathers to or scatters from a buffer.

    The buffer is laid out like a pool with only those layers and heads, and with blocks of `grain`
    tokens.
    """

    def __init__(self, kv: KvTensors, part: KvPart, grain: int, slab_order: SlabOrder) -> None:
        self._grain = grain
        self._spare_blocks = kv.num_blocks  # each pool has a block more, which is never allocated
        self._groups: list[list[_StackSlice]] = [[] for _ in kv.stacks]
        num_head_sets = kv.layout.spec.cache.num_head_sets
        for slices, stacks in zip(self._groups, kv.stacks, strict=True):
            for stack in stacks:
                first = sum(layer < part.first_layer for layer in stack.layers)
                end = sum(layer < part.end_layer for layer in stack.layers)
                set_size = stack.blocks.shape[3] // num_head_sets  # `part` counts such sets
                heads = range(part.first_head * set_size, part.end_head * set_size)
                if first < end:
                    slices.append(_StackSlice(stack, slice(first, end), heads, grain, slab_order))

    def gather(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """Copies the KV of `tokens` into `staging`, a byte buffer of exactly that size.

        `tokens` count from the start of the first of `blocks`.
        """
        copy_rows(self._select(group, blocks, tokens), staging, gathers=True)

    def scatter(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """Copies a buffer that the sender's `gather` has filled into the blocks."""
        copy_rows(self._select(group, blocks, tokens), staging, gathers=False)

    def warm_up(self) -> None:
        """Compiles and loads the copy kernels. It touches no block that is in use."""
        for group, spare_block in enumerate(self._spare_blocks):
            for pool, runs in self._select(group, [spare_block], range(self._grain)):
                staging = pool.new_empty(len(pool) * len(runs) * pool.shape[2]).view(torch.uint8)
                copy_rows([(pool, runs)], staging, gathers=True)
                copy_rows([(pool, runs)], staging, gathers=False)

    def _select(
        self, group: int, blocks: Sequence[int], tokens: range
    ) -> list[tuple[Tensor, np.ndarray]]:
        return [stack_slice.select(blocks, tokens) for stack_slice in self._groups[group]]


def _offsets_in_block(
    block_shape: tuple[int, ...], heads: range, grain: int, slab_order: SlabOrder
) -> np.ndarray:
    """Returns [grains, elements]: where in a block each grain's elements are, in buffer order."""
    _, num_heads, tokens_per_block, head_size = block_shape
    in_slab = slab_order(tokens_per_block, head_size).reshape(2, -1, grain * head_size)
    staged_order = slab_order(grain, head_size).reshape(2, 1, -1).argsort()
    # The result is [grains, K and V, elements].
    in_slab = np.take_along_axis(in_slab, staged_order, axis=2).transpose(1, 0, 2)
    slabs = np.arange(2)[:, None] * num_heads + np.array(heads)
    offsets = slabs[:, :, None] * tokens_per_block * head_size + in_slab[:, :, None]
    return offsets.reshape(len(in_slab), -1)
