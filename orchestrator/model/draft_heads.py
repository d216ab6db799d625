"""Reads the config of Medusa or EAGLE heads, which propose tokens for speculative decoding."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
from transformers import AutoConfig

from baton.errors import ConfigError
from model_engine.config.head_specs import EagleSpec, HeadSpec, MedusaSpec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.models.config_keys import to_plain_config
from model_engine.models.decoder_config import read_decoder_spec
from orchestrator.hub.model_source import ModelSource

# An EAGLE head must agree with the target model in these fields of ModelSpec.
_SHARED_SIZES = ("vocab_size", "hidden_size")
_Count = Annotated[int, msgspec.Meta(ge=1, le=64)]


class _MedusaConfig(msgspec.Struct):
    """The keys that Baton reads from the config.json of Medusa heads."""

    medusa_num_heads: _Count
    medusa_num_layers: _Count


def read_head_spec(source: ModelSource, decoding_type: str, target: ModelSpec) -> HeadSpec:
    """Reads the heads' config.json, and refuses heads that do not fit the target model."""
    if target.fallback:
        raise ConfigError(
            f"{decoding_type} needs a model with a file of its own, and {target.fallback.reason}"
        )
    with source.explain_errors(f"config.json of {decoding_type}'s heads", "config.json"):
        raw_config = source.read_json("config.json")
        if decoding_type == "Medusa":
            return _build_medusa_spec(raw_config, target)
        return _build_eagle_spec(raw_config, source, target)


def _build_medusa_spec(raw_config: dict[str, Any], target: ModelSpec) -> MedusaSpec:
    config = msgspec.convert(raw_config, _MedusaConfig)
    num_heads = config.medusa_num_heads
    num_layers = config.medusa_num_layers
    hidden_size = target.hidden_size
    num_parameters = num_heads * hidden_size * (num_layers * hidden_size + target.vocab_size)
    return MedusaSpec(num_heads, num_layers, num_parameters)


def _build_eagle_spec(
    raw_config: dict[str, Any], source: ModelSource, target: ModelSpec
) -> EagleSpec:
    if "draft_vocab_size" in raw_config:
        raise ConfigError("EAGLE-3 is not supported; Baton runs the heads of EAGLE and EAGLE-2")
    is_known_family = raw_config.get("model_type") in ("llama", "qwen2")
    if not is_known_family or raw_config.get("num_hidden_layers") != 1:
        raise ConfigError("an EAGLE head must be one llama or qwen2 layer")
    config = to_plain_config(AutoConfig.from_pretrained(source.folder, trust_remote_code=False))
    layer = read_decoder_spec(ModelConfig(config), windows=[None])
    for name in _SHARED_SIZES:
        head_value = getattr(layer, name)
        target_value = getattr(target, name)
        if head_value != target_value:
            raise ConfigError(
                f"the EAGLE head's {name} is {head_value}, and must be the model's {target_value}"
            )
    # The widest window is listed first, and is None if any layer has full attention.
    if target.cache.windows[0]:
        raise ConfigError(
            "EAGLE reads every token's hidden state, "
            "so it needs a model with a layer that has no window"
        )
    has_bias = bool(raw_config.get("bias", True))
    return EagleSpec(replace(layer, max_positions=target.max_positions), has_bias)
