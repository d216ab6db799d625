"""The families of models that Baton runs, by config.json's `model_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from baton.errors import ConfigError
from model_engine.config.encoder_configs import bert_spec, t5_spec, whisper_spec
from model_engine.config.model_spec import ModelSpec, require_supported_layers, spec_from_config
from model_engine.config.vision_configs import (
    qwen_vl_spec,
    require_supported_text_model,
    smolvlm_spec,
)
from model_engine.quantization.methods import quantization_of

# For any family, these give single layers other settings, or name another file of weights.
_UNSUPPORTED_KEYS = ("per_layer_config", "transformers_weights")


class Family(NamedTuple):
    architectures: tuple[str, ...]
    read: Callable[[Any], ModelSpec]  # from a transformers config
    check: Callable[[dict[str, Any]], None] | None = None  # a decoder's config.json as it is


def _decoder(architecture: str) -> Family:
    return Family((architecture,), spec_from_config, require_supported_layers)


def _encoder(name: str) -> Family:
    return Family(
        (f"{name}Model", f"{name}ForSequenceClassification", f"{name}ForMaskedLM"), bert_spec
    )


def _with_vision(name: str, read: Callable[[Any], ModelSpec]) -> Family:
    return Family((f"{name}ForConditionalGeneration",), read, require_supported_text_model)


FAMILIES = {
    "gemma3_text": _decoder("Gemma3ForCausalLM"),
    "llama": _decoder("LlamaForCausalLM"),
    # transformers takes a mistral with `layer_types` for this
    "ministral": _decoder("MinistralForCausalLM"),
    "mistral": _decoder("MistralForCausalLM"),
    "mixtral": _decoder("MixtralForCausalLM"),
    "qwen2": _decoder("Qwen2ForCausalLM"),
    "qwen3": _decoder("Qwen3ForCausalLM"),
    "qwen3_moe": _decoder("Qwen3MoeForCausalLM"),
    "idefics3": _with_vision("Idefics3", smolvlm_spec),
    "smolvlm": _with_vision("SmolVLM", smolvlm_spec),
    "qwen2_vl": _with_vision("Qwen2VL", qwen_vl_spec),
    "qwen2_5_vl": _with_vision("Qwen2_5_VL", qwen_vl_spec),
    "bert": _encoder("Bert"),
    "roberta": _encoder("Roberta"),
    "xlm-roberta": _encoder("XLMRoberta"),
    "xmod": _encoder("Xmod"),
    "t5": Family(("T5ForConditionalGeneration", "T5WithLMHeadModel"), t5_spec),
    "whisper": Family(("WhisperForConditionalGeneration",), whisper_spec),
}


def require_supported(raw_config: dict[str, Any]) -> None:
    """Refuses, from config.json as it is, a model that Baton would run wrongly."""
    model_type = raw_config.get("model_type")
    named = raw_config.get("architectures")
    family = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if family is None or (named and set(named).isdisjoint(family.architectures)):
        known = (
            family.architectures
            if family
            else [each.architectures[0] for each in FAMILIES.values()]
        )
        raise ConfigError(
            f"the architecture {named[0] if named else model_type} is not supported; Baton runs {', '.join(known)}"
        )
    for section in (raw_config, raw_config.get("text_config") or {}):
        if unsupported := list(filter(section.get, _UNSUPPORTED_KEYS)):
            raise ConfigError(f"{unsupported[0]} is not supported")
    if quantization_of(raw_config.get("quantization_config")) and not family.check:
        raise ConfigError("an FP8 checkpoint must be of a decoder-only model")
    if family.check:
        family.check(raw_config)


def spec_of(config: Any) -> ModelSpec:
    spec = FAMILIES[config.model_type].read(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ConfigError(
            f"num_attention_heads is {spec.num_heads}, which is no multiple of num_key_value_heads, {spec.num_kv_heads}"
        )
    return spec
