"""Qwen3."""

from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.norm import load_head_norms
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.qwen2 import Qwen2ForCausalLM


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    """Qwen2 with an RMS norm of each query head and key head, and by default no biases."""

    title = "Qwen3"

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        config = loader.config
        head_norms = load_head_norms(loader, f"{prefix}.self_attn", config.rms_norm_eps)
        attn = Attention(loader, layer, get_rope(loader), head_norms=head_norms)
        return load_self_attention(loader, f"{prefix}.self_attn", attn, config.attention_bias)
