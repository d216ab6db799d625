"""MiniMax-M2."""

from dataclasses import replace

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.attention import Attention, QKNormAttention
from model_engine.layers.fused_moe import FusedMoE, load_per_expert
from model_engine.layers.mlp import GATES
from model_engine.layers.rotary_embedding import get_rope
from model_engine.layers.routed_experts import MIXTRAL_LAYOUT, RoutedExperts
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_mixtral_experts
from model_engine.models.llama import LlamaForCausalLM


class MiniMaxM2ForCausalLM(LlamaForCausalLM):
    """Mixtral with sigmoid routing, partial RoPE, and one norm over all heads of a token."""

    title = "MiniMax-M2 to M2.7"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return replace(super().read_spec(config), experts=read_mixtral_experts(config))

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        attn = Attention(loader, layer, get_rope(loader, may_be_partial=True))
        return QKNormAttention(loader, f"{prefix}.self_attn", attn)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        moe = f"{prefix}.block_sparse_moe"
        routing = MoeRouterConfig(
            loader.config.num_experts_per_tok,
            renormalize=True,
            scoring="sigmoid",
            correction_bias=load_per_expert(loader, f"{moe}.e_score_correction_bias"),
        )
        gate = loader.config.look_up("hidden_act", GATES)
        experts = RoutedExperts(loader, f"{moe}.experts", routing, gate, layout=MIXTRAL_LAYOUT)
        return FusedMoE(loader, f"{moe}.gate", experts)
