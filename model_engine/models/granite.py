"""IBM's Granite, which is Llama with four constant multipliers."""

from dataclasses import dataclass

from torch import Tensor

from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.elementwise import Elementwise, ScaledResidual
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.norm import RMSNorm
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block, DecoderLayer
from model_engine.models.llama import LlamaForCausalLM


@dataclass
class GraniteDecoderLayer:
    """A pre-norm layer that scales each block's output before it adds the residual."""

    input_layernorm: RMSNorm
    self_attn: Block
    post_attention_layernorm: RMSNorm
    mlp: Block
    add_residual: ScaledResidual

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        output = self.self_attn(self.input_layernorm(hidden_states), context, None)
        hidden_states = self.add_residual(output, hidden_states)
        output = self.mlp(self.post_attention_layernorm(hidden_states), context, None)
        return self.add_residual(output, hidden_states)


class GraniteForCausalLM(LlamaForCausalLM):
    """Llama with scaled embeddings, attention scores, residuals and logits."""

    title = "Granite 3"

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        embedding_multiplier = loader.config.embedding_multiplier
        logits_scaling = loader.config.logits_scaling
        self._scale_embeddings = Elementwise(loader, lambda x: x * embedding_multiplier)
        self._scale_logits = Elementwise(loader, lambda logits: logits / logits_scaling)

    def build_layer(self, loader: WeightLoader, prefix: str, layer: int) -> DecoderLayer:
        return GraniteDecoderLayer(
            self.build_norm(loader, f"{prefix}.input_layernorm"),
            self.build_attention(loader, prefix, layer),
            self.build_norm(loader, f"{prefix}.post_attention_layernorm"),
            self.build_mlp(loader, prefix, layer),
            ScaledResidual(loader, loader.config.residual_multiplier),
        )

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        config = loader.config
        attn = Attention(loader, layer, get_rope(loader), scale=config.attention_multiplier)
        return load_self_attention(loader, f"{prefix}.self_attn", attn, config.attention_bias)

    def embed(self, token_ids: Tensor, inputs_embeds: Tensor) -> Tensor:
        return self._scale_embeddings(super().embed(token_ids, inputs_embeds))

    def head(self, normed: Tensor) -> Tensor:
        return self._scale_logits(super().head(normed))
