"""The KV cache's tensors on the device, their layout, and copies of whole blocks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_engine.config.cache_spec import count_block_bytes
from model_engine.config.model_spec import ModelSpec
from model_engine.kv_cache.sliding_window import NO_BLOCK
from model_engine.step_plan import Chunk

_OVERREAD_ELEMENTS = 16  # the CPU kernels load whole vectors, and so may read this far past a block
_MAX_FORK_STAGING_BYTES = 64 << 20
WORD_DTYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


@dataclass(frozen=True)
class KvLayout:
    """The shape and dtype of one rank's KV blocks."""

    spec: ModelSpec
    dtype: torch.dtype  # of every layer that is not always float32
    tokens_per_block: int

    def block_shape(self, layer: int) -> tuple[int, ...]:
        return self.spec.cache.layers[layer].block_shape(self.tokens_per_block)

    def layer_dtype(self, layer: int) -> torch.dtype:
        return torch.float32 if self.spec.cache.layers[layer].is_float32 else self.dtype

    def layer_bytes(self, layer: int) -> int:
        """Returns the size of one block of one layer."""
        spec = self.spec.cache.layers[layer]
        return count_block_bytes(spec, self.tokens_per_block, self.dtype.itemsize)

    @property
    def block_bytes(self) -> list[int]:
        """The size of one block of each cache group, over all the group's layers."""
        return [sum(map(self.layer_bytes, layers)) for layers in self.spec.cache.layer_groups]


class LayerStack(NamedTuple):
    """The blocks of those layers of a cache group that have one shape and dtype."""

    layers: list[int]
    blocks: Tensor  # [layers, blocks, halves, heads, entries per block, size]
    # Words of 8 bytes copy fastest, if they fit. A group's stacks all have the same word, so that
    # each is aligned when they follow one another in a buffer.
    word_bytes: int

    @property
    def words(self) -> Tensor:
        """The blocks as [layers, blocks, words]."""
        return self.blocks.flatten(2).view(WORD_DTYPES[self.word_bytes])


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
        # For each cache layer, this has its cache group and its tensor of blocks.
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
            copies = [
                (borrowed[group], chunk.block_tables[group][chunk.start // size])
                for chunk, borrowed in forked
                if block_bytes and borrowed[group] != NO_BLOCK
            ]
            batch_size = max(1, _MAX_FORK_STAGING_BYTES // max(block_bytes, 1))
            for first in range(0, len(copies), batch_size):
                sources, targets = zip(*copies[first : first + batch_size], strict=True)
                num_bytes = len(sources) * block_bytes
                staging = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
                self.gather(group, sources, staging)
                self.scatter(group, targets, staging)

    def _allocate_group(self, layers: list[int], num_blocks: int) -> list[LayerStack]:
        layout = self.layout
        layers_by_form = defaultdict(list)
        for layer in layers:
            layers_by_form[layout.block_shape(layer), layout.layer_dtype(layer)].append(layer)
        word_bytes = math.gcd(8, *map(layout.layer_bytes, layers))
        stacks = []
        for (shape, dtype), alike in layers_by_form.items():
            spare_blocks = math.ceil(_OVERREAD_ELEMENTS / math.prod(shape))
            size = len(alike), num_blocks + spare_blocks, *shape
            blocks = torch.empty(size, dtype=dtype, device=self.device)
            stacks.append(LayerStack(alike, blocks, word_bytes))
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
