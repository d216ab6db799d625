"""The random models of `architectures.py`: a few hundred million parameters of each kind.

Heads, latents and states have the released models' sizes. There are fewer heads, and the weights
that a token uses shrink about as much, so attention and the scan keep their share of the work.
"""

from typing import Any

_COMMON: dict[str, Any] = {
    "vocab_size": 4096,  # a larger head would hide the layers' speed
    "max_position_embeddings": 4096,
}
_DEEPSEEK: dict[str, Any] = {
    "hidden_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 384,
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "latent": {"model_type": "deepseek_v3", **_DEEPSEEK},
    "recurrent": {
        "model_type": "qwen3_next",
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 5,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "sparse": {
        "model_type": "deepseek_v32",
        **_DEEPSEEK,
        # With fewer heads, many scores would tie at zero, and the two sides break ties differently.
        "index_n_heads": 8,
        "index_head_dim": 128,
        "index_topk": 128,
    },
    "mamba": {
        "model_type": "nemotron_h",
        "hidden_size": 2048,
        "hybrid_override_pattern": "M-M*-M-M-M",
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "intermediate_size": 5376,
        "n_groups": 2,
        "mamba_num_heads": 32,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "chunk_size": 64,
    },
}
# A tiny model has these instead, where its config has the key.
_TINY: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "moe_intermediate_size": 32,
    "intermediate_size": 64,
    "index_topk": 8,
}
KINDS = list(_CONFIGS)


def build_config_fields(kind: str, is_tiny: bool) -> dict[str, Any]:
    """Returns the arguments of `AutoConfig.for_model`."""
    fields = _COMMON | _CONFIGS[kind]
    if is_tiny:
        fields |= {key: value for key, value in _TINY.items() if key in fields}
    return fields
