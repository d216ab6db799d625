"""The EAGLE draft head for speculative decoding (Li et al., 2024)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_engine.config.head_specs import EagleSpec
from model_engine.kernels.attention_backend import LayerCache, Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import ReplicatedLinear
from model_engine.layers.mlp import GATES, load_gated_mlp
from model_engine.layers.norm import RMSNorm
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import DecoderModel


class Eagle:
    """A decoder layer that predicts a token's hidden state from its embedding and the last state.

    Its KV is a further layer of the target model's cache, which no step of that model reads. A
    slot's KV depends only on the tokens up to it, so sequences that share a block write the same
    there.
    """

    def __init__(self, loader: WeightLoader, heads: EagleSpec, model: DecoderModel | None) -> None:
        config = loader.config
        hidden_size = loader.spec.hidden_size
        self._kernels = loader.kernels
        self._model = model
        self._heads = heads
        self.fc = ReplicatedLinear(loader, "fc", 2 * hidden_size, hidden_size, heads.has_bias)
        has_bias = config.get("attention_bias", False)
        biased = ["o_proj"] if has_bias else []
        if config.get("qkv_bias", has_bias or config.get("model_type") == "qwen2"):
            biased += ["q_proj", "k_proj", "v_proj"]
        attn = Attention(loader, 0, get_rope(loader))
        self.self_attn = load_self_attention(loader, "layers.0.self_attn", attn, biased)
        self.post_attention_layernorm = RMSNorm(
            loader, "layers.0.post_attention_layernorm", config.rms_norm_eps
        )
        gate = config.look_up("hidden_act", GATES)
        self.mlp = load_gated_mlp(loader, "layers.0.mlp", gate, config.get("mlp_bias", False))

    def advance(
        self, hidden_states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        """Returns each token's predicted hidden state, given that of the token before it."""
        assert self._model
        # No hidden state comes before the first token, so its slot is empty. It is masked as an
        # encoder's slot would be.
        attn_metadata = self._kernels.attention.build_metadata(
            [span._replace(num_encoded=1) for span in spans], kv.layout.tokens_per_block
        )
        host_positions = [span.start + row - 1 for span in spans for row in range(span.length)]
        input_ids, positions = torch.tensor(
            [token_ids, host_positions], device=self._kernels.device
        )
        x = self.fc(torch.cat([self._model.embed_tokens.embed(input_ids), hidden_states], dim=1))
        _, blocks = kv.layers[self._heads.find_cache_layer(kv.layout.spec.cache)]
        context = ForwardContext([LayerCache(blocks, attn_metadata)], positions)
        x = self.self_attn(x, context, residual=x)
        return self.mlp(self.post_attention_layernorm(x), context, residual=x)

    def logits(self, hidden_states: Tensor, depth: int) -> Tensor:
        """Returns draft logits from the target model's LM head, whatever the depth."""
        assert self._model
        return self._model.head(hidden_states)
