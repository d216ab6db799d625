"""The benchmark rows that time recurrent layers, at released models' shapes."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.kernel_cases import DTYPE, is_near
from benchmarks.gpu.limits import device_seconds
from benchmarks.gpu.workloads import TINY, BenchmarkSize
from benchmarks.recurrent_layers import RELEASED_LAYERS, RecurrentCase
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.interface import as_kernels

_GPU = torch.device("cuda", 0)


def measure_recurrent(size: BenchmarkSize) -> Iterator[Figure]:
    """Times a gated delta net and Mamba 2: decode against memory, and prefill beside transformers.

    transformers runs the chunked scans of flash-linear-attention and mamba-ssm if those are
    installed, and otherwise its own in PyTorch.
    """
    kernels = as_kernels(CudaKernels(DTYPE, _GPU, deterministic=True))
    for model in ("Qwen3-Next", "Nemotron-H 8B"):
        shape = RELEASED_LAYERS[model]
        if size == TINY:
            shape = shape._replace(spec=replace(shape.spec, num_key_heads=1, values_per_key=2))
        for workload in size.step_workloads:
            measure = f"A recurrent layer of {model}, {workload.name}"
            length = 1 if workload.decodes else workload.prompt_tokens
            case = RecurrentCase(shape, kernels, workload.batch, length)
            ours = case.operation(start=workload.prompt_tokens if workload.decodes else 0)
            seconds = device_seconds(ours)
            yield Figure(measure, 1e6 * seconds, "µs")
            if workload.decodes:
                yield Figure(measure, 2 * case.states.nbytes / seconds / 1e9, "GB/s of state")
                continue
            if not is_near(ours(), case.scan_with_transformers()):
                raise RuntimeError(f"{measure}: the result differs from that of transformers")
            their_seconds = device_seconds(case.scan_with_transformers)
            yield Figure(measure, their_seconds / seconds, "times as fast as transformers")
