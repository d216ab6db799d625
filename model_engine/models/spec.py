"""A model's shape as plain data, so that workers need not import transformers."""

from dataclasses import dataclass
from typing import Any

from baton.errors import ConfigError
from model_engine.models.rotary import ROTARY_TYPES

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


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
    rotary: dict[str, Any]  # transformers' `rope_parameters`
    max_positions: int
    dtype: str
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    window: int | None  # within it, sliding-window attention is full attention

    @property
    def max_seq_len(self) -> int:
        return min(self.max_positions, self.window or self.max_positions)

    @property
    def layer_groups(self) -> list[range]:
        """The layers of each cache group. The blocks of a group have one lifetime."""
        return [range(self.num_layers)]

    @property
    def num_parameters(self) -> int:
        """Of the matrices, which are nearly all of it."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.num_layers * (attention + 3 * self.intermediate_size) + embeddings)


def require_supported(raw_config: dict[str, Any]) -> None:
    """Refuses, from config.json as it is, a model that the decoder would run wrongly."""
    model_type, named = raw_config.get("model_type"), raw_config.get("architectures")
    if model_type not in ARCHITECTURES or (named and ARCHITECTURES[model_type] not in named):
        raise ConfigError(
            f"the architecture {named[0] if named else model_type} is not supported; "
            f"Baton runs {', '.join(ARCHITECTURES.values())}"
        )
    if quantization := raw_config.get("quantization_config"):
        raise ConfigError(f"quantization_config ({quantization.get('quant_method')}) is not supported yet")
    if raw_config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ConfigError(f"hidden_act {raw_config['hidden_act']} is not supported; Baton runs silu")


def spec_from_config(config: Any) -> ModelSpec:
    """`config` is a transformers config of one of the ARCHITECTURES."""
    family, rotary = config.model_type, dict(config.rope_parameters)
    if rotary["rope_type"] not in ROTARY_TYPES:
        raise ConfigError(f"rotary scaling {rotary['rope_type']} is not supported; Baton has {', '.join(ROTARY_TYPES)}")
    if rotary.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor is not supported")
    max_positions = config.max_position_embeddings
    if rotary["rope_type"] == "yarn":
        original = rotary["original_max_position_embeddings"]
        rotary["factor"] = rotary.get("factor") or max_positions / original
        max_positions = max(max_positions, int(original * rotary["factor"]))
    slides = family == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        norm_epsilon=float(config.rms_norm_eps),
        rotary=rotary,
        max_positions=max_positions,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        window=config.sliding_window if slides else None,
    )
