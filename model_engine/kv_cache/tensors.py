"""The KV cache's tensors on the device, their layout, and copies of whole blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    def block_shape(self) -> tuple[int, ...]:
        """The shape of one block in one layer. The first axis is K and V."""
        return (2, self.spec.num_kv_heads, self.tokens_per_block, self.spec.head_dim)

    @property
    def block_bytes(self) -> list[int]:
        """The size of one block of each cache group, over all the group's layers."""
        return [
            len(layers) * math.prod(self.block_shape) * self.dtype.itemsize
            for layers in self.spec.layer_groups
        ]


class KvTensors:
    """One rank's KV cache: a tensor for each cache group.

    Each is [layers, blocks, 2, KV heads, tokens per block, head size].
    """

    def __init__(self, layout: KvLayout, num_blocks: int | list[int], device: torch.device) -> None:
        """`num_blocks` is one size for all the groups' pools, or a size for each."""
        self.layout = layout
        self.device = device
        groups = layout.spec.layer_groups
        self.num_blocks = [num_blocks] * len(groups) if isinstance(num_blocks, int) else num_blocks
        spare_blocks = math.ceil(_OVERREAD_ELEMENTS / math.prod(layout.block_shape))
        self._groups = [
            torch.empty(
                (len(layers), count + spare_blocks, *layout.block_shape),
                dtype=layout.dtype,
                device=device,
            )
            for layers, count in zip(groups, self.num_blocks, strict=True)
        ]
        by_layer = {
            layer: (group, self._groups[group][index])
            for group, layers in enumerate(groups)
            for index, layer in enumerate(layers)
        }
        # For each layer of the model, this has its cache group and its tensor of blocks.
        self.layers = [by_layer[layer] for layer in sorted(by_layer)]

    def gather(self, group: int, blocks: Sequence[int], staging: Tensor) -> None:
        """Copies blocks into a byte buffer of exactly their size."""
        copy_rows(self.words(group), np.array(blocks, np.int64), staging, gathers=True)

    def scatter(self, group: int, blocks: Sequence[int], staging: Tensor) -> None:
        """Copies a buffer that `gather` has filled into blocks."""
        copy_rows(self.words(group), np.array(blocks, np.int64), staging, gathers=False)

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

    def words(self, group: int) -> Tensor:
        """Views a group as [layers, blocks, words]. Words of 8 bytes copy fastest, if they fit."""
        elements = self._groups[group].flatten(2)
        # This is a multiple of 4, because a block has K and V, and an even head size.
        block_bytes = elements.shape[2] * elements.itemsize
        return elements.view(torch.int32 if block_bytes % 8 else torch.int64)


def copy_rows(pool: Tensor, rows: np.ndarray, staging: Tensor, gathers: bool) -> None:
    """Gathers rows of every layer of a pool into `staging`, or scatters them back from it.

    The pool is [layers, rows, words], and `staging` has exactly the size of the chosen rows.
    """
    if not len(pool):  # a pipeline stage may have no layer of a group
        return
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
