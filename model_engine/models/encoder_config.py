"""Reads the config keys that the families with an encoder have in common."""

from model_engine.config.cache_spec import CacheSpec, CrossAttentionSpec
from model_engine.config.encoder_spec import BertSpec, EncoderSpec
from model_engine.config.model_config import ModelConfig, UnsupportedModelError
from model_engine.config.model_spec import ModelSpec


def read_encoder_model_spec(
    config: ModelConfig,
    encoder: EncoderSpec,
    *,
    num_layers: int,
    intermediate_size: int,
    head_dim: int,
    max_positions: int,
) -> ModelSpec:
    """Returns the spec of a model that has this encoder. The other sizes are its decoder's."""
    # transformers applies `is_causal` to every attention, so false suits a model with no decoder.
    is_causal = config.get("is_causal")
    if is_causal or (is_causal is False and not isinstance(encoder, BertSpec)):
        raise UnsupportedModelError(
            f"is_causal {is_causal} is not supported; "
            "encoders look both ways, and decoders only back"
        )
    num_heads = config.num_attention_heads
    return ModelSpec(
        config=dict(config.values),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=intermediate_size,
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        cache=CacheSpec.from_layers([CrossAttentionSpec(num_heads, head_dim)] * num_layers),
        encoder=encoder,
    )
