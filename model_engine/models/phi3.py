"""Phi-3, whose architecture Phi-3.5-mini, Phi-4 and Phi-4-mini have too."""

from model_engine.layers.attention import Attention, SelfAttention
from model_engine.layers.linear import QKVParallelLinear, RowParallelLinear
from model_engine.layers.mlp import GATES, load_gated_mlp
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.mistral import MistralForCausalLM


class Phi3ForCausalLM(MistralForCausalLM):
    """Mistral whose checkpoint fuses the projections. RoPE may cover only part of each head."""

    title = "Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini"

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        spec = loader.spec
        return SelfAttention(
            QKVParallelLinear(loader, f"{prefix}.self_attn", names=["qkv_proj"]),
            Attention(loader, layer, get_rope(loader, may_be_partial=True)),
            RowParallelLinear(loader, f"{prefix}.self_attn.o_proj", spec.q_size, spec.hidden_size),
        )

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        gate = loader.config.look_up("hidden_act", GATES)
        return load_gated_mlp(loader, f"{prefix}.mlp", gate, names=("gate_up_proj", "down_proj"))
