"""Qwen3's mixture of experts."""

from dataclasses import replace

from baton.errors import ConfigError
from model_engine.config.expert_spec import ExpertSpec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.fused_moe import FusedMoE
from model_engine.layers.mlp import GATES
from model_engine.layers.routed_experts import RoutedExperts
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_decoder_spec, read_uniform_windows
from model_engine.models.qwen3 import Qwen3ForCausalLM


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    """Qwen3 with experts in every `decoder_sparse_step`-th layer, but for `mlp_only_layers`."""

    title = "Qwen3 MoE"
    # These are read below, unless no layer has experts.
    unused_keys = (
        *Qwen3ForCausalLM.unused_keys,
        "mlp_only_layers",
        "moe_intermediate_size",
        "norm_topk_prob",
        "num_experts_per_tok",
    )

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        spec = read_decoder_spec(config, read_uniform_windows(config, config.sliding_window))
        return replace(spec, experts=read_qwen_experts(config))

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        experts = loader.spec.experts
        if not (experts and experts.has_layer(layer)):
            return super().build_mlp(loader, prefix, layer)
        gate = loader.config.look_up("hidden_act", GATES)
        routing = MoeRouterConfig(experts.top_k, loader.config.norm_topk_prob)
        routed_experts = RoutedExperts(loader, f"{prefix}.mlp.experts", routing, gate)
        return FusedMoE(loader, f"{prefix}.mlp.gate", routed_experts)


def read_qwen_experts(config: ModelConfig) -> ExpertSpec | None:
    """Returns the spec of the experts, or None if the model has none."""
    step = config.get("decoder_sparse_step", 1)
    if step < 1:
        raise ConfigError(f"decoder_sparse_step must be at least 1, not {step}")
    if not config.num_experts:
        return None
    dense_layers = config.get("mlp_only_layers", ())
    return ExpertSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        layer_pattern=tuple(
            layer not in dense_layers and (layer + 1) % step == 0
            for layer in range(config.num_hidden_layers)
        ),
    )
