"""A CPU decode step of a mixture of experts, against that of a dense model with as many active weights."""

import argparse
import random
import time
from dataclasses import replace
from statistics import median

import psutil
import torch

from baton.messages import SamplingParams
from benchmarks.contenders import add_repeats
from benchmarks.gpu.workloads import MIXTRAL_8X7B, QWEN3_30B_A3B, dense_twin
from benchmarks.tables import median_and_range, print_header, print_row
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.loader.checkpoint import random_weights
from model_engine.models.decoder import Decoder
from model_engine.runner.model_runner import ModelRunner
from model_engine.step_plan import Chunk, SamplingMetadata, StepPlan

# A few layers fit in memory, and a small vocabulary keeps the head from hiding the difference.
_MODELS = {
    "Qwen3-30B-A3B, 4 layers": replace(QWEN3_30B_A3B, num_layers=4, vocab_size=4096),
    "Mixtral-8x7B, 1 layer": replace(MIXTRAL_8X7B, num_layers=1, vocab_size=4096),
}
_BATCHES = (1, 4, 16)
_CONTEXT = 128
_BLOCK_SIZE = 16
_STEPS = 8
_BLOCKS_EACH = _CONTEXT // _BLOCK_SIZE


def new_runner(spec: ModelSpec, kernels: CpuKernels) -> ModelRunner:
    kv = KvTensors(
        KvLayout(spec, torch.bfloat16, _BLOCK_SIZE), max(_BATCHES) * _BLOCKS_EACH, kernels.device
    )
    for _, blocks in kv.layers:
        blocks.normal_()
    return ModelRunner(Decoder(spec, random_weights, kernels), kv)


def step_seconds(runner: ModelRunner, batch: int, rng: random.Random) -> float:
    """Every step has other tokens, and so other experts."""
    draw = SamplingMetadata(SamplingParams())
    seconds = []
    tables = [[list(range(row * _BLOCKS_EACH, (row + 1) * _BLOCKS_EACH))] for row in range(batch)]
    for _ in range(_STEPS):
        chunks = [
            Chunk([rng.randrange(runner.model.spec.vocab_size)], _CONTEXT - 1, each, draw)
            for each in tables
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
        runners = [new_runner(each, kernels) for each in (spec, dense_twin(spec))]
        for batch in _BATCHES:
            rounds = [
                [1000 * step_seconds(runner, batch, rng) for runner in runners]
                for _ in range(1 + repeats)
            ][1:]
            ratios = median_and_range([experts / dense for experts, dense in rounds], 2)
            read = spec.layer_parameters(batch) / dense_twin(spec).layer_parameters()
            print_row(
                name,
                str(batch),
                *map(median_and_range, zip(*rounds, strict=True)),
                ratios,
                f"{read:.1f}",
            )


if __name__ == "__main__":
    main()
