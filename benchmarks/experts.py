"""Measures a CPU decode step of a mixture-of-experts (MoE) model, against a dense model's.

The dense model has as many weights as the MoE model uses for one token. Both have random weights.
"""

import argparse
import random
import time
from statistics import median

import psutil
import torch

from baton.messages import SamplingParams
from benchmarks.contenders import add_repeats
from benchmarks.gpu.workloads import MIXTRAL_8X7B, QWEN3_30B_A3B, dense_twin
from benchmarks.model_specs import build_decoder, change_spec
from benchmarks.tables import median_and_range, print_header, print_row
from model_engine.checkpoint.files import random_weights
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.runner.model_runner import ModelRunner
from model_engine.step_plan import Chunk, SamplingMetadata, StepPlan

# A few layers fit in memory, and a small vocabulary keeps the head from hiding the difference.
_MODELS = {
    "Qwen3-30B-A3B, 4 layers": change_spec(QWEN3_30B_A3B, num_layers=4, vocab_size=4096),
    "Mixtral-8x7B, 1 layer": change_spec(MIXTRAL_8X7B, num_layers=1, vocab_size=4096),
}
_BATCH_SIZES = (1, 4, 16)
_CONTEXT_TOKENS = 128
_BLOCK_SIZE = 16
_NUM_STEPS = 8
_BLOCKS_PER_SEQUENCE = _CONTEXT_TOKENS // _BLOCK_SIZE


def build_runner(spec: ModelSpec, kernels: CpuKernels) -> ModelRunner:
    """Builds a runner with random weights, and random KV for the largest batch."""
    num_blocks = max(_BATCH_SIZES) * _BLOCKS_PER_SEQUENCE
    kv = KvTensors(KvLayout(spec, torch.bfloat16, _BLOCK_SIZE), num_blocks, kernels.device)
    for _, blocks in kv.layers:
        blocks.normal_()
    return ModelRunner(build_decoder(spec, random_weights, kernels), kv)


def time_step(runner: ModelRunner, batch_size: int, rng: random.Random) -> float:
    """Returns a decode step's median seconds. Each step has new tokens, and so other experts."""
    sampling_metadata = SamplingMetadata(SamplingParams())
    seconds = []
    block_tables = [
        [list(range(row * _BLOCKS_PER_SEQUENCE, (row + 1) * _BLOCKS_PER_SEQUENCE))]
        for row in range(batch_size)
    ]
    vocab_size = runner.model.spec.vocab_size
    for _ in range(_NUM_STEPS):
        chunks = [
            Chunk([rng.randrange(vocab_size)], _CONTEXT_TOKENS - 1, tables, sampling_metadata)
            for tables in block_tables
        ]
        began = time.perf_counter()
        runner.run(StepPlan(chunks))
        seconds.append(time.perf_counter() - began)
    return median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    add_repeats(parser)
    repeats = parser.parse_args().repeats
    rng = random.Random(0)
    print_header("Shape", "Batch", "Experts, ms", "Dense, ms", "Ratio", "Ratio of the weights read")
    for name, spec in _MODELS.items():
        kernels = CpuKernels(torch.bfloat16, psutil.cpu_count() or 1)
        runners = [build_runner(spec, kernels), build_runner(dense_twin(spec), kernels)]
        for batch_size in _BATCH_SIZES:
            _warm_up, *rounds = [
                [1000 * time_step(runner, batch_size, rng) for runner in runners]
                for _ in range(1 + repeats)
            ]
            ratios = median_and_range([experts / dense for experts, dense in rounds], 2)
            read_ratio = (
                spec.count_layer_parameters(batch_size) / dense_twin(spec).count_layer_parameters()
            )
            experts_ms, dense_ms = map(median_and_range, zip(*rounds, strict=True))
            print_row(name, str(batch_size), experts_ms, dense_ms, ratios, f"{read_ratio:.1f}")


if __name__ == "__main__":
    main()
