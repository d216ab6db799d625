"""EAGLE (Li et al., 2024): one decoder layer predicts a token's feature from its embedding and the feature before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_engine.kernels.interface import LayerCache, Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.layers.encoder_layers import Linear
from model_engine.layers.rotary_embedding import RotaryEmbedding
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Attention, GatedMlp, RMSNorm
from model_engine.models.hidden_states import FeatureDecoder


class Eagle:
    """Its KV is the last layer of the model's blocks. A place's depends only on the tokens up to it, so sequences that
    share a block write the same there. No step of the model reads that layer.
    """

    def __init__(self, loader: WeightLoader, has_bias: bool, model: FeatureDecoder) -> None:
        spec = loader.spec
        self._kernels = loader.kernels
        self._model = model
        self._join = Linear.named(loader, ["fc"], spec.hidden_size, 2 * spec.hidden_size, has_bias)
        self._attention = Attention(loader, "layers.0.self_attn", None)
        self._norm = RMSNorm(loader, "layers.0.post_attention_layernorm", spec.hidden_size)
        self._mlp = GatedMlp(loader, "layers.0.mlp")
        self._rotation = RotaryEmbedding(spec, spec.rotary, loader.kernels)

    def advance(
        self, states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        # No feature comes before the first token, so its place is empty, and is hidden as an encoder's would be.
        attn_metadata = self._kernels.build_attn_metadata(
            [span._replace(num_encoded=1) for span in spans], kv.layout.tokens_per_block
        )
        positions = [span.start + at - 1 for span in spans for at in range(span.length)]
        ids, at = torch.tensor([token_ids, positions], device=self._kernels.device)
        x = self._join(torch.cat([self._model.embed(ids), states], dim=1))
        x = self._attention(x, x, self._rotation(at), LayerCache(kv.layers[-1][1], attn_metadata))
        return self._mlp(self._norm(x), x, attn_metadata)

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return self._model.head(states)
