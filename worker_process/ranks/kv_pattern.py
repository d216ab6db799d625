"""Known numbers in a rank's pool. Each depends on its layer, head, token and place in the key or value.

They are written and read without the gather, the scatter or the routes, so that a fault in those cannot cancel out.
"""

from typing import NamedTuple

import numpy as np
import torch

from baton.messages import KvPart
from model_engine.kv_cache.slices import SlabOrder
from model_engine.kv_cache.tensors import KvTensors


class Pattern(NamedTuple):
    seed: int
    num_tokens: int


class WrongHead(NamedTuple):
    """Layer and head count in the whole model."""

    layer: int
    head: int
    first_token: int
    num_bytes: int


class PatternBlocks:
    """The first blocks of each cache group, taken in the order of `table`. No request may be using the pool."""

    def __init__(
        self, kv: KvTensors, part: KvPart, slab_order: SlabOrder, table: list[int]
    ) -> None:
        _, _, self._block_size, self._head_size = kv.layout.block_shape
        self._heads = range(part.first_head, part.end_head)
        self._table = table
        self._word = np.dtype(f"u{kv.layout.dtype.itemsize}")
        self._places = slab_order(self._block_size, self._head_size).reshape(2, -1)
        layers = enumerate(kv.layers, part.first_layer)
        self._layers = {
            layer: blocks[: len(table)].flatten(3).view(torch.uint8)
            for layer, (_, blocks) in layers
        }

    def write(self, pattern: Pattern | None) -> None:
        """None clears them. The copies from the host have ended when it returns."""
        stored_order = self._places.argsort()
        for layer, blocks in self._layers.items():
            image = np.zeros(blocks.shape, np.uint8)
            if pattern:
                for half, numbers in enumerate(self._numbers(pattern, layer)):
                    image.view(self._word)[self._table, half] = numbers.take(
                        stored_order[half], axis=2
                    )
            blocks.copy_(torch.from_numpy(image))

    def compare(self, pattern: Pattern) -> list[WrongHead]:
        """Slots beyond the pattern's last token must still be clear."""
        wrong = []
        for layer, blocks in self._layers.items():
            image = blocks.cpu().numpy().view(self._word)
            found = np.stack(
                [image[self._table, half].take(self._places[half], axis=2) for half in range(2)]
            )
            if (differences := found ^ self._numbers(pattern, layer)).any():
                by_slot = differences.view(np.uint8).reshape(*found.shape[:3], self._block_size, -1)
                by_head = (
                    np.count_nonzero(by_slot, axis=(0, 4))
                    .swapaxes(0, 1)
                    .reshape(len(self._heads), -1)
                )
                wrong += [
                    WrongHead(layer, head, int(by_token.nonzero()[0][0]), int(by_token.sum()))
                    for head, by_token in zip(self._heads, by_head, strict=True)
                    if by_token.any()
                ]
        return wrong

    def _numbers(self, pattern: Pattern, layer: int) -> np.ndarray:
        """[keys and values, blocks in the tokens' order, heads, a block's tokens x head size]"""
        numbers = np.zeros(
            (2, len(self._heads), len(self._table) * self._block_size * self._head_size), self._word
        )
        count = pattern.num_tokens * self._head_size
        for half, index in np.ndindex(2, len(self._heads)):
            # Unlike a Generator's, a bit generator's stream is the same in every version of numpy.
            bits = np.random.PCG64([pattern.seed, layer, self._heads[index], half])
            numbers[half, index, :count] = bits.random_raw(
                -(-count * self._word.itemsize // 8)
            ).view(self._word)[:count]
        return numbers.reshape(2, len(self._heads), len(self._table), -1).swapaxes(1, 2)
