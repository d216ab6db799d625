"""Llama 4. A multimodal checkpoint is served as text."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from model_engine.config.expert_spec import ExpertSpec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.activation import Gate
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.attention import Attention, SelfAttention, load_self_attention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.fused_moe import FusedMoE
from model_engine.layers.linear import (
    ColumnParallelLinear,
    InterleavedQKVParallelLinear,
    KVParallelLinear,
    RowParallelLinear,
)
from model_engine.layers.mlp import GATES, load_gated_mlp
from model_engine.layers.norm import unit_head_norms
from model_engine.layers.rotary_embedding import get_rope
from model_engine.layers.routed_experts import STACKED_LAYOUT, RoutedExperts, detect_layout
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_decoder_spec, require_layer_types
from model_engine.models.llama import LlamaForCausalLM

_STACKED_LAYOUT = STACKED_LAYOUT._replace(is_transposed=True)


class QueryTemperature:
    """The factor for the queries of a layer with no RoPE, which grows with the position."""

    def __init__(self, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._step = loader.config.floor_scale
        steps = np.arange(loader.spec.max_positions // self._step + 1)[:, None]
        factors = 1 + loader.config.attn_scale * np.log1p(steps)
        self._factors = loader.load_constant(lambda: factors).to(loader.kernels.activation_dtype)

    def __call__(self, positions: Tensor) -> Tensor:
        return self._kernels.run_eager(self._look_up, positions, 1)

    def _look_up(self, positions: Tensor) -> Tensor:
        return self._factors[(positions + 1) // self._step]


class NopeAttention:
    """An attention block with no position embedding (NoPE), whose queries have a temperature."""

    def __init__(self, loader: WeightLoader, prefix: str, attn: Attention) -> None:
        spec = loader.spec
        self._kernels = loader.kernels
        self._head_dim = spec.head_dim
        self._temperature = loader.share("temperature", partial(QueryTemperature, loader))
        self.q_proj = ColumnParallelLinear(
            loader, f"{prefix}.q_proj", spec.hidden_size, spec.q_size
        )
        self.kv_proj = KVParallelLinear(loader, prefix)
        self.attn = attn
        self.o_proj = RowParallelLinear(loader, f"{prefix}.o_proj", spec.q_size, spec.hidden_size)

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        by_head = len(hidden_states), -1, self._head_dim
        self.attn.store(self.kv_proj(hidden_states, context).view(by_head), context)
        factors = context.look_up_positions(self._temperature)
        queries = self._kernels.multiply(self.q_proj(hidden_states, context), factors).view(by_head)
        return self.o_proj(self.attn.attend(queries, queries.shape[1], context), context, residual)


class Llama4MoE(FusedMoE):
    """One routed expert for each token. Its sigmoid weight multiplies its input, not its output."""

    def run_experts(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None
    ) -> Tensor:
        logits = self.router(hidden_states)
        top_logits = self.kernels.run_eager(partial(torch.amax, dim=1, keepdim=True), logits, 1)
        weighted = self.kernels.multiply(hidden_states, top_logits, Gate.SIGMOID)
        return self.experts(weighted, logits, residual)


class Llama4ForCausalLM(LlamaForCausalLM):
    """Most layers have RoPE, and attend only within fixed chunks of positions. Others have NoPE."""

    title = "Llama 4 Scout and Maverick, as text"
    # transformers has turned the last two into lists of layers.
    unused_keys = (
        "vision_config",
        "*_token_index",
        "interleave_moe_layer_step",
        "no_rope_layer_interval",
    )
    unused_tensors = ("vision_model.*", "multi_modal_projector.*")
    renamed_prefixes: ClassVar = {
        "language_model.model.": "model.",
        "language_model.lm_head.": "lm_head.",
    }

    @classmethod
    def list_architectures(cls) -> list[str]:
        return [cls.__name__, "Llama4ForConditionalGeneration"]

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        config.get("tie_word_embeddings")  # the text model's own decides
        config = config.text_section()
        config.require("num_experts_per_tok", 1)
        config.require("attention_bias", False)
        require_layer_types(config, "full_attention", "chunked_attention")
        # A window of the chunk's size has all that a token attends to.
        spec = read_decoder_spec(config, _list_chunk_sizes(config))
        experts = ExpertSpec(
            num_experts=config.num_local_experts,
            top_k=1,
            intermediate_size=config.intermediate_size,
            layer_pattern=tuple(layer in config.moe_layers for layer in range(spec.num_layers)),
        )
        return replace(spec, intermediate_size=config.intermediate_size_mlp, experts=experts)

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        config = loader.config
        prefix = f"{prefix}.self_attn"
        chunk_size = _list_chunk_sizes(config)[layer]
        if not config.no_rope_layers[layer]:  # despite its name, that has 1 for RoPE
            attn = Attention(loader, layer, chunk_size=chunk_size)
            if config.attn_temperature_tuning:
                return NopeAttention(loader, prefix, attn)
            return load_self_attention(loader, prefix, attn)
        return _load_rope_attention(loader, prefix, layer, chunk_size)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        mlp = f"{prefix}.feed_forward"
        gate = loader.config.look_up("hidden_act", GATES)
        spec = loader.spec.experts
        assert spec
        if not spec.has_layer(layer):
            return load_gated_mlp(loader, mlp, gate)
        layout = detect_layout(loader, f"{mlp}.experts", _STACKED_LAYOUT)
        routing = MoeRouterConfig(top_k=1, renormalize=True)
        experts = RoutedExperts(loader, f"{mlp}.experts", routing, gate, layout=layout)
        shared_expert = load_gated_mlp(
            loader, f"{mlp}.shared_expert", gate, size=spec.intermediate_size, reduce_results=False
        )
        return Llama4MoE(loader, f"{mlp}.router", experts, shared_expert)


def _load_rope_attention(
    loader: WeightLoader, prefix: str, layer: int, chunk_size: int | None
) -> SelfAttention:
    """Loads an attention block with RoPE, and any head norms, which have no weights."""
    config = loader.config
    spec = loader.spec
    # The kernel applies the norms before RoPE, which is the same only if RoPE keeps lengths.
    config.section("rope_parameters").require("rope_type", "default", "linear", "llama3")
    head_norms = unit_head_norms(loader, config.rms_norm_eps) if config.use_qk_norm else None
    return SelfAttention(
        InterleavedQKVParallelLinear(loader, prefix),
        Attention(loader, layer, get_rope(loader), head_norms=head_norms, chunk_size=chunk_size),
        RowParallelLinear(loader, f"{prefix}.o_proj", spec.q_size, spec.hidden_size),
    )


def _list_chunk_sizes(config: ModelConfig) -> list[int | None]:
    size = config.attention_chunk_size
    return [size if kind == "chunked_attention" else None for kind in config.layer_types]
