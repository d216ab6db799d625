"""The EAGLE draft head for speculative decoding (Li et al., 2024)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_engine.kernels.interface import LayerCache, Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.layers.encoder_layers import Linear
from model_engine.layers.rotary_embedding import RotaryEmbedding
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Attention, GatedMlp, RMSNorm
from model_engine.models.hidden_states import HiddenStateDecoder


class Eagle:
    """A decoder layer that predicts a token's hidden state from its embedding and the last state.

    Its KV is the last layer of the target model's blocks, which no step of that model reads. A
    slot's KV depends only on the tokens up to it, so sequences that share a block write the same
    there.
    """

    def __init__(self, loader: WeightLoader, has_bias: bool, model: HiddenStateDecoder) -> None:
        spec = loader.spec
        self._kernels = loader.kernels
        self._model = model
        self.fc = Linear.load(loader, ["fc"], spec.hidden_size, 2 * spec.hidden_size, has_bias)
        self.self_attn = Attention(loader, "layers.0.self_attn", window=None)
        self.post_attention_layernorm = RMSNorm(
            loader, "layers.0.post_attention_layernorm", spec.hidden_size
        )
        self.mlp = GatedMlp(loader, "layers.0.mlp")
        self.rotary_emb = RotaryEmbedding(spec, spec.rope_parameters, loader.kernels)

    def advance(
        self, hidden_states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        """Returns each token's predicted hidden state, given that of the token before it."""
        # No hidden state comes before the first token, so its slot is empty. It is masked as an
        # encoder's slot would be.
        attn_metadata = self._kernels.build_attn_metadata(
            [span._replace(num_encoded=1) for span in spans], kv.layout.tokens_per_block
        )
        host_positions = [span.start + row - 1 for span in spans for row in range(span.length)]
        input_ids, positions = torch.tensor(
            [token_ids, host_positions], device=self._kernels.device
        )
        x = self.fc(torch.cat([self._model.embed(input_ids), hidden_states], dim=1))
        _, blocks = kv.layers[-1]
        x = self.self_attn(x, x, self.rotary_emb(positions), LayerCache(blocks, attn_metadata))
        return self.mlp(self.post_attention_layernorm(x), x, attn_metadata)

    def logits(self, hidden_states: Tensor, depth: int) -> Tensor:
        """Returns draft logits from the target model's LM head, whatever the depth."""
        return self._model.head(hidden_states)
