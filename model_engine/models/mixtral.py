"""Mixtral."""

from dataclasses import replace

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.fused_moe import FusedMoE
from model_engine.layers.mlp import GATES
from model_engine.layers.routed_experts import MIXTRAL_LAYOUT, RoutedExperts
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_mixtral_experts
from model_engine.models.mistral import MistralForCausalLM


class MixtralForCausalLM(MistralForCausalLM):
    """Mistral with a mixture of experts in place of each MLP."""

    title = "Mixtral"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return replace(super().read_spec(config), experts=read_mixtral_experts(config))

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        moe = f"{prefix}.block_sparse_moe"
        gate = loader.config.look_up("hidden_act", GATES)
        assert loader.spec.experts
        routing = MoeRouterConfig(loader.spec.experts.top_k, renormalize=True)
        experts = RoutedExperts(loader, f"{moe}.experts", routing, gate, layout=MIXTRAL_LAYOUT)
        return FusedMoE(loader, f"{moe}.gate", experts)
