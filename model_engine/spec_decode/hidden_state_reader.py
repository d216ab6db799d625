"""Reads back the hidden states that `layers/hidden_state_cache.py` has stored."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.interface import Kernels
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors


class HiddenStateReader:
    """Reads the stored hidden states back from the KV blocks."""

    def __init__(self, kv: KvTensors, kernels: Kernels) -> None:
        spec = kv.layout.spec
        self._block_size = kv.layout.tokens_per_block
        self._kernels = kernels
        layer = spec.cache.hidden_state_layer
        assert layer is not None
        _, self._blocks = kv.layers[layer]
        _, _, num_heads, _, head_dim = self._blocks.shape
        in_slab = kernels.attention.slab_order(self._block_size, head_dim).transpose(1, 0, 2)
        slabs = np.arange(2 * num_heads).reshape(2, -1, 1) * self._block_size * head_dim
        # For each token of a block, these are the offsets of its elements within the block.
        offsets = (in_slab[:, :, None] + slabs).reshape(self._block_size, -1)
        self._offsets = torch.from_numpy(offsets).to(kv.device)
        self._hidden_size = spec.hidden_size

    def __call__(self, sequences: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Tensor:
        """Returns a hidden state for each slot. A sequence is a block table and a list of slots."""
        size = self._block_size
        locations = [
            (table[slot // size], slot % size) for table, slots in sequences for slot in slots
        ]
        indices = upload(np.array(locations, np.int64).T.ravel(), self._kernels.device)
        blocks, tokens = indices.view(2, -1)
        padded = self._blocks.flatten(1)[blocks[:, None], self._offsets[tokens]]
        hidden_states = padded[:, : self._hidden_size]
        return hidden_states.to(self._kernels.activation_dtype).contiguous()
