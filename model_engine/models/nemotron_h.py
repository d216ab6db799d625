"""Nemotron-H and Nemotron 3. A layer has one block: Mamba 2, attention, an MLP or experts."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from model_engine.config.cache_spec import CacheSpec, LayerSpec, RecurrentSpec
from model_engine.config.expert_spec import ExpertSpec
from model_engine.config.model_config import ModelConfig, UnsupportedModelError
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.fused_moe import FusedMoE, load_grouped_routing
from model_engine.layers.linear import ReplicatedLinear
from model_engine.layers.mlp import ACTIVATIONS, Mlp, load_plain_mlp
from model_engine.layers.norm import RMSNorm
from model_engine.layers.recurrent import Mamba2
from model_engine.layers.routed_experts import ExpertLayout, RoutedExperts
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block, DecoderLayer, DecoderModel
from model_engine.models.decoder_config import count_values_per_key, read_decoder_spec

_LAYOUT = ExpertLayout(("up_proj", "down_proj"))


@dataclass
class NemotronHLayer:
    """One pre-norm block."""

    norm: RMSNorm
    mixer: Block

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        return self.mixer(self.norm(hidden_states), context, hidden_states)


class LatentMoE(FusedMoE):
    """Experts that work in a narrower space. The router and the shared expert do not."""

    def __init__(
        self, loader: WeightLoader, prefix: str, experts: RoutedExperts, shared_experts: Mlp
    ) -> None:
        super().__init__(loader, f"{prefix}.gate", experts, shared_experts)
        loader.config.require("mlp_bias", False)
        hidden_size = loader.spec.hidden_size
        size = loader.config.moe_latent_size
        self.fc1 = ReplicatedLinear(loader, f"{prefix}.fc1_latent_proj", hidden_size, size)
        self.fc2 = ReplicatedLinear(loader, f"{prefix}.fc2_latent_proj", size, hidden_size)

    def run_experts(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None
    ) -> Tensor:
        latent = self.experts(self.fc1(hidden_states, context), self.router(hidden_states))
        return self.fc2(latent, context, residual)


class NemotronHForCausalLM(DecoderModel):
    """A hybrid of Mamba 2 and of attention with no position embedding. Its MLPs have no gate."""

    title = "Nemotron-H, Nemotron Nano 2 and Nemotron 3"
    embeddings_name = "embeddings"
    final_norm_name = "norm_f"
    renamed_prefixes: ClassVar = {"backbone.": "model."}
    unused_tensors = ("mtp.*",)  # the layers for multi-token prediction
    unused_keys = (
        # transformers reads these only to initialise weights, to choose its kernels, or not at all.
        "time_step_m[ai][nx]", "time_step_floor", "rescale_prenorm_residual", "expand",
        "chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32",
        "num_logits_to_keep", "moe_shared_expert_overlap", "n_shared_experts",
        "num_nextn_predict_layers", "mtp_layers_block_type",
        # These are read below, unless no layer has experts.
        "moe_*", "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group",
        "norm_topk_prob", "routed_scaling_factor",
    )  # fmt: skip

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        config.require("mamba_hidden_act", "silu", "swish")
        min_time_step, max_time_step = config.time_step_limit
        if min_time_step > 0 or max_time_step < torch.finfo(torch.float32).max:
            raise UnsupportedModelError("a time_step_limit is not supported")
        for key in ("use_bias", "attention_bias"):
            config.require(key, False)
        config.require("sliding_window")
        kinds = config.layers_block_type
        spec = read_decoder_spec(config, [None] * len(kinds))
        state = RecurrentSpec(
            num_key_heads=config.n_groups,
            values_per_key=count_values_per_key(config, "mamba_num_heads", "n_groups"),
            key_dim=config.ssm_state_size,
            value_dim=config.mamba_head_dim,
            conv_width=config.conv_kernel,
        )
        caches: dict[str, list[LayerSpec]] = {
            "linear_attention": [state],
            "full_attention": [spec.cache.layers[0]],
        }
        experts = None
        if "moe" in kinds:
            experts = ExpertSpec(
                num_experts=config.n_routed_experts,
                top_k=config.num_experts_per_tok,
                intermediate_size=config.moe_intermediate_size,
                layer_pattern=tuple(kind == "moe" for kind in kinds),
                is_gated=False,
                latent_size=config.moe_latent_size,
            )
        cache = CacheSpec.from_model_layers([caches.get(kind, []) for kind in kinds])
        return replace(spec, cache=cache, experts=experts)

    def build_norm(self, loader: WeightLoader, name: str) -> RMSNorm:
        return RMSNorm(loader, name, loader.config.layer_norm_epsilon)

    def build_layer(self, loader: WeightLoader, prefix: str, layer: int) -> DecoderLayer:
        norm = self.build_norm(loader, f"{prefix}.norm")
        return NemotronHLayer(norm, self.build_mixer(loader, f"{prefix}.mixer", layer))

    def build_mixer(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        config = loader.config
        match config.layers_block_type[layer]:
            case "linear_attention":
                epsilon = config.layer_norm_epsilon
                return Mamba2(loader, prefix, layer, epsilon, config.use_conv_bias)
            case "full_attention":
                return load_self_attention(loader, prefix, Attention(loader, layer))
            case "moe":
                return _load_moe(loader, prefix)
            case _:
                return _load_mlp(loader, prefix, config.intermediate_size, reduce_results=True)


def _load_mlp(loader: WeightLoader, prefix: str, size: int, reduce_results: bool) -> Mlp:
    return load_plain_mlp(
        loader,
        f"{prefix}.up_proj",
        f"{prefix}.down_proj",
        size,
        loader.config.look_up("mlp_hidden_act", ACTIVATIONS),
        loader.config.mlp_bias,
        reduce_results,
    )


def _load_moe(loader: WeightLoader, prefix: str) -> FusedMoE:
    config = loader.config
    experts = RoutedExperts(
        loader,
        f"{prefix}.experts",
        load_grouped_routing(loader, f"{prefix}.gate"),
        activation=config.look_up("mlp_hidden_act", ACTIVATIONS),
        layout=_LAYOUT,
    )
    shared_size = config.moe_shared_expert_intermediate_size
    shared = _load_mlp(loader, f"{prefix}.shared_experts", shared_size, reduce_results=False)
    if config.moe_latent_size:
        return LatentMoE(loader, prefix, experts, shared)
    return FusedMoE(loader, f"{prefix}.gate", experts, shared)
