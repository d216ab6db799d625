"""Llama. Most other families subclass it, and replace a block or two."""

from dataclasses import dataclass

from torch import Tensor

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.mlp import GATES, load_gated_mlp
from model_engine.layers.norm import RMSNorm
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block, DecoderLayer, DecoderModel
from model_engine.models.decoder_config import read_decoder_spec, read_uniform_windows

# These are the keys that a Llama's layers read, for a spec that is made without a config.json.
PLAIN_LLAMA_CONFIG = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
}


@dataclass
class LlamaDecoderLayer:
    """A pre-norm transformer layer. Each block adds the residual in its last kernel."""

    input_layernorm: RMSNorm
    self_attn: Block
    post_attention_layernorm: RMSNorm
    mlp: Block

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        normed = self.input_layernorm(hidden_states)
        hidden_states = self.self_attn(normed, context, hidden_states)
        normed = self.post_attention_layernorm(hidden_states)
        return self.mlp(normed, context, hidden_states)


class LlamaForCausalLM(DecoderModel):
    """Grouped-query attention with RoPE, and a SwiGLU MLP.

    In the `build_` methods, `prefix` is the name of the decoder layer.
    """

    title = "Llama 2 and 3, SmolLM and SmolLM2"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return read_decoder_spec(config, read_uniform_windows(config, None))

    def build_layer(self, loader: WeightLoader, prefix: str, layer: int) -> DecoderLayer:
        return LlamaDecoderLayer(
            self.build_norm(loader, f"{prefix}.input_layernorm"),
            self.build_attention(loader, prefix, layer),
            self.build_norm(loader, f"{prefix}.post_attention_layernorm"),
            self.build_mlp(loader, prefix, layer),
        )

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        attn = Attention(loader, layer, get_rope(loader))
        return load_self_attention(
            loader, f"{prefix}.self_attn", attn, loader.config.attention_bias
        )

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        gate = loader.config.look_up("hidden_act", GATES)
        return load_gated_mlp(loader, f"{prefix}.mlp", gate, loader.config.mlp_bias)
