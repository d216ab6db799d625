"""The KV cache's tensors on the device, their layout, and copies of whole blocks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_engine.config.model_spec import ModelSpec
from model_engine.step_plan import Chunk

_OVERREAD_ELEMENTS = 16  # the CPU kernels load whole vectors, and so may read this far past a block


@dataclass(frozen=True)
class KvLayout:
    """The shape and dtype of one rank's KV blocks."""

    spec: ModelSpec
    dtype: torch.dtype
    tokens_per_block: int

    @property
    def block_bytes(self) -> list[int]:
        """The size of one block of each cache group, over all the group's layers."""
        cache = self.spec.cache
        values_per_token = [
            sum(cache.layers[layer].values_per_token for layer in layers)
            for layers in cache.layer_groups
        ]
        return [count * self.tokens_per_block * self.dtype.itemsize for count in values_per_token]


class LayerStack(NamedTuple):
    """The blocks of those layers of a cache group that have one shape."""

    layers: list[int]
    blocks: Tensor  # [layers, blocks, 2, KV heads, tokens per block, head size]

    @property
    def words(self) -> Tensor:
        """The blocks as [layers, blocks, words]. Words of 8 bytes copy fastest, if they fit."""
        elements = self.blocks.flatten(2)
        # This is a multiple of 4, because a block has K and V, and an even head size.
        block_bytes = elements.shape[2] * elements.itemsize
        return elements.view(torch.int32 if block_bytes % 8 else torch.int64)


class KvTensors:
    """One rank's KV cache. `stacks` has each cache group's tensors: for most models, just one."""

    def __init__(self, layout: KvLayout, num_blocks: int | list[int], device: torch.device) -> None:
        """`num_blocks` is one size for all the groups' pools, or a size for each."""
        self.layout = layout
        self.device = device
        groups = layout.spec.cache.layer_groups
        self.num_blocks = [num_blocks] * len(groups) if isinstance(num_blocks, int) else num_blocks
        self.stacks = [
            self._allocate_group(layers, count)
            for layers, count in zip(groups, self.num_blocks, strict=True)
        ]
        by_layer = {
            layer: (group, blocks)
            for group, stacks in enumerate(self.stacks)
            for stack in stacks
            for layer, blocks in zip(stack.layers, stack.blocks, strict=True)
        }
        # For each layer of the model, this has its cache group and its tensor of blocks.
        self.layers = [by_layer[layer] for layer in sorted(by_layer)]

    def gather(self, group: int, blocks: Sequence[int], staging: Tensor) -> None:
        """Copies blocks into a byte buffer of exactly their size."""
        copy_rows(self._select_blocks(group, blocks), staging, gathers=True)

    def scatter(self, group: int, blocks: Sequence[int], staging: Tensor) -> None:
        """Copies a buffer that `gather` has filled into blocks."""
        copy_rows(self._select_blocks(group, blocks), staging, gathers=False)

    def copy_forked_blocks(self, chunks: Sequence[Chunk]) -> None:
        """Copies the partly filled block of each sequence that has just forked, before its step."""
        size = self.layout.tokens_per_block
        forked = [
            (chunk, chunk.extras.copy_from_blocks)
            for chunk in chunks
            if chunk.extras and chunk.extras.copy_from_blocks
        ]
        if not forked:
            return
        for group, block_bytes in enumerate(self.layout.block_bytes):
            staging = torch.empty(len(forked) * block_bytes, dtype=torch.uint8, device=self.device)
            self.gather(group, [sources[group] for _, sources in forked], staging)
            targets = [chunk.block_tables[group][chunk.start // size] for chunk, _ in forked]
            self.scatter(group, targets, staging)

    def _allocate_group(self, layers: list[int], num_blocks: int) -> list[LayerStack]:
        layout = self.layout
        layers_by_shape = defaultdict(list)
        for layer in layers:
            shape = layout.spec.cache.layers[layer].block_shape(layout.tokens_per_block)
            layers_by_shape[shape].append(layer)
        stacks = []
        for shape, alike in layers_by_shape.items():
            spare_blocks = math.ceil(_OVERREAD_ELEMENTS / math.prod(shape))
            size = len(alike), num_blocks + spare_blocks, *shape
            stacks.append(
                LayerStack(alike, torch.empty(size, dtype=layout.dtype, device=self.device))
            )
        return stacks

    def _select_blocks(self, group: int, blocks: Sequence[int]) -> list[tuple[Tensor, np.ndarray]]:
        rows = np.array(blocks, np.int64)
        return [(stack.words, rows) for stack in self.stacks[group]]


def copy_rows(
    selections: Sequence[tuple[Tensor, np.ndarray]], staging: Tensor, gathers: bool
) -> None:
    """Gathers rows into `staging`, a byte buffer of exactly their size, or scatters them from it.

    A selection is a pool of [layers, rows, words], and the rows to take of each of its layers.
    """
    start = 0
    for pool, rows in selections:
        end = start + len(pool) * len(rows) * pool.shape[2] * pool.element_size()
        _copy_pool_rows(pool, rows, staging[start:end], gathers)
        start = end


def _copy_pool_rows(pool: Tensor, rows: np.ndarray, staging: Tensor, gathers: bool) -> None:
    staged = staging.view(pool.dtype).view(len(pool), len(rows), -1)
    if pool.is_cuda:
        # This is imported late, because a machine with no GPU may lack Triton.
        from model_engine.kernels.cuda.block_copy import copy_blocks

        copy_blocks(pool, rows, staged, gathers)
    elif gathers:
        torch.index_select(pool, 1, torch.from_numpy(rows), out=staged)
    else:
        # NumPy copies each row as one item. index_copy_ goes by words, and is three times as slow.
        row_type = np.dtype((np.void, pool.shape[2] * pool.element_size()))
        layers = pool.numpy().view(row_type)[..., 0]
        staged_layers = staged.numpy().view(row_type)[..., 0]
        for layer, staged_rows in zip(layers, staged_layers, strict=True):
            layer[rows] = staged_rows
