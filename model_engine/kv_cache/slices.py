"""The parts of KV that ranks hold, and the slice of a pool that one exchanges with a rank of another worker."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.messages import KvFormat, KvPart
from model_engine.distributed.sharding import Shard
from model_engine.kv_cache.tensors import KvLayout, KvTensors, copy_rows

SlabOrder = Callable[[int, int], np.ndarray]  # as in Kernels

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def kv_format_of(whole: KvLayout, shard: Shard) -> KvFormat:
    """Of the worker that has that shard. `whole` is the layout that a single rank would have."""
    spans = [(each.layers(whole.spec), each.kv_heads(whole.spec)) for each in shard.with_peers()]
    extra = whole.spec.num_extra_layers  # with which there is only one rank
    return KvFormat(
        tokens_per_block=whole.tokens_per_block,
        parts=tuple(
            KvPart(layers.start, layers.stop + extra, heads.start, heads.stop)
            for layers, heads in spans
        ),
        layer_groups=tuple(map(tuple, whole.spec.layer_groups)),
        head_bytes=2 * whole.spec.head_size * whole.dtype.itemsize,
        dtype=str(whole.dtype).removeprefix("torch."),
        windows=tuple(whole.spec.windows),
    )


class KvSlice:
    """Some layers and heads, staged as a pool would hold them that had only those, and blocks of `grain` tokens.

    Numbers that lie together both here and there are copied as one run: with all heads and equal blocks, a whole block.
    """

    def __init__(self, kv: KvTensors, part: KvPart, grain: int, slab_order: SlabOrder) -> None:
        offsets = _offsets_in_block(
            kv.layout.block_shape, range(part.first_head, part.end_head), grain, slab_order
        )
        block_size = math.prod(kv.layout.block_shape)
        self._grain = grain
        run_starts = np.nonzero(np.diff(offsets, prepend=-2) != 1)
        run = int(
            np.gcd.reduce([block_size, offsets.shape[1], *run_starts[1], *offsets[run_starts]])
        )
        self._runs = offsets[:, ::run] // run
        self._runs_per_block = block_size // run
        word_bytes = math.gcd(8, run_bytes := run * kv.layout.dtype.itemsize)
        self._pools = []
        for group, members in enumerate(kv.layout.spec.layer_groups):
            first, end = (
                sum(layer < bound for layer in members)
                for bound in (part.first_layer, part.end_layer)
            )
            words = (
                kv.words(group).view(_WORDS[word_bytes]).unflatten(2, (-1, run_bytes // word_bytes))
            )
            self._pools.append(words.flatten(1, 2)[first:end])
        self._spare_blocks = kv.num_blocks

    def gather(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """`tokens` count from the start of the first block, and `staging` is bytes of exactly their size."""
        copy_rows(self._pools[group], self._rows(blocks, tokens), staging, gathers=True)

    def scatter(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        copy_rows(self._pools[group], self._rows(blocks, tokens), staging, gathers=False)

    def warm_up(self) -> None:
        """Compiles and loads the copies' kernels. It touches no block that is in use."""
        for pool, spare_block in zip(self._pools, self._spare_blocks, strict=True):
            rows = self._rows([spare_block], range(self._grain))
            staging = pool.new_empty(len(pool), len(rows), pool.shape[2])
            for gathers in (True, False):
                copy_rows(pool, rows, staging, gathers)

    def _rows(self, blocks: Sequence[int], tokens: range) -> np.ndarray:
        by_grain = np.array(blocks, np.int64)[:, None, None] * self._runs_per_block + self._runs
        return by_grain.reshape(-1, self._runs.shape[1])[
            tokens.start // self._grain : tokens.stop // self._grain
        ].ravel()


def _offsets_in_block(
    block_shape: tuple[int, ...], heads: range, grain: int, slab_order: SlabOrder
) -> np.ndarray:
    """For each grain of a block, where its numbers are, in the order that they are staged."""
    _, num_heads, tokens_per_block, head_size = block_shape
    in_slab = slab_order(tokens_per_block, head_size).reshape(2, -1, grain * head_size)
    staged_order = slab_order(grain, head_size).reshape(2, 1, -1).argsort()
    # [grains, K and V, numbers]
    in_slab = np.take_along_axis(in_slab, staged_order, axis=2).transpose(1, 0, 2)
    slabs = np.arange(2)[:, None] * num_heads + np.array(heads)
    return (slabs[:, :, None] * tokens_per_block * head_size + in_slab[:, :, None]).reshape(
        len(in_slab), -1
    )
