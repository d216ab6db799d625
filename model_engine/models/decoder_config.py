"""Reads the config keys that decoder-only families have in common."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton.errors import ConfigError
from baton.messages import SlidingWindow
from model_engine.config.cache_spec import CacheSpec, KvSpec
from model_engine.config.expert_spec import ExpertSpec
from model_engine.config.model_config import ModelConfig, UnsupportedModelError
from model_engine.config.model_spec import ModelSpec
from model_engine.config.rope import count_positions
from model_engine.config.vision_spec import VisionSpec


def read_decoder_spec(config: ModelConfig, windows: Sequence[int | None]) -> ModelSpec:
    """Returns the spec of a decoder whose layers have these sliding windows, or None for none."""
    config.require("is_causal", True)
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads
    if num_heads % num_kv_heads:
        raise ConfigError(
            f"num_attention_heads is {num_heads}, "
            f"which is no multiple of num_key_value_heads, {num_kv_heads}"
        )
    head_dim = config.get("head_dim") or config.hidden_size // num_heads
    caches = [
        KvSpec(num_kv_heads, head_dim, SlidingWindow(size) if size else None) for size in windows
    ]
    return ModelSpec(
        config=dict(config.values),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.get("intermediate_size") or config.moe_intermediate_size,
        num_layers=config.get("num_hidden_layers", len(windows)),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=count_positions(config),
        cache=CacheSpec.from_layers(caches),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    ).with_max_windows([])


def read_layer_windows(config: ModelConfig, window: int | None) -> list[int | None]:
    """Returns each layer's window: `window` where `layer_types` says that it slides."""
    require_layer_types(config, "full_attention", "sliding_attention")
    return [window if kind == "sliding_attention" else None for kind in config.layer_types]


def read_uniform_windows(config: ModelConfig, window: int | None) -> list[int | None]:
    """Returns `window` for every layer, in a family whose layers all attend alike."""
    require_layer_types(config, "sliding_attention" if window else "full_attention")
    return [window] * config.num_hidden_layers


def read_mixtral_experts(config: ModelConfig) -> ExpertSpec:
    """Returns the spec of experts in every layer, from a config that has Mixtral's keys."""
    return ExpertSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
    )


def count_values_per_key(config: ModelConfig, value_heads: str, key_heads: str) -> int:
    """Returns how many value heads share a key head, given the names of the two config keys."""
    count, remainder = divmod(getattr(config, value_heads), getattr(config, key_heads))
    if remainder:
        raise ConfigError(f"{value_heads} must be a multiple of {key_heads}")
    return count


def read_vision_spec(config: ModelConfig) -> VisionSpec:
    """Returns the spec of a vision tower, which transformers' own modules run."""
    return VisionSpec(
        model_type=config.model_type,
        image_token_id=config.image_token_id,
        config=dict(config.values),
        processor=_read_processor_settings(Path(config.get("_name_or_path", ""))),
    )


def require_layer_types(config: ModelConfig, *known: str) -> None:
    """Raises UnsupportedModelError if `layer_types` has any but the `known` types."""
    if unknown := set(config.get("layer_types", ())).difference(known):
        raise UnsupportedModelError(
            f"layer_types has {min(unknown)}, which is not supported; "
            f"the layers of this {config.model_type} model can have only {' or '.join(known)}"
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
