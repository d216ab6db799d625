"""A model's shape as plain data, so that workers need not import transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, Literal

from baton.errors import ConfigError
from baton.messages import SlidingWindow
from model_engine.config.encoder_spec import BertSpec, EncoderSpec, T5Spec, WhisperSpec
from model_engine.config.expert_spec import ExpertSpec, experts_of
from model_engine.config.rope import ROTARY_TYPES
from model_engine.config.vision_spec import VisionSpec
from model_engine.kernels.activation import Gate
from model_engine.quantization.methods import Quantization, quantization_of

Kind = Literal["decoder", "encoder", "text_to_text", "speech_to_text"]

_KINDS: dict[type, Kind] = {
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
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    dtype: str
    encoder: EncoderSpec | None = None
    vision: VisionSpec | None = None
    # The rest is for decoder-only models. This is transformers' `rope_parameters`.
    rotary: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "default", "rope_theta": 10000}
    )
    # M-RoPE: how many frequencies follow the position, the row and the column
    rotary_sections: tuple[int, ...] = ()
    body: str = "model"  # the module that has the embeddings and the layers
    num_extra_layers: int = 0  # of its widest cache group's blocks, for what a drafter needs
    experts: ExpertSpec | None = None
    quantization: Quantization | None = None
    tied_embeddings: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # Patterns are repeated over the layers.
    window_pattern: tuple[SlidingWindow | None, ...] = (None,)
    local_pattern: tuple[bool, ...] = (False,)  # such layers are rotated by `local_rotary`
    local_rotary: dict[str, Any] | None = None
    gate: Gate = Gate.SILU
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # besides the usual 1 / sqrt(head size); it needs `qk_norm`
    norm_offset: float = 0.0  # added to each norm's weight
    norms_outputs: bool = False  # of attention and of the MLP, before they join the residual

    @property
    def kind(self) -> Kind:
        return _KINDS.get(type(self.encoder), "decoder")

    def window_of(self, layer: int) -> SlidingWindow | None:
        return self.window_pattern[layer % len(self.window_pattern)]

    def is_local(self, layer: int) -> bool:
        return self.local_pattern[layer % len(self.local_pattern)]

    def experts_in(self, layer: int) -> ExpertSpec | None:
        return self.experts if self.experts and self.experts.has_layer(layer) else None

    @property
    def windows(self) -> list[SlidingWindow | None]:
        """Of each cache group, the widest first."""
        return sorted(
            set(self.window_pattern),
            key=lambda window: -window.size if window else -self.max_positions,
        )

    @property
    def layer_groups(self) -> list[list[int]]:
        """The layers of each cache group. The blocks of a group have one lifetime."""
        widest, *others = (
            [at for at in range(self.num_layers) if self.window_of(at) == it] for it in self.windows
        )
        return [
            [*widest, *range(self.num_layers, self.num_layers + self.num_extra_layers)],
            *others,
        ]

    def narrowed(self, sizes: Sequence[int], sinks: int = 0) -> "ModelSpec":
        """No window grows, and one that spans all positions is none."""
        if self.encoder and (sizes or sinks):
            raise ConfigError(
                "max_attention_window and sink_token_length are for decoder-only models"
            )
        if len(sizes) > self.num_layers:
            raise ConfigError(
                f"max_attention_window has {len(sizes)} sizes for the model's {self.num_layers} layers"
            )
        own = (
            self.window_of(layer) or SlidingWindow(self.max_positions)
            for layer in range(self.num_layers)
        )
        smaller = [
            min(window.size, size)
            for window, size in zip(own, cycle(sizes or [self.max_positions]))
        ]
        pattern = tuple(
            SlidingWindow(size, sinks) if size < self.max_positions else None for size in smaller
        )
        if sinks and not any(pattern):
            raise ConfigError(
                "sink_token_length needs a window, and no layer has one: set max_attention_window"
            )
        return replace(self, window_pattern=pattern)

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """Those that every layer has, with their outputs and inputs."""
        hidden = self.hidden_size
        inner = self.intermediate_size
        queries = self.num_heads * self.head_size
        keys = self.num_kv_heads * self.head_size
        mlp = {
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            **({} if self.experts else mlp),
        }

    def layer_parameters(self, rows: float = math.inf) -> int:
        """Of the layers' matrices: those that so many rows can expect to read, if experts are equally liked."""
        num_layers = self.num_layers + (self.encoder.num_layers if self.encoder else 0)
        shared = num_layers * sum(map(math.prod, self.projections.values()))
        if (experts := self.experts) is None:
            return shared
        chosen = experts.count * (1 - (1 - experts.per_token / experts.count) ** rows)
        mixed = experts.count + round(3 * chosen * experts.intermediate_size)
        widths = (
            mixed if experts.has_layer(at) else 3 * self.intermediate_size
            for at in range(num_layers)
        )
        return shared + self.hidden_size * sum(widths)

    @property
    def num_parameters(self) -> int:
        """Of the matrices, which are nearly all of it."""
        return self.layer_parameters() + self.hidden_size * self.vocab_size * (
            1 if self.tied_embeddings else 2
        )

    def weight_bytes(self, number_bytes: int) -> int:
        """Not counting scales. FP8 checkpoints leave the embeddings and the head as they are."""
        if self.quantization is None:
            return self.num_parameters * number_bytes
        in_layers = self.layer_parameters()
        table_bytes = 1 if self.quantization.dtype == "int8" else number_bytes
        return in_layers + (self.num_parameters - in_layers) * table_bytes


def layer_name(index: int, body: str = "model") -> str:
    return f"{body}.layers.{index}"


def require_supported_layers(raw_config: dict[str, Any]) -> None:
    """Refuses, from config.json as it is, a model that the decoder would run wrongly."""
    model_type = raw_config.get("model_type")
    for key, known in {
        "hidden_act": ("silu", "swish"),
        "hidden_activation": ("gelu_pytorch_tanh",),
    }.items():
        if (key == "hidden_activation") == (model_type == "gemma3_text") and raw_config.get(
            key, known[0]
        ) not in known:
            raise ConfigError(f"{key} {raw_config[key]} is not supported; Baton runs {known[0]}")
    if unsupported := list(filter(raw_config.get, _UNSUPPORTED_KEYS)):
        raise ConfigError(f"{unsupported[0]} is not supported")
    if raw_config.get("is_causal") is False:
        raise ConfigError(
            "is_causal false is not supported; in Baton's decoders a token sees only those before it"
        )


def spec_from_config(whole: Any) -> ModelSpec:
    """`whole` is a transformers config of a decoder-only model, which may have a vision tower too."""
    config = whole.get_text_config()
    family = config.model_type
    is_gemma = config.model_type == "gemma3_text"
    # again, as transformers' models do: it now sees the top-level keys
    config.standardize_rope_params()
    rotary = _rotary(
        config.rope_parameters["full_attention"] if is_gemma else config.rope_parameters, config
    )
    max_positions = config.max_position_embeddings
    if rotary["rope_type"] == "yarn":
        max_positions = max(
            max_positions, int(rotary["original_max_position_embeddings"] * rotary["factor"])
        )
    slides = _sliding_layers(config)
    attention_bias = (
        family in ("llama", "qwen3", "qwen3_moe", "gemma3_text") and config.attention_bias
    )
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None)
        or config.hidden_size // config.num_attention_heads,
        norm_epsilon=float(config.rms_norm_eps),
        rotary=rotary,
        max_positions=max_positions,
        dtype=str(whole.dtype or config.dtype or "float32").removeprefix("torch."),
        experts=experts_of(config),
        quantization=quantization_of(getattr(whole, "quantization_config", None)),
        tied_embeddings=whole.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        window_pattern=tuple(
            SlidingWindow(config.sliding_window) if each else None for each in slides
        ),
    ).narrowed([])
    if not is_gemma:
        return spec
    return replace(
        spec,
        local_pattern=slides,
        local_rotary=_rotary(config.rope_parameters["sliding_attention"], config),
        gate=Gate.GELU,
        embedding_scale=spec.hidden_size**0.5,
        query_scale=(spec.head_size / config.query_pre_attn_scalar) ** 0.5,
        norm_offset=1.0,
        norms_outputs=True,
    )


def _sliding_layers(config: Any) -> tuple[bool, ...]:
    """Says which layers have a sliding window, as a pattern that is repeated over the layers."""
    family = config.model_type
    has_window = family != "llama" and config.sliding_window is not None
    layer_types = getattr(config, "layer_types", None)
    known = ["full_attention", "sliding_attention"]
    if family in _UNIFORM_FAMILIES:
        known = ["sliding_attention" if has_window else "full_attention"]
    if unknown := set(layer_types or ()).difference(known):
        raise ConfigError(
            f"layer_types has {min(unknown)}, which is not supported; the layers of this {family} model "
            f"can have only {' or '.join(known)}"
        )
    return tuple(has_window and kind == "sliding_attention" for kind in layer_types or known[:1])


def _rotary(parameters: dict[str, Any], config: Any) -> dict[str, Any]:
    rotary = dict(parameters)
    if rotary["rope_type"] not in ROTARY_TYPES:
        raise ConfigError(
            f"rotary scaling {rotary['rope_type']} is not supported; Baton has {', '.join(ROTARY_TYPES)}"
        )
    if rotary.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor is not supported")
    if rotary["rope_type"] == "yarn" and not rotary.get("factor"):
        rotary["factor"] = (
            config.max_position_embeddings / rotary["original_max_position_embeddings"]
        )
    return rotary
