"""GLM-4.5, 4.6 and 4.7."""

from dataclasses import replace

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.norm import load_head_norms
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.deepseek_moe import DeepseekMoeModel


class Glm4MoeForCausalLM(DeepseekMoeModel):
    """DeepSeek V3's experts, with grouped-query attention that rotates half of each head."""

    title = "GLM-4.5, 4.6 and 4.7"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return replace(super().read_spec(config), experts=cls.read_experts(config))

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        config = loader.config
        prefix = f"{prefix}.self_attn"
        head_norms = None
        if config.use_qk_norm:
            head_norms = load_head_norms(loader, prefix, config.rms_norm_eps)
        attn = Attention(
            loader, layer, get_rope(loader, may_be_partial=True), head_norms=head_norms
        )
        biased = ("q_proj", "k_proj", "v_proj") if config.attention_bias else ()
        return load_self_attention(loader, prefix, attn, biased)
