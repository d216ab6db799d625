"""Writes a known pattern into a rank's KV pool and checks it, for `baton verify`'s link test.

Each number depends on its layer, head, token and position in the key, value or state. The numbers
are written and read without the transfer's gather, scatter or routes, so that a fault in those
cannot cancel itself out.
"""

from typing import NamedTuple

import numpy as np
import torch

from baton.messages import KvPart
from model_engine.config.cache_spec import LayerSpec, RecurrentSpec
from model_engine.kv_cache.slices import SlabOrder, locate_in_slabs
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
    spec: LayerSpec
    block_table: list[int]
    offsets: np.ndarray  # for each half: where the kernels store each word of one head of a block
    word_dtype: np.dtype
    blocks: torch.Tensor  # as bytes


class PatternBlocks:
    """The first blocks of each cache group, which hold the pattern in the order of its table.

    No request may be using the pool. A *word* is one number of a layer's dtype, as an unsigned
    integer. A *half* is 0 for keys and 1 for values, and other caches have only one.
    """

    def __init__(
        self, kv: KvTensors, part: KvPart, slab_order: SlabOrder, block_tables: list[list[int]]
    ) -> None:
        self._tokens_per_block = kv.layout.tokens_per_block
        self._layers = [
            _PatternLayer(
                number,
                heads,
                spec,
                block_tables[group],
                locate_in_slabs(spec, self._tokens_per_block, slab_order),
                np.dtype(f"u{blocks.itemsize}"),
                blocks[: max(block_tables[group]) + 1].flatten(3).view(torch.uint8),
            )
            for (number, heads), spec, (group, blocks) in zip(
                part.head_ranges().items(), kv.layout.spec.cache.layers, kv.layers, strict=True
            )
        ]

    def write(self, pattern: Pattern | None) -> None:
        """Writes the pattern, or zeros for None. The copies to the device end before it returns."""
        for layer in self._layers:
            stored_order = layer.offsets.argsort()
            host_bytes = np.zeros(layer.blocks.shape, np.uint8)
            if pattern:
                host_words = host_bytes.view(layer.word_dtype)
                for half, words in enumerate(self._generate_words(pattern, layer)):
                    host_words[layer.block_table, half] = words.take(stored_order[half], axis=2)
            layer.blocks.copy_(torch.from_numpy(host_bytes))

    def compare(self, pattern: Pattern) -> list[WrongHead]:
        """Returns the heads that differ from the pattern. Slots past its end must still be zero."""
        wrong_heads = []
        for layer in self._layers:
            host_words = layer.blocks.cpu().numpy().view(layer.word_dtype)
            halves = [
                host_words[layer.block_table, half].take(offsets, axis=2)
                for half, offsets in enumerate(layer.offsets)
            ]
            wrong_bits = np.stack(halves) ^ self._generate_words(pattern, layer)
            if wrong_bits.any():
                wrong_heads += self._find_wrong_heads(layer, wrong_bits)
        return wrong_heads

    def _find_wrong_heads(self, layer: _PatternLayer, wrong_bits: np.ndarray) -> list[WrongHead]:
        # The shape becomes [half, block, head, entry, byte], and then the counts are [head, entry].
        _, _, entries_per_block, _ = layer.spec.block_shape(self._tokens_per_block)
        by_entry = wrong_bits.view(np.uint8).reshape(*wrong_bits.shape[:3], entries_per_block, -1)
        counts = np.count_nonzero(by_entry, axis=(0, 4))
        counts = counts.swapaxes(0, 1).reshape(len(layer.heads), -1)
        step = layer.spec.tokens_per_entry
        return [
            WrongHead(layer.number, head, int(wrong.nonzero()[0][0]) * step, int(wrong.sum()))
            for head, wrong in zip(layer.heads, counts, strict=True)
            if wrong.any()
        ]

    def _generate_words(self, pattern: Pattern, layer: _PatternLayer) -> np.ndarray:
        """Returns one layer of the pattern, with its blocks in the tokens' order.

        The shape is [half, block, head, entries per block * size].
        """
        num_halves, num_heads, entries_per_block, size = layer.spec.block_shape(
            self._tokens_per_block
        )
        num_blocks = len(layer.block_table)
        words_per_head = num_blocks * entries_per_block * size
        words = np.zeros((num_halves, num_heads, words_per_head), layer.word_dtype)
        num_words = size
        if not isinstance(layer.spec, RecurrentSpec):
            num_words *= pattern.num_tokens // layer.spec.tokens_per_entry
        num_uint64s = -(-num_words * layer.word_dtype.itemsize // 8)
        for half, index in np.ndindex(num_halves, num_heads):
            # Unlike a Generator's, a bit generator's stream is the same in every version of numpy.
            generator = np.random.PCG64([pattern.seed, layer.number, layer.heads[index], half])
            random_words = generator.random_raw(num_uint64s).view(layer.word_dtype)
            words[half, index, :num_words] = random_words[:num_words]
        return words.reshape(num_halves, num_heads, num_blocks, -1).swapaxes(1, 2)
