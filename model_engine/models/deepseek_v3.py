"""DeepSeek V3 and R1, and Kimi K2, which has the same architecture."""

from dataclasses import replace

from model_engine.config.cache_spec import CacheSpec, LatentSpec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.latent_attention import LatentAttention
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_decoder_spec, require_layer_types
from model_engine.models.deepseek_moe import DeepseekMoeModel


class DeepseekV3ForCausalLM(DeepseekMoeModel):
    """Multi-head latent attention (MLA), and routed and shared experts."""

    title = "DeepSeek V3, V3.1 and R1, and Kimi K2"
    unused_keys = (*DeepseekMoeModel.unused_keys, "qk_head_dim")  # transformers works it out

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        config.require("num_key_value_heads", config.num_attention_heads)
        return replace(
            read_decoder_spec(config, [None] * config.num_hidden_layers),
            num_kv_heads=1,
            head_dim=config.v_head_dim,
            cache=cls.read_cache(config),
            experts=cls.read_experts(config),
        )

    @classmethod
    def read_cache(cls, config: ModelConfig) -> CacheSpec:
        require_layer_types(config, "full_attention")
        latent = LatentSpec(config.kv_lora_rank + config.qk_rope_head_dim)
        return CacheSpec.from_model_layers([[latent]] * config.num_hidden_layers)

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        is_interleaved = bool(loader.config.rope_interleave)
        return LatentAttention(loader, f"{prefix}.self_attn", layer, is_interleaved)
