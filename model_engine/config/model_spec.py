"""ModelSpec, a model's shape as plain data, and how a decoder's is read from its config.

The orchestrator reads the transformers config, so that workers need not import transformers.
`models/registry.py` chooses the function that reads each family's config.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, Literal

from baton.errors import ConfigError
from baton.messages import SlidingWindow
from model_engine.config.encoder_spec import BertSpec, EncoderSpec, T5Spec, WhisperSpec
from model_engine.config.expert_spec import ExpertSpec, parse_expert_spec
from model_engine.config.rope import ROPE_SCALINGS
from model_engine.config.vision_spec import VisionSpec
from model_engine.kernels.activation import Gate
from model_engine.quantization.methods import Quantization, parse_quantization_config

ModelKind = Literal["decoder", "encoder", "text_to_text", "speech_to_text"]

_KINDS: dict[type, ModelKind] = {
    BertSpec: "encoder",
    T5Spec: "text_to_text",
    WhisperSpec: "speech_to_text",
}
_UNSUPPORTED_KEYS = (
    "final_logit_softcapping",
    "attn_logit_softcapping",
    "use_bidirectional_attention",
)
# transformers gives all their layers the same attention, whatever `layer_types` says.
_UNIFORM_FAMILIES = ("llama", "mistral", "mixtral", "qwen3_moe")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's architecture: its sizes, and the flags by which the families differ.

    In an encoder-decoder model, `num_layers` and `intermediate_size` are the decoder's.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    max_positions: int
    dtype: str
    encoder: EncoderSpec | None = None
    vision: VisionSpec | None = None
    # The fields from here on are for decoder-only models.
    rope_parameters: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "default", "rope_theta": 10000}
    )
    # With M-RoPE, these count the frequencies that follow the position, the row and the column.
    mrope_section: tuple[int, ...] = ()
    base_model_prefix: str = "model"  # the module that has the embeddings and the layers
    num_extra_layers: int = 0  # KV layers for Medusa or EAGLE, in the widest cache group
    experts: ExpertSpec | None = None
    quantization: Quantization | None = None
    tie_word_embeddings: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # Each pattern is repeated over the layers.
    window_pattern: tuple[SlidingWindow | None, ...] = (None,)
    local_pattern: tuple[bool, ...] = (False,)  # these layers use `local_rope_parameters`
    local_rope_parameters: dict[str, Any] | None = None
    gate: Gate = Gate.SILU
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # on top of 1 / sqrt(head_dim); applied only with `qk_norm`
    norm_offset: float = 0.0  # added to each norm's weight
    has_sandwich_norms: bool = False  # whether attention's and the MLP's outputs are normalised too

    @property
    def kind(self) -> ModelKind:
        return _KINDS.get(type(self.encoder), "decoder")

    def get_window(self, layer: int) -> SlidingWindow | None:
        """Returns the layer's sliding window, or None if it has full attention."""
        return self.window_pattern[layer % len(self.window_pattern)]

    def is_local(self, layer: int) -> bool:
        """Returns whether the layer uses `local_rope_parameters`, as Gemma's sliding layers do."""
        return self.local_pattern[layer % len(self.local_pattern)]

    def get_experts(self, layer: int) -> ExpertSpec | None:
        """Returns the layer's MoE spec, or None if it has a dense MLP."""
        return self.experts if self.experts and self.experts.has_layer(layer) else None

    @property
    def windows(self) -> list[SlidingWindow | None]:
        """The sliding window of each cache group, the widest first. None is full attention."""
        return sorted(
            set(self.window_pattern),
            key=lambda window: -window.size if window else -self.max_positions,
        )

    @property
    def layer_groups(self) -> list[list[int]]:
        """The layers of each cache group. They share a window, so their blocks share a lifetime."""
        layers = range(self.num_layers)
        groups = [
            [layer for layer in layers if self.get_window(layer) == window]
            for window in self.windows
        ]
        groups[0] += range(self.num_layers, self.num_layers + self.num_extra_layers)
        return groups

    def with_max_windows(self, sizes: Sequence[int], sinks: int = 0) -> "ModelSpec":
        """Returns the spec with `max_attention_window` and `sink_token_length` applied.

        `sizes` is repeated over the layers. No window grows, and one that spans all positions
        becomes None.
        """
        if self.encoder and (sizes or sinks):
            raise ConfigError(
                "max_attention_window and sink_token_length are for decoder-only models"
            )
        if len(sizes) > self.num_layers:
            raise ConfigError(
                f"max_attention_window has {len(sizes)} sizes "
                f"for the model's {self.num_layers} layers"
            )
        model_windows = (
            self.get_window(layer) or SlidingWindow(self.max_positions)
            for layer in range(self.num_layers)
        )
        new_sizes = [
            min(window.size, size)
            for window, size in zip(model_windows, cycle(sizes or [self.max_positions]))
        ]
        pattern = tuple(
            SlidingWindow(size, sinks) if size < self.max_positions else None for size in new_sizes
        )
        if sinks and not any(pattern):
            raise ConfigError(
                "sink_token_length needs a window, and no layer has one: set max_attention_window"
            )
        return replace(self, window_pattern=pattern)

    @property
    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each projection that every layer has, by module name."""
        hidden_size = self.hidden_size
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        shapes = {
            "self_attn.q_proj": (q_size, hidden_size),
            "self_attn.k_proj": (kv_size, hidden_size),
            "self_attn.v_proj": (kv_size, hidden_size),
            "self_attn.o_proj": (hidden_size, q_size),
        }
        if not self.experts:
            shapes["mlp.gate_proj"] = (self.intermediate_size, hidden_size)
            shapes["mlp.up_proj"] = (self.intermediate_size, hidden_size)
            shapes["mlp.down_proj"] = (hidden_size, self.intermediate_size)
        return shapes

    def count_layer_parameters(self, rows: float = math.inf) -> int:
        """Counts the parameters of the layers' matrices that a step of `rows` tokens reads.

        With experts, that is an expected value, for a router that favours none. By default it
        counts them all.
        """
        num_layers = self.num_layers + (self.encoder.num_layers if self.encoder else 0)
        shared = num_layers * sum(map(math.prod, self.projection_shapes.values()))
        experts = self.experts
        if experts is None:
            return shared
        num_active = experts.num_experts * (1 - (1 - experts.top_k / experts.num_experts) ** rows)
        # A width counts rows of `hidden_size`. The router has one row for each expert.
        moe_width = experts.num_experts + round(3 * num_active * experts.intermediate_size)
        widths = (
            moe_width if experts.has_layer(layer) else 3 * self.intermediate_size
            for layer in range(num_layers)
        )
        return shared + self.hidden_size * sum(widths)

    @property
    def num_parameters(self) -> int:
        """The number of parameters in the matrices, which are nearly all of the model."""
        num_tables = 1 if self.tie_word_embeddings else 2
        return self.count_layer_parameters() + self.hidden_size * self.vocab_size * num_tables

    def weight_bytes(self, dtype_bytes: int) -> int:
        """Returns the size of the weights, not counting quantisation scales.

        FP8 checkpoints leave the embeddings and the LM head unquantised.
        """
        if self.quantization is None:
            return self.num_parameters * dtype_bytes
        layer_parameters = self.count_layer_parameters()
        embedding_bytes = 1 if self.quantization.dtype == "int8" else dtype_bytes
        return layer_parameters + (self.num_parameters - layer_parameters) * embedding_bytes


def layer_name(index: int, body: str = "model") -> str:
    """Returns a decoder layer's module name in the checkpoint."""
    return f"{body}.layers.{index}"


def require_supported_layers(raw_config: dict[str, Any]) -> None:
    """Raises ConfigError if the raw config.json has settings that Decoder would run wrongly."""
    if raw_config.get("model_type") == "gemma3_text":
        key = "hidden_activation"
        known = ["gelu_pytorch_tanh"]
    else:
        key = "hidden_act"
        known = ["silu", "swish"]
    if raw_config.get(key, known[0]) not in known:
        raise ConfigError(f"{key} {raw_config[key]} is not supported; Baton runs {known[0]}")
    for key in _UNSUPPORTED_KEYS:
        if raw_config.get(key):
            raise ConfigError(f"{key} is not supported")
    if raw_config.get("is_causal") is False:
        raise ConfigError(
            "is_causal false is not supported; "
            "in Baton's decoders a token sees only those before it"
        )


def parse_decoder_config(full_config: Any) -> ModelSpec:
    """Returns the spec for the transformers config of a decoder-only model.

    Of a vision-language model, it reads only the text model.
    """
    config = full_config.get_text_config()
    family = config.model_type
    is_gemma = config.model_type == "gemma3_text"
    # Like transformers' models, this standardises again, now that the top-level keys are set.
    config.standardize_rope_params()
    rope_parameters = _parse_rope_parameters(
        config.rope_parameters["full_attention"] if is_gemma else config.rope_parameters, config
    )
    max_positions = config.max_position_embeddings
    if rope_parameters["rope_type"] == "yarn":
        max_positions = max(
            max_positions,
            int(rope_parameters["original_max_position_embeddings"] * rope_parameters["factor"]),
        )
    sliding_layers = _find_sliding_layers(config)
    attention_bias = (
        family in ("llama", "qwen3", "qwen3_moe", "gemma3_text") and config.attention_bias
    )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_epsilon=float(config.rms_norm_eps),
        rope_parameters=rope_parameters,
        max_positions=max_positions,
        dtype=str(full_config.dtype or config.dtype or "float32").removeprefix("torch."),
        experts=parse_expert_spec(config),
        quantization=parse_quantization_config(getattr(full_config, "quantization_config", None)),
        tie_word_embeddings=full_config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        window_pattern=tuple(
            SlidingWindow(config.sliding_window) if is_sliding else None
            for is_sliding in sliding_layers
        ),
    ).with_max_windows([])
    if not is_gemma:
        return spec
    return replace(
        spec,
        local_pattern=sliding_layers,
        local_rope_parameters=_parse_rope_parameters(
            config.rope_parameters["sliding_attention"], config
        ),
        gate=Gate.GELU,
        embedding_scale=spec.hidden_size**0.5,
        query_scale=(spec.head_dim / config.query_pre_attn_scalar) ** 0.5,
        norm_offset=1.0,
        has_sandwich_norms=True,
    )


def _find_sliding_layers(config: Any) -> tuple[bool, ...]:
    """Says which layers have a sliding window, as a pattern that is repeated over the layers."""
    family = config.model_type
    has_window = family != "llama" and config.sliding_window is not None
    layer_types = getattr(config, "layer_types", None)
    known = ["full_attention", "sliding_attention"]
    if family in _UNIFORM_FAMILIES:
        known = ["sliding_attention" if has_window else "full_attention"]
    if unknown := set(layer_types or ()).difference(known):
        raise ConfigError(
            f"layer_types has {min(unknown)}, which is not supported; "
            f"the layers of this {family} model can have only {' or '.join(known)}"
        )
    return tuple(has_window and kind == "sliding_attention" for kind in layer_types or known[:1])


def _parse_rope_parameters(parameters: dict[str, Any], config: Any) -> dict[str, Any]:
    """Returns a checked copy of the RoPE parameters, with YaRN's `factor` filled in."""
    rope = dict(parameters)
    if rope["rope_type"] not in ROPE_SCALINGS:
        raise ConfigError(
            f"rotary scaling {rope['rope_type']} is not supported; "
            f"Baton has {', '.join(ROPE_SCALINGS)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor is not supported")
    if rope["rope_type"] == "yarn" and not rope.get("factor"):
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope
