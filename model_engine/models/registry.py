"""The model registry: the families that Baton runs, by config.json's `model_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from baton.errors import ConfigError
from model_engine.config.encoder_configs import (
    parse_bert_config,
    parse_t5_config,
    parse_whisper_config,
)
from model_engine.config.model_spec import ModelSpec, parse_decoder_config, require_supported_layers
from model_engine.config.vision_configs import (
    parse_qwen_vl_config,
    parse_smolvlm_config,
    require_supported_text_model,
)
from model_engine.quantization.methods import parse_quantization_config

# For any family, these give single layers other settings, or name another file of weights.
_UNSUPPORTED_KEYS = ("per_layer_config", "transformers_weights")


class ModelFamily(NamedTuple):
    """One `model_type`: the architectures that it may name, and how its config is read."""

    architectures: tuple[str, ...]
    parse_config: Callable[[Any], ModelSpec]  # takes a transformers config
    # This checks the raw config.json. Only decoder-only families have it.
    check_raw_config: Callable[[dict[str, Any]], None] | None = None


def _decoder_family(architecture: str) -> ModelFamily:
    return ModelFamily((architecture,), parse_decoder_config, require_supported_layers)


def _encoder_family(name: str) -> ModelFamily:
    return ModelFamily(
        (f"{name}Model", f"{name}ForSequenceClassification", f"{name}ForMaskedLM"),
        parse_bert_config,
    )


def _vision_family(name: str, parse_config: Callable[[Any], ModelSpec]) -> ModelFamily:
    return ModelFamily(
        (f"{name}ForConditionalGeneration",), parse_config, require_supported_text_model
    )


FAMILIES = {
    "gemma3_text": _decoder_family("Gemma3ForCausalLM"),
    "llama": _decoder_family("LlamaForCausalLM"),
    # transformers loads a mistral config that has `layer_types` as this type.
    "ministral": _decoder_family("MinistralForCausalLM"),
    "mistral": _decoder_family("MistralForCausalLM"),
    "mixtral": _decoder_family("MixtralForCausalLM"),
    "qwen2": _decoder_family("Qwen2ForCausalLM"),
    "qwen3": _decoder_family("Qwen3ForCausalLM"),
    "qwen3_moe": _decoder_family("Qwen3MoeForCausalLM"),
    "idefics3": _vision_family("Idefics3", parse_smolvlm_config),
    "smolvlm": _vision_family("SmolVLM", parse_smolvlm_config),
    "qwen2_vl": _vision_family("Qwen2VL", parse_qwen_vl_config),
    "qwen2_5_vl": _vision_family("Qwen2_5_VL", parse_qwen_vl_config),
    "bert": _encoder_family("Bert"),
    "roberta": _encoder_family("Roberta"),
    "xlm-roberta": _encoder_family("XLMRoberta"),
    "xmod": _encoder_family("Xmod"),
    "t5": ModelFamily(("T5ForConditionalGeneration", "T5WithLMHeadModel"), parse_t5_config),
    "whisper": ModelFamily(("WhisperForConditionalGeneration",), parse_whisper_config),
}


def require_supported(raw_config: dict[str, Any]) -> None:
    """Raises ConfigError if the raw config.json is of a model that Baton would run wrongly."""
    model_type = raw_config.get("model_type")
    architectures = raw_config.get("architectures")
    family = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if family is None or (architectures and set(architectures).isdisjoint(family.architectures)):
        first_names = [other.architectures[0] for other in FAMILIES.values()]
        known = family.architectures if family else first_names
        name = architectures[0] if architectures else model_type
        raise ConfigError(
            f"the architecture {name} is not supported; Baton runs {', '.join(known)}"
        )
    for section in (raw_config, raw_config.get("text_config") or {}):
        for key in _UNSUPPORTED_KEYS:
            if section.get(key):
                raise ConfigError(f"{key} is not supported")
    if (
        parse_quantization_config(raw_config.get("quantization_config"))
        and not family.check_raw_config
    ):
        raise ConfigError("an FP8 checkpoint must be of a decoder-only model")
    if family.check_raw_config:
        family.check_raw_config(raw_config)


def build_model_spec(config: Any) -> ModelSpec:
    """Returns the ModelSpec for the transformers config of a supported model."""
    spec = FAMILIES[config.model_type].parse_config(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ConfigError(
            f"num_attention_heads is {spec.num_heads}, "
            f"which is no multiple of num_key_value_heads, {spec.num_kv_heads}"
        )
    return spec
