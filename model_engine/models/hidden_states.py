"""A token's *feature* is what the model's head reads. Medusa and EAGLE guess from features.

They are kept in further layers of the token's KV block, so they are reused, transferred and recovered as KV is.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.config.head_specs import count_feature_layers
from model_engine.kernels.interface import Kernels, LayerCache
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import Decoder


class FeatureDecoder(Decoder):
    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        spec = self.spec
        count = count_feature_layers(self.spec)
        x = super().hidden_states(token_ids, positions, inputs_embeds, caches[: spec.num_layers])
        features = self._norm(x)
        width = 2 * spec.num_kv_heads * spec.head_size
        if missing := count * width - spec.hidden_size:
            features = self.kernels.run_eager(
                lambda rows: functional.pad(rows, (0, missing)), features, count * width
            )
        for at, cache in enumerate(caches[spec.num_layers :][:count]):
            part = features[:, at * width : (at + 1) * width].contiguous()
            self.kernels.rotate_and_store(part.view(len(x), -1, spec.head_size), None, *cache)
        return x

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self._embeddings
        return self._embeddings.embed(token_ids)

    def head(self, features: Tensor) -> Tensor:
        return self._head.logits(features)


class FeatureReader:
    def __init__(self, kv: KvTensors, kernels: Kernels) -> None:
        spec = kv.layout.spec
        self._block_size = kv.layout.tokens_per_block
        self._kernels = kernels
        self._layers = [
            blocks for _, blocks in kv.layers[spec.num_layers :][: count_feature_layers(spec)]
        ]
        in_slab = kernels.slab_order(self._block_size, spec.head_size).transpose(1, 0, 2)
        slabs = (
            np.arange(2 * spec.num_kv_heads).reshape(2, -1, 1) * self._block_size * spec.head_size
        )
        # For each token of a block, where its numbers are.
        self._offsets = torch.from_numpy(
            (in_slab[:, :, None] + slabs).reshape(self._block_size, -1)
        ).to(kv.device)
        self._width = spec.hidden_size

    def __call__(self, sequences: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Tensor:
        """For each, a block table and places."""
        size = self._block_size
        found = [
            (table[place // size], place % size) for table, places in sequences for place in places
        ]
        blocks, tokens = upload(np.array(found, np.int64).T.ravel(), self._kernels.device).view(
            2, -1
        )
        parts = [layer.flatten(1)[blocks[:, None], self._offsets[tokens]] for layer in self._layers]
        return (
            torch.cat(parts, dim=1)[:, : self._width]
            .to(self._kernels.activation_dtype)
            .contiguous()
        )
