"""Reads the config of Medusa's or EAGLE's heads, and refuses those that do not fit the model."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
from transformers import AutoConfig

from baton.errors import ConfigError
from model_engine.config.head_specs import EagleSpec, HeadSpec, MedusaSpec
from model_engine.config.model_spec import ModelSpec, require_supported_layers, spec_from_config
from orchestrator.hub.model_source import ModelSource

_SHARED_SIZES = ("vocab_size", "hidden_size", "num_kv_heads", "head_size")
_Count = Annotated[int, msgspec.Meta(ge=1, le=64)]


class _MedusaConfig(msgspec.Struct):
    medusa_num_heads: _Count
    medusa_num_layers: _Count


def read_heads(source: ModelSource, kind: str, model: ModelSpec) -> HeadSpec:
    with source.reading(f"config.json of {kind}'s heads", "config.json"):
        raw = source.read_json("config.json")
        return _medusa(raw, model) if kind == "Medusa" else _eagle(raw, source, model)


def _medusa(raw: dict[str, Any], model: ModelSpec) -> MedusaSpec:
    config = msgspec.convert(raw, _MedusaConfig)
    width = model.hidden_size
    size = config.medusa_num_heads * width * (config.medusa_num_layers * width + model.vocab_size)
    return MedusaSpec(config.medusa_num_heads, config.medusa_num_layers, size)


def _eagle(raw: dict[str, Any], source: ModelSource, model: ModelSpec) -> EagleSpec:
    if "draft_vocab_size" in raw:
        raise ConfigError("EAGLE-3 is not supported; Baton runs the heads of EAGLE and EAGLE-2")
    if raw.get("model_type") not in ("llama", "qwen2") or raw.get("num_hidden_layers") != 1:
        raise ConfigError("an EAGLE head must be one llama or qwen2 layer")
    require_supported_layers(raw)
    layer = spec_from_config(AutoConfig.from_pretrained(source.folder))
    for name in _SHARED_SIZES:
        if (own := getattr(layer, name)) != getattr(model, name):
            raise ConfigError(
                f"the EAGLE head's {name} is {own}, and must be the model's {getattr(model, name)}"
            )
    if model.windows[0]:
        raise ConfigError(
            "EAGLE reads every token's feature, so it needs a model with a layer that has no window"
        )
    qkv_bias = bool(raw.get("qkv_bias", layer.qkv_bias))
    return EagleSpec(
        replace(layer, max_positions=model.max_positions, qkv_bias=qkv_bias),
        bool(raw.get("bias", True)),
    )
