"""Gemma 4. A multimodal checkpoint is served as text."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from baton.errors import ConfigError
from model_engine.config.cache_spec import CacheSpec, KvSpec
from model_engine.config.expert_spec import ExpertSpec
from model_engine.config.model_config import ModelConfig, UnsupportedModelError
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.attention import Attention, get_kv_spec
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.fused_moe import FusedMoE, load_per_expert
from model_engine.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from model_engine.layers.mlp import GATES, Mlp, load_gated_mlp
from model_engine.layers.norm import GroupedRMSNorm, RMSNorm, load_qkv_norm
from model_engine.layers.per_layer_embeddings import PerLayerEmbeddings, PerLayerInput
from model_engine.layers.rotary_embedding import get_rope
from model_engine.layers.routed_experts import RoutedExperts, detect_layout
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import DecoderLayer
from model_engine.models.decoder_config import read_decoder_spec, read_layer_windows
from model_engine.models.gemma2 import Gemma2DecoderLayer, Gemma2ForCausalLM


class Gemma4Attention:
    """Attention with a norm of every head, values included, and scores that are not scaled.

    A layer that shares an earlier layer's KV computes only queries.
    """

    def __init__(self, loader: WeightLoader, prefix: str, layer: int) -> None:
        config = loader.config
        spec = loader.spec
        bias = config.attention_bias
        layer_type = config.layer_types[layer]
        kv_layer = _find_kv_layer(config, layer)
        heads = get_kv_spec(loader, kv_layer)
        q_size = spec.num_heads * heads.head_dim
        self._kernels = loader.kernels
        self._shares_kv = kv_layer != layer
        self._head_dim = heads.head_dim
        self._rope = get_rope(loader, layer_type, head_dim=heads.head_dim)
        self.qkv_proj: ColumnParallelLinear | QKVParallelLinear
        if self._shares_kv:
            name = f"{prefix}.q_proj"
            self.qkv_proj = ColumnParallelLinear(loader, name, spec.hidden_size, q_size, bias)
        else:
            values_are_keys = config.attention_k_eq_v and layer_type == "full_attention"
            names = "q_proj", "k_proj", "k_proj" if values_are_keys else "v_proj"
            self.qkv_proj = QKVParallelLinear(loader, prefix, names, bias, heads)
        num_kv_heads = 0 if self._shares_kv else heads.num_kv_heads
        self.norm = load_qkv_norm(loader, prefix, config.rms_norm_eps, heads.head_dim, num_kv_heads)
        self.attn = Attention(loader, kv_layer, self._rope, scale=1.0)
        self.o_proj = RowParallelLinear(loader, f"{prefix}.o_proj", q_size, spec.hidden_size, bias)

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        qkv = self.norm(self.qkv_proj(hidden_states, context))
        if not self._shares_kv:
            return self.o_proj(self.attn(qkv, context), context, residual)
        queries = qkv.view(len(qkv), -1, self._head_dim)
        self._kernels.rotate(queries, context.look_up_positions(self._rope))
        return self.o_proj(self.attn.attend(queries, queries.shape[1], context), context, residual)


class Gemma4MoE(FusedMoE):
    """Experts whose router and whose inputs each have a norm. `prefix` is the decoder layer's."""

    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        config = loader.config
        hidden_size = loader.spec.hidden_size
        scales = load_per_expert(loader, f"{prefix}.router.per_expert_scale")
        experts = RoutedExperts(
            loader,
            f"{prefix}.experts",
            MoeRouterConfig(config.top_k_experts, renormalize=True, expert_scales=scales),
            config.look_up("hidden_activation", GATES),
            layout=detect_layout(loader, f"{prefix}.experts"),
        )
        super().__init__(loader, f"{prefix}.router.proj", experts)
        weight = loader.read(f"{prefix}.router.scale", hidden_size).float() * hidden_size**-0.5
        self.router_norm = GroupedRMSNorm(loader, weight[None], config.rms_norm_eps)
        self.norm = RMSNorm(loader, f"{prefix}.pre_feedforward_layernorm_2", config.rms_norm_eps)

    def run_experts(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None
    ) -> Tensor:
        logits = self.router(self.router_norm(hidden_states))
        return self.experts(self.norm(hidden_states), logits, residual)


@dataclass
class Gemma4MoeDecoderLayer(Gemma2DecoderLayer):
    """A layer with experts beside its MLP. Each of the two has a norm of its output."""

    post_mlp_layernorm: RMSNorm
    moe: Gemma4MoE
    post_moe_layernorm: RMSNorm

    def run_mlp(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        dense = self.post_mlp_layernorm(super().run_mlp(hidden_states, context))
        return self.post_moe_layernorm(self.moe(hidden_states, context), residual=dense)


class Gemma4DecoderLayer:
    """Gemma 2's layer, then any input from the per-layer embeddings, then a learned scale."""

    def __init__(
        self, loader: WeightLoader, prefix: str, layer: int, blocks: Gemma2DecoderLayer
    ) -> None:
        self._kernels = loader.kernels
        self.blocks = blocks
        self.per_layer_input = None
        if loader.spec.per_layer_embedding_size:
            self.per_layer_input = PerLayerInput(loader, prefix, layer)
        self._scale = float(loader.read(f"{prefix}.layer_scalar", 1))

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        hidden_states = self.blocks(hidden_states, context)
        if self.per_layer_input:
            hidden_states = self.per_layer_input(hidden_states, context)
        # This is `hidden_states * scale`, with a kernel that is there already.
        return self._kernels.add(hidden_states, hidden_states, self._scale - 1)


class Gemma4ForCausalLM(Gemma2ForCausalLM):
    """Full layers have other heads than sliding ones, and the last layers may share earlier KV."""

    title = "Gemma 4, as text"
    reads_per_layer_config = True
    unused_keys = (
        "vision_config",
        "audio_config",
        "*_token_index",
        # These are read below, if the model has experts or per-layer embeddings.
        "num_experts",
        "top_k_experts",
        "moe_intermediate_size",
        "vocab_size_per_layer_input",
    )
    unused_tensors = ("*_tower.*", "*.embed_vision.*", "*.embed_audio.*")
    renamed_prefixes: ClassVar = {"model.": "model.language_model."}

    @classmethod
    def list_architectures(cls) -> list[str]:
        return [cls.__name__, "Gemma4ForConditionalGeneration"]

    @classmethod
    def list_unused_tensors(cls, spec: ModelSpec) -> list[str]:
        """Checkpoints have projections for keys and values even in the layers that share them."""
        sharing = [layer for layer in range(spec.num_layers) if not spec.cache.indices(layer)]
        return [*cls.unused_tensors, *(f"*.layers.{layer}.self_attn.[kv]_*" for layer in sharing)]

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        is_tied = config.tie_word_embeddings
        config = config.text_section()
        config.require("use_bidirectional_attention", "vision")  # which leaves text causal
        spec = read_decoder_spec(config, read_layer_windows(config, config.sliding_window))
        layers = range(spec.num_layers)
        caches = [
            [_read_kv_spec(config, spec, layer)] if _find_kv_layer(config, layer) == layer else []
            for layer in layers
        ]
        # A pipeline stage needs the KV that it shares, and only the first has the embeddings.
        sources = [_find_kv_layer(config, layer) for layer in layers if not caches[layer]]
        first_source = min(sources, default=spec.num_layers)
        embedding_size = spec.num_layers * config.get("hidden_size_per_layer_input", 0)
        if embedding_size:
            config.require("vocab_size_per_layer_input", spec.vocab_size)
            first_source = 0
        experts = None
        if config.enable_moe_block:
            experts = ExpertSpec(
                num_experts=config.num_experts,
                top_k=config.top_k_experts,
                intermediate_size=config.moe_intermediate_size,
            )
        return replace(
            spec,
            cache=CacheSpec.from_model_layers(caches, tied_layers=layers[first_source + 1 :]),
            experts=experts,
            per_layer_embedding_size=embedding_size,
            tie_word_embeddings=is_tied,
        )

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader, prefix="model.language_model")
        self.per_layer_embeddings = None
        if loader.spec.per_layer_embedding_size:
            self.per_layer_embeddings = PerLayerEmbeddings(loader, "model.language_model")

    def before_layers(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        if self.per_layer_embeddings:
            context.per_layer_inputs = self.per_layer_embeddings(embeddings, context)
        return embeddings

    def build_norm(self, loader: WeightLoader, name: str) -> RMSNorm:
        return RMSNorm(loader, name, loader.config.rms_norm_eps)

    def build_layer(self, loader: WeightLoader, prefix: str, layer: int) -> DecoderLayer:
        blocks = Gemma2DecoderLayer(
            self.build_norm(loader, f"{prefix}.input_layernorm"),
            Gemma4Attention(loader, f"{prefix}.self_attn", layer),
            self.build_norm(loader, f"{prefix}.post_attention_layernorm"),
            self.build_norm(loader, f"{prefix}.pre_feedforward_layernorm"),
            _load_mlp(loader, f"{prefix}.mlp", layer),
            self.build_norm(loader, f"{prefix}.post_feedforward_layernorm"),
        )
        if loader.spec.experts:
            blocks = Gemma4MoeDecoderLayer(
                **vars(blocks),
                post_mlp_layernorm=self.build_norm(
                    loader, f"{prefix}.post_feedforward_layernorm_1"
                ),
                moe=Gemma4MoE(loader, prefix),
                post_moe_layernorm=self.build_norm(
                    loader, f"{prefix}.post_feedforward_layernorm_2"
                ),
            )
        return Gemma4DecoderLayer(loader, prefix, layer, blocks)


def _load_mlp(loader: WeightLoader, prefix: str, layer: int) -> Mlp:
    config = loader.config
    is_wide = config.use_double_wide_mlp and _find_kv_layer(config, layer) != layer
    size = loader.spec.intermediate_size * (2 if is_wide else 1)
    return load_gated_mlp(loader, prefix, config.look_up("hidden_activation", GATES), size=size)


def _find_kv_layer(config: ModelConfig, layer: int) -> int:
    """Returns the layer whose KV a layer reads: itself, or the last of its type that has any."""
    num_with_kv = config.num_hidden_layers - config.get("num_kv_shared_layers", 0)
    kinds = config.layer_types
    for source in reversed(range(min(layer + 1, num_with_kv))):
        if kinds[source] == kinds[layer]:
            return source
    raise ConfigError(f"num_kv_shared_layers leaves no {kinds[layer]} layer with KV of its own")


def _read_kv_spec(config: ModelConfig, spec: ModelSpec, layer: int) -> KvSpec:
    """Returns the spec of a layer's cache, with the heads that `per_layer_config` gives it."""
    by_layer = {int(index): keys for index, keys in config.get("per_layer_config", {}).items()}
    overrides = dict(by_layer.get(layer, {}))
    num_kv_heads = overrides.pop("num_key_value_heads", spec.num_kv_heads)
    head_dim = overrides.pop("head_dim", spec.head_dim)
    if overrides:
        raise UnsupportedModelError(f"{min(overrides)} in per_layer_config is not supported")
    if spec.num_heads % num_kv_heads:
        raise ConfigError(f"layer {layer} has {num_kv_heads} KV heads for {spec.num_heads} heads")
    return KvSpec(num_kv_heads, head_dim, spec.cache.layers[layer].window)
