"""Models for tests: tiny random ones made on the spot, and the name of a small real one."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB_SIZE = 300
END_TOKEN = "<|endoftext|>"
END_ID = 0
CHAT_TEMPLATE = (
    "{% if greeting is defined %}{{ greeting }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    + END_TOKEN
    + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_CORPUS = (
    "the runner hands the baton on and the next runner takes it: "
    "déjà vu, naïve café, 接力棒, 接力赛, 🏃 🏁"
)
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END_ID,
    "dtype": "bfloat16",
}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 12,
    "query_pre_attn_scalar": 9,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "pad_token_id": None,
}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
QWEN_MOE = {
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


def save_tiny_model(folder, family="llama", **config_overrides) -> Path:
    """Saves a random model with its tokenizer. The same arguments always give the same files."""
    config = AutoConfig.for_model(family, **_SHAPE | config_overrides)
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(_random_values(name, parameter.shape, generator))
    model.generation_config = GenerationConfig(eos_token_id=config.eos_token_id)
    model.save_pretrained(folder)
    _train_tokenizer().save_pretrained(folder)
    return Path(folder)


def save_blurred_copy(original, folder) -> Path:
    """Saves a copy with noisy weights, which often samples as the original does, and often not."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    tensors = load_file(original / "model.safetensors")
    generator = torch.Generator().manual_seed(1)
    for tensor in tensors.values():
        tensor *= 1 + 0.02 * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Path(folder)


def _random_values(name, shape, generator):
    """Returns a parameter's values. With transformers' small ones, context would hardly matter."""
    normal = torch.randn(shape, generator=generator)
    if name.endswith("norm.weight"):
        return 1 + 0.2 * normal
    if name.endswith("bias"):
        return 0.2 * normal
    # Larger values in the head make the distribution less flat, and in queries and keys they make
    # attention selective.
    gain = (
        1.5 if any(part in name for part in ("lm_head", "embed_tokens", "q_proj", "k_proj")) else 1
    )
    return gain * shape[-1] ** -0.5 * normal


def _train_tokenizer():
    """Returns a tokenizer of mostly single bytes, so that random output splits characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END_TOKEN, chat_template=CHAT_TEMPLATE
    )
