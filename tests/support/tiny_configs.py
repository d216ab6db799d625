"""Shrinks the default config of any transformers architecture, and saves a random model of it.

A key below applies wherever an architecture declares it, so most need no entry of their own.
"""

import dataclasses
import re
from copy import deepcopy

import torch
import transformers
from transformers import CONFIG_MAPPING, GenerationConfig
from transformers.models.auto import modeling_auto

VOCAB_SIZE = 300
MAX_POSITIONS = 256
WINDOW = 12

_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    MAX_POSITIONS: "max_position_embeddings n_positions max_target_positions max_seq_len",
    # The hidden size, and the widths that must equal it.
    64: """hidden_size d_model n_embd n_embed embed_dim emb_dim word_embed_proj_dim embedding_size
        out_hidden_size input_embedding_size output_embedding_size""",
    96: """intermediate_size ffn_dim ffn_hidden_size n_inner d_ff dff decoder_ffn_dim
        encoder_ffn_dim intermediate_size_mlp dense_intermediate_size mlp_intermediate_size
        prefix_dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank""",
    16: """head_dim attention_head_dim kv_channels qk_nope_head_dim v_head_dim global_head_dim
        hidden_size_per_layer_input linear_value_head_dim mamba_head_dim index_head_dim
        index_n_heads o_lora_rank""",
    28: "image_size",
    14: "patch_size",  # as in the default image processors
    WINDOW: "sliding_window attention_chunk_size window_size",
    8: "qk_rope_head_dim rotary_dim laurel_rank linear_key_head_dim ssm_state_size floor_scale",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_value_heads mamba_num_heads""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk zero_expert_num
        top_k_experts max_window_layers sliding_window_pattern no_rope_layer_interval depth
        linear_num_key_heads n_groups o_groups""",
    1: """n_group topk_group first_k_dense_replace n_shared_experts n_input_layers
        n_output_layers""",
    0: "num_kv_shared_layers",
}
_VALUES = {key: size for size, keys in _SIZES.items() for key in keys.split()} | {
    # By default these switch something off, or are too mild to show a fault.
    "use_sliding_window": True,
    "is_decoder": True,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
    "query_pre_attn_scalar": 12,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 4.0,
    "default_language": "en_XX",
}

_GROUPED_ROUTING = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": MAX_POSITIONS // 4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", *["linear_attention"] * 2]}
# These switch on what the released models have, and what a default config leaves off. Where a
# family has two model types, they take its variants in turn.
_FEATURES = {
    "deepseek_v3": _GROUPED_ROUTING
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "v_head_dim": 24},
    "deepseek_v32": {"index_topk": WINDOW},
    "deepseek_v4": {
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "num_key_value_heads": 1,
        "index_topk": 5,
        "compress_ratios": [0, 4, 128, 4],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "num_hash_layers": 1,
        "rope_parameters": _YARN,
    },
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5},
    "glm_moe_dsa": {"index_topk": WINDOW, "index_topk_pattern": "FFSF"},
    "llama4": {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2, "use_qk_norm": False},
    "llama4_text": {"num_experts_per_tok": 1, "attn_scale": 0.3},
    "minimax_m2": {"rotary_dim": 8},
    "nemotron_h": {
        "hybrid_override_pattern": "M-*EM",
        "moe_latent_size": 48,
        "sliding_window": None,
    },
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID,
    "qwen3_next": _HYBRID | {"mlp_only_layers": [0]},
}


def find_causal_class(model_type):
    names = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    if f"{model_type}_text" in names:  # this type is the multimodal checkpoint's
        names |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return getattr(transformers, names[model_type])


def make_tiny_config(model_type, **overrides):
    """Returns a config of four narrow layers, with windows of WINDOW tokens."""
    config_class = CONFIG_MAPPING[model_type]
    arguments = _shrink(config_class, config_class())
    arguments.get("text_config", arguments).update(deepcopy(_FEATURES.get(model_type, {})))
    return config_class(**arguments | overrides)


def save_random_model(folder, config, model_class):
    """Saves a random float32 model, and returns it with eager attention, as the oracle.

    Its weights are far larger than transformers' own, under which context would hardly matter.
    """
    model = model_class._from_config(config, dtype=torch.float32, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        normal = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            gain = 1.5 if re.search(r"embed|lm_head|[qk]_proj", name) else 1
            parameter.copy_(gain * normal * parameter.shape[-1] ** -0.5)
        elif name.endswith("weight"):  # a norm's, which starts at 0 or at 1
            parameter.add_(0.2 * normal)
        elif name.endswith("A_log"):  # a recurrent state must last for many tokens
            parameter.copy_(normal - 2)
        elif name.endswith(("sinks", "scale")):
            parameter.copy_(1 + 0.5 * normal)
        else:
            parameter.add_(0.1 * normal)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.add_(0.2 * torch.randn(buffer.shape, generator=generator))
        elif name.endswith("tid2eid"):
            buffer.random_(config.n_routed_experts, generator=generator)
    model.generation_config = GenerationConfig(eos_token_id=0)
    model.save_pretrained(folder)
    return model


def _shrink(config_class, default):
    """Returns the arguments that make a config class tiny. `default` is an instance of it."""
    arguments = {}
    for field in dataclasses.fields(config_class):
        key = field.name
        value = vars(default).get(key)
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[key] = _shrink(type(value), value) | {"model_type": value.model_type}
        elif key in _VALUES and _should_set(field, value):
            arguments[key] = _VALUES[key]
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            # No prompt has the last token, which may stand for an image.
            is_text = key.startswith(("bos", "eos", "pad", "decoder_start"))
            arguments[key] = 0 if is_text else VOCAB_SIZE - 1
    if "kv_lora_rank" in arguments:  # latent attention has a key and a value for every head
        arguments["num_key_value_heads"] = _VALUES["num_attention_heads"]
        if "head_dim" in arguments:
            arguments["head_dim"] = _VALUES["qk_rope_head_dim"]
    if hasattr(default, "_sliding_window_pattern"):
        arguments["sliding_window_pattern"] = _VALUES["sliding_window_pattern"]
    if "mrope_section" in getattr(config_class, "ignore_keys_at_rope_validation", ()):
        arguments["rope_parameters"] = default.rope_parameters | {"mrope_section": [2, 3, 3]}
    return arguments


def _should_set(field, value):
    """Returns false for a key that the class works out, and for a soft cap that it leaves off."""
    if field.default is not None:
        return not isinstance(field.default, list | tuple)
    if field.name == "num_key_value_heads":
        return True
    return value is None and not field.name.endswith("softcapping")
