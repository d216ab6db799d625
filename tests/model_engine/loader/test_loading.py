"""Reading configs and checkpoints: what is refused, and dummy weights."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from baton.errors import ConfigError
from baton.messages import SlidingWindow, TokenizedRequest
from model_engine.config.model_spec import parse_decoder_config
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.loader.checkpoint import random_weights
from model_engine.models.decoder import Decoder
from model_engine.models.registry import build_model_spec, require_supported
from tests.support.engine_harness import Harness, load_decoder, random_prompt, read_spec
from tests.support.paths import ROOT

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "mamba", "architectures": None}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        (
            {"model_type": "qwen2_vl", "architectures": None, "text_config": {"is_causal": False}},
            "is_causal",
        ),
    ],
)
def test_unsupported_model_is_refused_by_name(llama_folder, change, named):
    raw_config = json.loads((llama_folder / "config.json").read_text())
    require_supported(raw_config)
    with pytest.raises(ConfigError, match=named):
        require_supported(raw_config | change)


@pytest.mark.parametrize(
    ("rotary", "named"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_unsupported_rotary_is_refused_by_name(rotary, named):
    config = AutoConfig.for_model(
        "llama", rope_parameters={"rope_type": "default", "rope_theta": 1e4} | rotary
    )
    with pytest.raises(ConfigError, match=named):
        parse_decoder_config(config)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        (
            "llama",
            {"layer_types": ["sliding_attention"] * 32, "sliding_window": 8},
            "layer_types has sliding_attention",
        ),
        (
            "mixtral",
            {"layer_types": ["full_attention"] * 32, "sliding_window": 8},
            "layer_types has full_attention",
        ),
        ("qwen3", {"layer_types": ["chunked_attention"] * 32}, "layer_types has chunked_attention"),
        ("t5", {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu"}, "dense_act_fn gelu "),
        ("t5", {"is_causal": False}, "is_causal"),
        ("bert", {"is_causal": True}, "is_causal"),
    ],
)
def test_unsupported_layers_are_refused_by_name(family, settings, named):
    with pytest.raises(ConfigError, match=named):
        build_model_spec(AutoConfig.for_model(family, **settings))


@pytest.mark.parametrize(
    ("family", "settings", "windows", "max_positions"),
    [
        ("mistral", {"sliding_window": 64}, [SlidingWindow(64)], 512),
        ("mistral", {"sliding_window": 512}, [None], 512),
        ("mistral", {"sliding_window": None}, [None], 512),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": False}, [None], 512),
        (
            "qwen2",
            {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1},
            [None, SlidingWindow(64)],
            512,
        ),
        (
            "qwen3",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 512,
                }
            },
            [None],
            2048,
        ),
    ],
)
def test_windows_and_the_length_limit_follow_the_config(family, settings, windows, max_positions):
    config = AutoConfig.for_model(family, max_position_embeddings=512, **settings)
    spec = parse_decoder_config(config)
    assert (spec.windows, spec.max_positions) == (windows, max_positions)


def test_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[UP_PROJ]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=UP_PROJ):
        load_decoder(folder, torch.bfloat16)


def test_misshapen_tensor_is_named_with_both_shapes(llama_folder):
    with pytest.raises(ConfigError, match=r"gate_proj.weight.*\(112, 64\).*\(96, 64\)"):
        load_decoder(
            llama_folder,
            torch.bfloat16,
            spec=replace(read_spec(llama_folder), intermediate_size=96),
        )


def test_truncated_or_absent_checkpoint_is_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match="cannot read"):
        load_decoder(folder, torch.bfloat16)
    path.unlink()
    with pytest.raises(ConfigError, match=r"neither model\.safetensors"):
        load_decoder(folder, torch.bfloat16)


def test_broken_shards_are_refused(sharded_folder):
    index = sharded_folder / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    with pytest.raises(ConfigError, match=r"no tensor model\.layers\.2"):
        load_decoder(
            sharded_folder, torch.bfloat16, spec=replace(read_spec(sharded_folder), num_layers=3)
        )
    (sharded_folder / shards[UP_PROJ]).unlink()
    with pytest.raises(ConfigError, match=shards[UP_PROJ]):
        load_decoder(sharded_folder, torch.bfloat16)
    index.write_text("{")
    with pytest.raises(ConfigError, match="not a safetensors index"):
        load_decoder(sharded_folder, torch.bfloat16)


def test_dummy_weights_give_the_same_output_on_every_load(llama_folder):
    def generate(global_seed):
        torch.manual_seed(global_seed)
        decoder = Decoder(
            read_spec(llama_folder), random_weights, CpuKernels(torch.bfloat16, threads=1)
        )
        return Harness(decoder).generate([TokenizedRequest(random_prompt(20), max_tokens=12)])[0]

    first = generate(1)
    second = generate(2)
    assert torch.equal(first.log_probs, second.log_probs)
    assert len(set(first.token_ids)) > 1


@pytest.mark.slow
def test_dummy_weights_are_the_same_in_another_process():
    script = (
        "from model_engine.loader.checkpoint import random_weights; "
        f"print(random_weights('{UP_PROJ}', (2, 3)).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    assert (
        json.loads(printed)
        == random_weights(UP_PROJ, (2, 3)).tolist()
        != random_weights("another", (2, 3)).tolist()
    )
