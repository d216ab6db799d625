"""A GPU's start-up checks fit every kind of cache. They run here on the CPU's kernels."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.model_specs import build_decoder
from model_engine.checkpoint.files import random_weights
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.models.dry_run import dry_run
from model_engine.models.resolve import build_model_spec
from model_engine.runner.cuda_self_check import count_probe_blocks, require_batch_invariance
from model_engine.runner.model_runner import ModelRunner
from model_engine.runner.self_check_specs import list_one_layer_specs
from tests.support.tiny_configs import WINDOW, make_tiny_config

pytestmark = pytest.mark.slow


def make_spec(model_type):
    return build_model_spec(make_tiny_config(model_type), "baton")


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gpt_oss", {("gpt_oss", 16, WINDOW)}),
        ("gemma4_text", {("llama", 16, WINDOW), ("llama", 32, None)}),
        ("nemotron_h", {("llama", 16, None)}),
        ("deepseek_v3", {("llama", 64, None)}),
    ],
)
def test_each_shape_of_kv_gets_a_model_of_one_layer(model_type, expected):
    found = set()
    for spec in list_one_layer_specs(make_spec(model_type)):
        dry_run(spec)
        (layer,) = spec.cache.layers
        found.add((spec.model_type, layer.head_dim, layer.window and layer.window.size))
    assert found == expected


@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v4"])
def test_invariant_kernels_pass_the_probe_with_states_and_compressed_caches(model_type):
    spec = replace(make_spec(model_type), max_positions=43)
    kernels = CpuKernels(torch.float32, threads=1)
    # The probe expects a GPU's order within a KV block, which a CPU has only for single tokens.
    layout = KvLayout(spec, torch.float32, spec.cache.block_size_step)
    kv = KvTensors(layout, count_probe_blocks(layout), kernels.device)
    runner = ModelRunner(build_decoder(spec, random_weights, kernels), kv)
    compute_logits = runner.compute_logits

    def compute_finite_logits(plan):
        logits = compute_logits(plan)
        assert logits.isfinite().all()  # logits of NaN would have the same bits too
        return logits

    runner.compute_logits = compute_finite_logits
    require_batch_invariance(runner, max_num_tokens=20, max_logit_rows=2)
