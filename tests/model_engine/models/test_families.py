"""Variants of the families against transformers. test_conformance.py has each one's usual form."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton import load_config
from baton.messages import TokenizedRequest
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.reference import ReferenceKernels
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import read_spec
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engine_harness import CPU, Harness, load_decoder, oracle_log_probs, random_prompt
from tests.support.models import GEMMA, MIXTRAL, QWEN_MOE, save_tiny_model

BACK_ENDS = {
    "cpu": CpuKernels(torch.float32, threads=1),
    "reference": ReferenceKernels(torch.float32, CPU),
}


def rope_scaling(rope_type, **parameters):
    return {
        "rope_parameters": {
            "rope_type": rope_type,
            "rope_theta": 1000.0,
            "factor": 4.0,
            **parameters,
        }
    }


def yarn(**parameters):
    return rope_scaling("yarn", original_max_position_embeddings=128, **parameters)


VARIANTS = {
    "llama": ("llama", {}),
    "tied embeddings": ("llama", {"tie_word_embeddings": True}),
    "attention biases": ("llama", {"attention_bias": True}),
    "mlp biases": ("llama", {"mlp_bias": True}),
    "no grouped heads": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    "linear scaling": ("llama", rope_scaling("linear")),
    "llama3 scaling": (
        "llama",
        rope_scaling(
            "llama3",
            original_max_position_embeddings=128,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
        ),
    ),
    "yarn": ("llama", yarn()),
    "yarn untruncated": (
        "llama",
        yarn(truncate=False, beta_fast=8.0, beta_slow=2.0, attention_factor=1.3),
    ),
    "yarn with mscale": ("llama", yarn(mscale=1.0, mscale_all_dim=0.5)),
    "dynamic scaling": ("llama", rope_scaling("dynamic")),
    "a GELU gate": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "gemma 3 with capped logits": ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}),
    "phi-3 with partial RoPE": ("phi3", {"partial_rotary_factor": 0.5, "pad_token_id": None}),
    "granite with biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "olmo 2 with biases": ("olmo2", {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": 128, "head_dim": 24}),
    "mistral beyond its window": ("mistral", {"sliding_window": 10}),
    "gemma 3": ("gemma3_text", GEMMA),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": (
        "qwen2",
        {"sliding_window": 17, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", MIXTRAL),
    "mixtral with a window": (
        "mixtral",
        MIXTRAL | {"sliding_window": 10, "num_experts_per_tok": 4},
    ),
    "qwen3 with experts": ("qwen3_moe", QWEN_MOE),
    "qwen3 with experts in some layers": (
        "qwen3_moe",
        QWEN_MOE
        | {
            "norm_topk_prob": False,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
        },
    ),
}


def assert_agrees_with_transformers(folder, kernels, spec=None):
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    requests = [
        TokenizedRequest(random_prompt(length, seed=length), max_tokens=16)
        for length in (1, 23, 100)
    ]
    decoder = load_decoder(folder, torch.float32, kernels, spec)
    completions = Harness(decoder, torch.float32, chunk=40).generate(requests)
    for tokenized, completion in zip(requests, completions, strict=True):
        expected = oracle_log_probs(oracle, tokenized.prompt_token_ids, completion.token_ids)
        assert completion.token_ids == expected.argmax(-1).tolist()
        torch.testing.assert_close(completion.log_probs, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_family_agrees_with_transformers(tmp_path, variant, back_end):
    family, overrides = VARIANTS[variant]
    assert_agrees_with_transformers(
        save_tiny_model(tmp_path, family, **overrides), BACK_ENDS[back_end]
    )


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_sharded_checkpoint_agrees_with_transformers(sharded_folder, back_end):
    assert len(list(sharded_folder.glob("*.safetensors"))) > 2
    assert_agrees_with_transformers(sharded_folder, BACK_ENDS[back_end])


@pytest.mark.parametrize(
    ("family", "saved", "added"),
    [
        ("llama", yarn(), {"original_max_position_embeddings": 16}),
        (
            "llama",
            {},
            {"sliding_window": 10, "layer_types": ["full_attention"] * 2, "is_causal": True},
        ),
        (
            "mistral",
            {"sliding_window": 10},
            {"layer_types": ["full_attention", "sliding_attention"]},
        ),
    ],
)
def test_keys_that_were_added_to_the_config_mean_what_they_do_to_transformers(
    tmp_path, family, saved, added
):
    edit_json(save_tiny_model(tmp_path, family, **saved) / "config.json", **added)
    spec = read_spec(ModelSource(load_config({"model": str(tmp_path)})))
    assert_agrees_with_transformers(tmp_path, BACK_ENDS["cpu"], spec)


@pytest.mark.parametrize("removed", [None, "model.embed_tokens.weight"])
def test_a_tied_config_beside_a_head_of_its_own(llama_folder, tmp_path, removed):
    shutil.copytree(llama_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    edit_tensors(tmp_path, {removed: None})
    assert_agrees_with_transformers(tmp_path, BACK_ENDS["cpu"])


def test_a_stored_copy_of_tied_embeddings_is_not_loaded_again(llama_folder, tmp_path):
    shutil.copytree(llama_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    edit_tensors(
        tmp_path,
        {"lm_head.weight": load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]},
    )
    loaded = {name for name, _, _ in load_decoder(tmp_path, torch.float32).checksums}
    assert loaded & {"model.embed_tokens.weight", "lm_head.weight"} == {"model.embed_tokens.weight"}
