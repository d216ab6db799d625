"""OLMo 2."""

from dataclasses import dataclass

from torch import Tensor

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, QKNormAttention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.mlp import GATES, Mlp, load_gated_mlp
from model_engine.layers.norm import RMSNorm
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import DecoderLayer, DecoderModel
from model_engine.models.decoder_config import read_decoder_spec, read_uniform_windows


@dataclass
class Olmo2DecoderLayer:
    """A layer that normalises each block's output, and not its input."""

    self_attn: QKNormAttention
    post_attention_layernorm: RMSNorm
    mlp: Mlp
    post_feedforward_layernorm: RMSNorm

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        output = self.self_attn(hidden_states, context)
        hidden_states = self.post_attention_layernorm(output, residual=hidden_states)
        output = self.mlp(hidden_states, context)
        return self.post_feedforward_layernorm(output, residual=hidden_states)


class Olmo2ForCausalLM(DecoderModel):
    """A decoder of Olmo2DecoderLayers."""

    title = "OLMo 2"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return read_decoder_spec(config, read_uniform_windows(config, None))

    def build_layer(self, loader: WeightLoader, prefix: str, layer: int) -> DecoderLayer:
        attn = Attention(loader, layer, get_rope(loader))
        return Olmo2DecoderLayer(
            QKNormAttention(loader, f"{prefix}.self_attn", attn, loader.config.attention_bias),
            self.build_norm(loader, f"{prefix}.post_attention_layernorm"),
            load_gated_mlp(loader, f"{prefix}.mlp", loader.config.look_up("hidden_act", GATES)),
            self.build_norm(loader, f"{prefix}.post_feedforward_layernorm"),
        )
