"""The memory behind the blocks."""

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
    spec: ModelSpec
    dtype: torch.dtype
    tokens_per_block: int

    @property
    def block_shape(self) -> tuple[int, ...]:
        """Of one layer."""
        return (2, self.spec.num_kv_heads, self.tokens_per_block, self.spec.head_size)

    @property
    def block_bytes(self) -> list[int]:
        """For each cache group, over all its layers."""
        return [
            len(layers) * math.prod(self.block_shape) * self.dtype.itemsize
            for layers in self.spec.layer_groups
        ]


class KvTensors:
    """For each cache group, [layers, blocks, 2, KV heads, tokens per block, head size]."""

    def __init__(self, layout: KvLayout, num_blocks: int | list[int], device: torch.device) -> None:
        """`num_blocks` is of every group, or of each."""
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
        # each layer's group and blocks
        self.layers = [by_layer[layer] for layer in sorted(by_layer)]

    def gather(self, group: int, blocks: Sequence[int], staging: Tensor) -> None:
        """Copies blocks into a byte buffer of exactly their size."""
        copy_rows(self.words(group), np.array(blocks, np.int64), staging, gathers=True)

    def scatter(self, group: int, blocks: Sequence[int], staging: Tensor) -> None:
        copy_rows(self.words(group), np.array(blocks, np.int64), staging, gathers=False)

    def copy_forked_blocks(self, chunks: Sequence[Chunk]) -> None:
        """Before a step: gives each sequence that has just forked its own copy of the partly filled block."""
        size = self.layout.tokens_per_block
        forked = [
            (chunk, chunk.extras.copied_from)
            for chunk in chunks
            if chunk.extras and chunk.extras.copied_from
        ]
        for group, block_bytes in enumerate(self.layout.block_bytes if forked else ()):
            staging = torch.empty(len(forked) * block_bytes, dtype=torch.uint8, device=self.device)
            self.gather(group, [sources[group] for _, sources in forked], staging)
            self.scatter(
                group,
                [chunk.block_tables[group][chunk.start // size] for chunk, _ in forked],
                staging,
            )

    def words(self, group: int) -> Tensor:
        """[layers, blocks, words], of 8 bytes where they can be, since those copy fastest."""
        numbers = self._groups[group].flatten(2)  # a block has K and V, and an even head size
        return numbers.view(torch.int32 if numbers.shape[2] * numbers.itemsize % 8 else torch.int64)


def copy_rows(pool: Tensor, rows: np.ndarray, staging: Tensor, gathers: bool) -> None:
    """Between those rows of each layer of [layers, rows, words], and a buffer of exactly their size."""
    if not len(pool):  # a stage may have no layer of a group
        return
    staged = staging.view(pool.dtype).view(len(pool), len(rows), -1)
    if pool.is_cuda:
        # a machine with no GPU may lack Triton
        from model_engine.kernels.cuda.block_copy import copy_blocks

        copy_blocks(pool, rows, staged, gathers)
    elif gathers:
        torch.index_select(pool, 1, torch.from_numpy(rows), out=staged)
    else:
        # index_copy_ goes word by word, and takes three times as long as copying each row as one item.
        row_type = np.dtype((np.void, pool.shape[2] * pool.element_size()))
        for layer, part in zip(
            pool.numpy().view(row_type)[..., 0], staged.numpy().view(row_type)[..., 0], strict=True
        ):
            layer[rows] = part
