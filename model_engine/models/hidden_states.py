"""Stores each token's final hidden state in the KV cache, for Medusa and EAGLE to draft from.

The hidden state is the LM head's input, which the EAGLE paper calls a *feature*. It is kept in
extra layers of the token's KV block, so it is reused, transferred and recovered as KV is.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.config.head_specs import count_hidden_state_layers
from model_engine.kernels.interface import Kernels, LayerCache
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import Decoder


class HiddenStateDecoder(Decoder):
    """A Decoder that also writes its normalised hidden states to the extra KV layers."""

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        spec = self.spec
        num_extra_layers = count_hidden_state_layers(self.spec)
        x = super().hidden_states(token_ids, positions, inputs_embeds, caches[: spec.num_layers])
        normed = self.norm(x)
        kv_width = 2 * spec.num_kv_heads * spec.head_dim
        padding = num_extra_layers * kv_width - spec.hidden_size
        if padding:
            normed = self.kernels.run_eager(
                lambda rows: functional.pad(rows, (0, padding)), normed, num_extra_layers * kv_width
            )
        for index, cache in enumerate(caches[spec.num_layers :][:num_extra_layers]):
            part = normed[:, index * kv_width : (index + 1) * kv_width].contiguous()
            self.kernels.rotate_and_store(part.view(len(x), -1, spec.head_dim), None, *cache)
        return x

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self.embed_tokens
        return self.embed_tokens.embed(token_ids)

    def head(self, hidden_states: Tensor) -> Tensor:
        """Returns the logits of hidden states that have had the final norm already."""
        return self.lm_head.logits(hidden_states)


class HiddenStateReader:
    """Reads the stored hidden states back from the KV blocks."""

    def __init__(self, kv: KvTensors, kernels: Kernels) -> None:
        spec = kv.layout.spec
        self._block_size = kv.layout.tokens_per_block
        self._kernels = kernels
        self._layers = [
            blocks for _, blocks in kv.layers[spec.num_layers :][: count_hidden_state_layers(spec)]
        ]
        in_slab = kernels.slab_order(self._block_size, spec.head_dim).transpose(1, 0, 2)
        slabs = (
            np.arange(2 * spec.num_kv_heads).reshape(2, -1, 1) * self._block_size * spec.head_dim
        )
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
        parts = [layer.flatten(1)[blocks[:, None], self._offsets[tokens]] for layer in self._layers]
        hidden_states = torch.cat(parts, dim=1)[:, : self._hidden_size]
        return hidden_states.to(self._kernels.activation_dtype).contiguous()
