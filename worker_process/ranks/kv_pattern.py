"""Writes a known pattern into a rank's KV pool and checks it, for `baton verify`'s link test.

Each number depends on its layer, head, token and position in the key or value. The numbers are
written and read without the transfer's gather, scatter or routes, so that a fault in those cannot
cancel itself out.
"""

from typing import NamedTuple

import numpy as np
import torch

from baton.messages import KvPart
from model_engine.kv_cache.slices import SlabOrder
from model_engine.kv_cache.tensors import KvTensors


class Pattern(NamedTuple):
    """Pseudo-random KV for some tokens, which both ends of a link can compute from the seed."""

    seed: int
    num_tokens: int


class WrongHead(NamedTuple):
    """One KV head whose bytes differ from the pattern. Layer and head count in the whole model."""

    layer: int
    head: int
    first_token: int  # the first that is wrong
    num_bytes: int  # how many are wrong


class _PatternLayer(NamedTuple):
    """This rank's part of one layer. Its index and its heads count in the whole model."""

    number: int
    heads: range
    head_size: int
    offsets: np.ndarray  # for each half: where the kernels store each word of one head of a block
    blocks: torch.Tensor  # as bytes


class PatternBlocks:
    """The first blocks of each cache group, which hold the pattern in the order of `block_table`.

    No request may be using the pool. A *word* is one number of the KV's dtype, as an unsigned
    integer. A *half* is 0 for keys and 1 for values.
    """

    def __init__(
        self, kv: KvTensors, part: KvPart, slab_order: SlabOrder, block_table: list[int]
    ) -> None:
        self._tokens_per_block = kv.layout.tokens_per_block
        self._block_table = block_table
        self._word_dtype = np.dtype(f"u{kv.layout.dtype.itemsize}")
        self._layers = []
        for index, (_, blocks) in enumerate(kv.layers, part.first_layer):
            _, _, num_heads, _, head_size = blocks.shape
            set_size = num_heads // (part.end_head - part.first_head)  # a part counts sets of heads
            first_head = part.first_head * set_size
            self._layers.append(
                _PatternLayer(
                    index,
                    range(first_head, first_head + num_heads),
                    head_size,
                    slab_order(self._tokens_per_block, head_size).reshape(2, -1),
                    blocks[: len(block_table)].flatten(3).view(torch.uint8),
                )
            )

    def write(self, pattern: Pattern | None) -> None:
        """Writes the pattern, or zeros for None. The copies to the device end before it returns."""
        for layer in self._layers:
            stored_order = layer.offsets.argsort()
            host_bytes = np.zeros(layer.blocks.shape, np.uint8)
            if pattern:
                host_words = host_bytes.view(self._word_dtype)
                for half, words in enumerate(self._generate_words(pattern, layer)):
                    host_words[self._block_table, half] = words.take(stored_order[half], axis=2)
            layer.blocks.copy_(torch.from_numpy(host_bytes))

    def compare(self, pattern: Pattern) -> list[WrongHead]:
        """Returns the heads that differ from the pattern. Slots past its end must still be zero."""
        wrong_heads = []
        for layer in self._layers:
            host_words = layer.blocks.cpu().numpy().view(self._word_dtype)
            halves = [
                host_words[self._block_table, half].take(layer.offsets[half], axis=2)
                for half in range(2)
            ]
            wrong_bits = np.stack(halves) ^ self._generate_words(pattern, layer)
            if wrong_bits.any():
                wrong_heads += self._find_wrong_heads(layer, wrong_bits)
        return wrong_heads

    def _find_wrong_heads(self, layer: _PatternLayer, wrong_bits: np.ndarray) -> list[WrongHead]:
        # The shape becomes [half, block, head, slot, byte], and then the counts are [head, token].
        by_slot = wrong_bits.view(np.uint8).reshape(
            *wrong_bits.shape[:3], self._tokens_per_block, -1
        )
        counts = np.count_nonzero(by_slot, axis=(0, 4))
        counts = counts.swapaxes(0, 1).reshape(len(layer.heads), -1)
        return [
            WrongHead(layer.number, head, int(by_token.nonzero()[0][0]), int(by_token.sum()))
            for head, by_token in zip(layer.heads, counts, strict=True)
            if by_token.any()
        ]

    def _generate_words(self, pattern: Pattern, layer: _PatternLayer) -> np.ndarray:
        """Returns one layer of the pattern, with its blocks in the tokens' order.

        The shape is [half, block, head, tokens_per_block * head_size].
        """
        num_heads = len(layer.heads)
        num_blocks = len(self._block_table)
        words_per_head = num_blocks * self._tokens_per_block * layer.head_size
        words = np.zeros((2, num_heads, words_per_head), self._word_dtype)
        num_words = pattern.num_tokens * layer.head_size
        num_uint64s = -(-num_words * self._word_dtype.itemsize // 8)
        for half, index in np.ndindex(2, num_heads):
            # Unlike a Generator's, a bit generator's stream is the same in every version of numpy.
            generator = np.random.PCG64([pattern.seed, layer.number, layer.heads[index], half])
            random_words = generator.random_raw(num_uint64s).view(self._word_dtype)
            words[half, index, :num_words] = random_words[:num_words]
        return words.reshape(2, num_heads, num_blocks, -1).swapaxes(1, 2)
