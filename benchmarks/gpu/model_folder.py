"""Writes a Llama's config and a made-up tokenizer, for `load_format: dummy` with no download."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from model_engine.config.model_spec import ModelSpec

_END_TOKEN = "<|end|>"


def llama_config(spec: ModelSpec) -> dict[str, Any]:
    """Returns the contents of config.json. The last token is the end token."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": spec.num_layers,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        **spec.config,
        "max_position_embeddings": spec.max_positions,
        "tie_word_embeddings": spec.tie_word_embeddings,
        "dtype": spec.dtype,
        "bos_token_id": None,
        "eos_token_id": spec.vocab_size - 1,
    }


def numbered_tokenizer(vocab_size: int) -> Tokenizer:
    """Builds a byte-level tokeniser, as Llama 3's is, whose text shows the token IDs.

    After the 256 bytes, token N reads " N".
    """
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġ{token_id}" for token_id in range(len(tokens), vocab_size - 1)]
    tokenizer = Tokenizer(
        models.BPE({token: index for index, token in enumerate(tokens)}, merges=[])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TOKEN])
    return tokenizer


def write_model_folder(folder: Path, spec: ModelSpec) -> None:
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_TOKEN}
    (folder / "config.json").write_text(json.dumps(llama_config(spec)))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    numbered_tokenizer(spec.vocab_size).save(str(folder / "tokenizer.json"))
