"""Reading windows and checkpoints: what is refused, and dummy weights."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from baton.errors import ConfigError
from baton.messages import SlidingWindow, TokenizedRequest
from benchmarks.model_specs import build_decoder, change_spec
from model_engine.checkpoint.files import random_weights
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.models.resolve import build_model_spec
from tests.support.engine_harness import Harness, load_decoder, random_prompt, read_spec
from tests.support.paths import ROOT

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "copy")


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
    spec = build_model_spec(config)
    assert (list(spec.cache.windows), spec.max_positions) == (windows, max_positions)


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
            spec=change_spec(read_spec(llama_folder), intermediate_size=96),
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
            sharded_folder,
            torch.bfloat16,
            spec=change_spec(read_spec(sharded_folder), num_layers=3),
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
        decoder = build_decoder(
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
        "from model_engine.checkpoint.files import random_weights; "
        f"print(random_weights('{UP_PROJ}', (2, 3)).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    assert (
        json.loads(printed)
        == random_weights(UP_PROJ, (2, 3)).tolist()
        != random_weights("another", (2, 3)).tolist()
    )
