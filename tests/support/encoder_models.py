"""Tiny random models that have an encoder, and the names of small real ones."""

from pathlib import Path

import torch
from transformers import AutoConfig, GenerationConfig, WhisperFeatureExtractor

from baton import load_config
from baton.config import LoraConfig
from orchestrator.hub.model_source import ModelSource
from tests.support.serving import Serving

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"

VOCAB_SIZE = 200
MEL_BINS = 10
AUDIO_ROWS = 37

_BERT = {
    "hidden_size": 48,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "intermediate_size": 72,
    "max_position_embeddings": 70,
}
_SHAPES = {
    "t5": {
        "d_model": 48,
        "d_kv": 16,
        "num_heads": 4,
        "d_ff": 72,
        "num_layers": 2,
        "num_decoder_layers": 3,
        "relative_attention_num_buckets": 12,
        "relative_attention_max_distance": 20,
        "decoder_start_token_id": 0,
    },
    "whisper": {
        "d_model": 48,
        "encoder_attention_heads": 3,
        "decoder_attention_heads": 3,
        "encoder_layers": 2,
        "decoder_layers": 3,
        "encoder_ffn_dim": 72,
        "decoder_ffn_dim": 56,
        "num_mel_bins": MEL_BINS,
        "max_source_positions": AUDIO_ROWS,
        "max_target_positions": 40,
        "begin_suppress_tokens": None,
        "pad_token_id": 190,
        "bos_token_id": 190,
        "eos_token_id": 190,
        "decoder_start_token_id": 191,
    },
}
WHISPER_CONVENTIONS = {
    "decoder_start_token_id": 191,
    "eos_token_id": 190,
    "pad_token_id": 190,
    "is_multilingual": True,
    "lang_to_id": {"<|de|>": 192, "<|en|>": 193, "<|fr|>": 194},
    "task_to_id": {"transcribe": 195, "translate": 196},
    "no_timestamps_token_id": 199,
    "suppress_tokens": [*range(0, 190, 3), 191, 195, 196, 199],
    "begin_suppress_tokens": list(range(1, 191, 3)),
}


def save_tiny(folder, auto_class, family, **overrides):
    """Saves a random model with no tokenizer, and returns it as the oracle."""
    config = AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, **_SHAPES.get(family, _BERT) | overrides
    )
    model = auto_class.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    if overrides.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, parameter in model.named_parameters():
        normal = torch.randn(parameter.shape, generator=generator)
        if name.lower().endswith("norm.weight"):
            parameter.data.copy_(1 + 0.2 * normal)
        else:
            # The queries are small because T5 does not scale its attention scores.
            is_small = parameter.dim() == 1 or name.endswith(".q.weight")
            parameter.data.copy_(normal * (0.1 if is_small else 2 * parameter[0].numel() ** -0.5))
    if family == "whisper":
        model.generation_config = GenerationConfig(**WHISPER_CONVENTIONS)
        WhisperFeatureExtractor(feature_size=MEL_BINS).save_pretrained(folder)
    model.save_pretrained(folder)
    return model


def download_model(name) -> Path:
    """Downloads a real model if it is not in the cache, and returns its folder."""
    source = ModelSource(load_config({"model": name}))
    source.fetch_weights()
    if name == EMBEDDER:
        source.fetch_file("1_Pooling/config.json")
    return source.folder


def serving(folder, **workers):
    """Returns a `Serving` with the default LoRA settings."""
    return Serving(folder, lora_config=LoraConfig(), **workers)
