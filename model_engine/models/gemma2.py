"""Gemma 2."""

from dataclasses import dataclass

from torch import Tensor

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.elementwise import Elementwise
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.mlp import GATES, Mlp, load_gated_mlp
from model_engine.layers.norm import RMSNorm
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block, DecoderLayer, DecoderModel
from model_engine.models.decoder_config import read_decoder_spec, read_layer_windows


@dataclass
class Gemma2DecoderLayer:
    """A layer with a norm both before and after each block. The second adds the residual."""

    input_layernorm: RMSNorm
    self_attn: Block
    post_attention_layernorm: RMSNorm
    pre_feedforward_layernorm: RMSNorm
    mlp: Mlp
    post_feedforward_layernorm: RMSNorm

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        output = self.self_attn(self.input_layernorm(hidden_states), context, None)
        hidden_states = self.post_attention_layernorm(output, residual=hidden_states)
        output = self.run_mlp(hidden_states, context)
        return self.post_feedforward_layernorm(output, residual=hidden_states)

    def run_mlp(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        return self.mlp(self.pre_feedforward_layernorm(hidden_states), context)


class Gemma2ForCausalLM(DecoderModel):
    """A decoder with sliding and full layers, which soft-caps attention's scores and the logits."""

    title = "Gemma 2"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        config.require("use_bidirectional_attention", False)
        return read_decoder_spec(config, read_layer_windows(config, config.sliding_window))

    def __init__(self, loader: WeightLoader, prefix: str = "model") -> None:
        super().__init__(loader, prefix)
        self.embedding_scale = loader.spec.hidden_size**0.5
        self._soft_cap = None
        if cap := loader.config.final_logit_softcapping:
            self._soft_cap = Elementwise(loader, lambda logits: (logits / cap).tanh_().mul_(cap))

    def build_layer(self, loader: WeightLoader, prefix: str, layer: int) -> DecoderLayer:
        config = loader.config
        attn = self.build_attention(loader, f"{prefix}.self_attn", layer)
        return Gemma2DecoderLayer(
            self.build_norm(loader, f"{prefix}.input_layernorm"),
            load_self_attention(loader, f"{prefix}.self_attn", attn, config.attention_bias),
            self.build_norm(loader, f"{prefix}.post_attention_layernorm"),
            self.build_norm(loader, f"{prefix}.pre_feedforward_layernorm"),
            load_gated_mlp(loader, f"{prefix}.mlp", config.look_up("hidden_activation", GATES)),
            self.build_norm(loader, f"{prefix}.post_feedforward_layernorm"),
        )

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Attention:
        scale = loader.config.query_pre_attn_scalar**-0.5
        softcap = loader.config.attn_logit_softcapping
        return Attention(loader, layer, get_rope(loader), scale=scale, softcap=softcap)

    def build_norm(self, loader: WeightLoader, name: str) -> RMSNorm:
        return RMSNorm(loader, name, loader.config.rms_norm_eps, offset=1)

    def head(self, normed: Tensor) -> Tensor:
        logits = super().head(normed)
        return self._soft_cap(logits) if self._soft_cap else logits
