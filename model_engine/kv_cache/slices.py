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
from model_engine.distributed.sharding import Shard
from model_engine.kv_cache.tensors import KvLayout, KvTensors, copy_rows

# The type of Kernels.slab_order. A *slab* is one head's keys, or its values, in one block.
SlabOrder = Callable[[int, int], np.ndarray]

_WORD_DTYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def build_kv_format(whole: KvLayout, shard: Shard) -> KvFormat:
    """Describes the KV of the worker that `shard` is a rank of. `whole` is the unsharded layout."""
    spec = whole.spec
    parts = []
    for rank_shard in shard.all_shards():
        layers = rank_shard.layers(spec)
        heads = rank_shard.kv_heads(spec)
        end_layer = layers.stop + spec.num_extra_layers  # a model with extra layers has one rank
        parts.append(KvPart(layers.start, end_layer, heads.start, heads.stop))
    return KvFormat(
        tokens_per_block=whole.tokens_per_block,
        parts=tuple(parts),
        layer_groups=tuple(map(tuple, spec.layer_groups)),
        head_bytes=2 * spec.head_dim * whole.dtype.itemsize,
        dtype=str(whole.dtype).removeprefix("torch."),
        windows=tuple(spec.windows),
    )


class KvSlice:
    """Some layers and KV heads of a rank's pools, which it gathers to or scatters from a buffer.

    The buffer is laid out like a pool with only those layers and heads, and with blocks of `grain`
    tokens. Elements that are contiguous in both are copied as one *run*. With all the heads and
    equal block sizes, a run is a whole block.
    """

    def __init__(self, kv: KvTensors, part: KvPart, grain: int, slab_order: SlabOrder) -> None:
        heads = range(part.first_head, part.end_head)
        offsets = _offsets_in_block(kv.layout.block_shape, heads, grain, slab_order)
        block_elements = math.prod(kv.layout.block_shape)
        self._grain = grain
        # Runs all have one length, and are aligned to it in the pool and in the buffer.
        run_starts = np.nonzero(np.diff(offsets, prepend=-2) != 1)
        boundaries = [block_elements, offsets.shape[1], *run_starts[1], *offsets[run_starts]]
        run_length = int(np.gcd.reduce(boundaries))
        self._runs = offsets[:, ::run_length] // run_length  # each grain's, within a block
        self._runs_per_block = block_elements // run_length
        run_bytes = run_length * kv.layout.dtype.itemsize
        word_bytes = math.gcd(8, run_bytes)
        self._pools = []  # for each cache group, [layers, runs, words]
        for group, layers in enumerate(kv.layout.spec.layer_groups):
            first = sum(layer < part.first_layer for layer in layers)
            end = sum(layer < part.end_layer for layer in layers)
            words = kv.words(group).view(_WORD_DTYPES[word_bytes])
            runs = words.unflatten(2, (-1, run_bytes // word_bytes)).flatten(1, 2)
            self._pools.append(runs[first:end])
        self._spare_blocks = kv.num_blocks  # each pool has a block more, which is never allocated

    def gather(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """Copies the KV of `tokens` into `staging`, a byte buffer of exactly that size.

        `tokens` count from the start of the first of `blocks`.
        """
        copy_rows(self._pools[group], self._find_runs(blocks, tokens), staging, gathers=True)

    def scatter(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """Copies a buffer that the sender's `gather` has filled into the blocks."""
        copy_rows(self._pools[group], self._find_runs(blocks, tokens), staging, gathers=False)

    def warm_up(self) -> None:
        """Compiles and loads the copy kernels. It touches no block that is in use."""
        for pool, spare_block in zip(self._pools, self._spare_blocks, strict=True):
            runs = self._find_runs([spare_block], range(self._grain))
            staging = pool.new_empty(len(pool), len(runs), pool.shape[2])
            copy_rows(pool, runs, staging, gathers=True)
            copy_rows(pool, runs, staging, gathers=False)

    def _find_runs(self, blocks: Sequence[int], tokens: range) -> np.ndarray:
        """Returns the indices of the pool's runs that hold these tokens, in the buffer's order."""
        first_runs = np.array(blocks, np.int64)[:, None, None] * self._runs_per_block
        by_grain = (first_runs + self._runs).reshape(-1, self._runs.shape[1])
        return by_grain[tokens.start // self._grain : tokens.stop // self._grain].ravel()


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
