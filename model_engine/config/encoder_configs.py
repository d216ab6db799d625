"""Turns the transformers configs of BERT-like, T5 and Whisper models into specs."""

from typing import Any

from baton.errors import ConfigError
from model_engine.config.encoder_spec import BertSpec, EncoderSpec, T5Spec, WhisperSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.activation import Activation, Gate

# The limit on T5's input and output together. Its positions are relative, so its config has none.
_T5_POSITIONS = 4096
_ACTIVATIONS = {"gelu": Activation.GELU, "relu": Activation.RELU}
_GATES = {
    "gelu_new": Gate.GELU,
    "gelu_pytorch_tanh": Gate.GELU,
    "silu": Gate.SILU,
    "swish": Gate.SILU,
}
# Baton runs only this arrangement of X-MOD's norms and language adapters.
_XMOD_LAYOUT = {
    "pre_norm": False,
    "adapter_layer_norm": False,
    "adapter_reuse_layer_norm": True,
    "ln_before_adapter": True,
}


def parse_bert_config(config: Any) -> ModelSpec:
    """Returns the spec of a BERT, RoBERTa, XLM-RoBERTa or X-MOD model."""
    is_xmod = config.model_type == "xmod"
    _require_values(config, {"position_embedding_type": "absolute", "is_decoder": False})
    if is_xmod:
        _require_values(config, _XMOD_LAYOUT)
    padding_id = None if config.model_type == "bert" else config.pad_token_id
    has_classifier = any(
        name.endswith("ForSequenceClassification") for name in config.architectures or ()
    )
    encoder = BertSpec(
        num_layers=config.num_hidden_layers,
        intermediate_size=config.intermediate_size,
        max_length=config.max_position_embeddings - (0 if padding_id is None else padding_id + 1),
        activation=_look_up(config, "hidden_act", _ACTIVATIONS),
        num_token_types=config.type_vocab_size,
        padding_id=padding_id,
        num_labels=config.num_labels if has_classifier else 0,
        languages=tuple(map(str, config.languages)) if is_xmod else (),
        adapter_size=config.hidden_size // config.adapter_reduction_factor if is_xmod else 0,
    )
    return _build_spec(
        config,
        encoder,
        # This counts layers of KV. No layer reads another's, so they all reuse the same blocks.
        num_layers=1,
        intermediate_size=config.intermediate_size,
        head_dim=config.hidden_size // config.num_attention_heads,
        norm_epsilon=config.layer_norm_eps,
        max_positions=encoder.max_length + 1,  # the engine counts the result as a token
    )


def parse_t5_config(config: Any) -> ModelSpec:
    encoder = T5Spec(
        num_layers=config.num_layers,
        intermediate_size=config.d_ff,
        max_length=_T5_POSITIONS,
        **_parse_t5_mlp(config),
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        output_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1.0,
    )
    return _build_spec(
        config,
        encoder,
        num_layers=config.num_decoder_layers,
        intermediate_size=config.d_ff,
        head_dim=config.d_kv,
        norm_epsilon=config.layer_norm_epsilon,
        max_positions=_T5_POSITIONS,
    )


def _parse_t5_mlp(config: Any) -> dict[str, Any]:
    """Returns the `gate` or the `activation` of a T5Spec, as a keyword argument.

    transformers derives the two keys that are read here from `feed_forward_proj`, unless
    config.json has them itself.
    """
    known = _GATES if config.is_gated_act else _ACTIVATIONS
    if config.dense_act_fn not in known:
        raise ConfigError(
            f"dense_act_fn {config.dense_act_fn} (feed_forward_proj {config.feed_forward_proj}) "
            "is not supported; "
            f"with is_gated_act {config.is_gated_act}, Baton runs {', '.join(known)}"
        )
    return {"gate" if config.is_gated_act else "activation": known[config.dense_act_fn]}


def parse_whisper_config(config: Any) -> ModelSpec:
    _require_values(
        config,
        {"decoder_attention_heads": config.encoder_attention_heads, "tie_word_embeddings": True},
    )
    encoder = WhisperSpec(
        num_layers=config.encoder_layers,
        intermediate_size=config.encoder_ffn_dim,
        max_length=config.max_source_positions,
        activation=_look_up(config, "activation_function", {"gelu": Activation.GELU}),
        num_mel_bins=config.num_mel_bins,
    )
    return _build_spec(
        config,
        encoder,
        num_layers=config.decoder_layers,
        intermediate_size=config.decoder_ffn_dim,
        head_dim=config.d_model // config.encoder_attention_heads,
        norm_epsilon=1e-5,
        max_positions=config.max_source_positions + config.max_target_positions,
    )


def _build_spec(
    config: Any,
    encoder: EncoderSpec,
    *,
    num_layers: int,
    intermediate_size: int,
    head_dim: int,
    norm_epsilon: float,
    max_positions: int,
) -> ModelSpec:
    # transformers applies `is_causal` to every attention, so false suits a model with no decoder.
    is_causal = getattr(config, "is_causal", None)
    if is_causal or (is_causal is False and not isinstance(encoder, BertSpec)):
        raise ConfigError(
            f"is_causal {is_causal} is not supported; "
            "encoders look both ways, and decoders only back"
        )
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=intermediate_size,
        num_layers=num_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        norm_epsilon=norm_epsilon,
        max_positions=max_positions,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        encoder=encoder,
    )


def _look_up(config: Any, key: str, known: dict[str, Any]) -> Any:
    """Returns the entry of `known` for the config's value of `key`, or raises ConfigError."""
    value = getattr(config, key)
    if value not in known:
        raise ConfigError(f"{key} {value} is not supported; Baton runs {', '.join(known)}")
    return known[value]


def _require_values(config: Any, settings: dict[str, Any]) -> None:
    """Raises ConfigError if the config gives one of these keys another value."""
    for key, wanted in settings.items():
        value = getattr(config, key, wanted)
        if value != wanted:
            raise ConfigError(f"{key} {value} is not supported; Baton runs {wanted}")
