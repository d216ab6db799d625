"""Turns the transformers configs of vision-language models into specs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec, parse_decoder_config, require_supported_layers
from model_engine.config.vision_spec import VisionSpec

_TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_DEFAULT_MROPE_SECTION = (16, 24, 24)


def require_supported_text_model(raw_config: dict[str, Any]) -> None:
    """Applies `require_supported_layers` to a raw config.json, and to its `text_config`."""
    require_supported_layers(raw_config)
    require_supported_layers(raw_config.get("text_config") or {})


def parse_smolvlm_config(config: Any) -> ModelSpec:
    """Returns the spec of a SmolVLM or Idefics3 model."""
    family = config.text_config.model_type
    if family not in _TEXT_MODELS:
        raise ConfigError(
            f"the text model {family} is not supported; Baton runs {', '.join(_TEXT_MODELS)}"
        )
    return replace(
        parse_decoder_config(config),
        base_model_prefix="model.text_model",
        vision=_build_vision_spec(config),
    )


def parse_qwen_vl_config(config: Any) -> ModelSpec:
    """Returns the spec of a Qwen2-VL or Qwen2.5-VL model, which use M-RoPE."""
    spec = parse_decoder_config(config)
    sections = tuple(spec.rope_parameters.get("mrope_section", _DEFAULT_MROPE_SECTION))
    if len(sections) != 3 or 2 * sum(sections) != spec.head_dim:
        raise ConfigError(
            f"mrope_section must be three numbers that add up to {spec.head_dim // 2}, "
            f"not {sections}"
        )
    return replace(
        spec,
        base_model_prefix="model.language_model",
        qkv_bias=True,
        mrope_section=sections,
        vision=_build_vision_spec(config),
    )


def _build_vision_spec(config: Any) -> VisionSpec:
    return VisionSpec(
        model_type=config.model_type,
        image_token_id=config.image_token_id,
        config=json.loads(config.to_json_string(use_diff=False)),
        processor=_read_processor_settings(Path(config.name_or_path)),
    )


def _read_processor_settings(folder: Path) -> dict[str, Any] | None:
    """Returns the image processor's settings, or None if the folder has none.

    Published models have them in preprocessor_config.json, but transformers now saves them inside
    processor_config.json.
    """
    processor, preprocessor = (
        json.loads(path.read_bytes()) if path.exists() else None
        for path in (folder / "processor_config.json", folder / "preprocessor_config.json")
    )
    return (processor or {}).get("image_processor", preprocessor)
