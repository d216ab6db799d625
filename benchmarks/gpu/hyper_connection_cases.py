"""The benchmark rows that time hyper-connections, at DeepSeek V4 Flash's shape."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.kernel_cases import DTYPE, is_near
from benchmarks.gpu.limits import device_seconds
from benchmarks.gpu.workloads import BenchmarkSize
from model_engine.kernels.cuda.hyper_connection import CudaHyperConnections
from model_engine.kernels.hyper_connection_backend import HyperConnectionBackend, StreamWeights
from model_engine.kernels.reference_hyper_connection import ReferenceHyperConnections
from model_engine.runner.hyper_connection_self_check import build_random_stream_weights

_GPU = torch.device("cuda", 0)
_NUM_STREAMS = 4


def measure_hyper_connections(size: BenchmarkSize) -> Iterator[Figure]:
    """Times one block's collapse and expansion, beside the same arithmetic in plain PyTorch."""
    hidden_size = size.spec.hidden_size
    weights = build_random_stream_weights(_NUM_STREAMS, hidden_size, _GPU)
    for rows in (size.lone_decode.batch, size.batched_decode.batch, size.prefill.prompt_tokens):
        measure = f"A hyper-connection, {rows:,} rows"
        streams = torch.randn(rows, _NUM_STREAMS * hidden_size, dtype=DTYPE, device=_GPU)
        ours = partial(_collapse_and_expand, CudaHyperConnections(), streams, weights)
        theirs = partial(_collapse_and_expand, ReferenceHyperConnections(), streams, weights)
        if not is_near(ours(), theirs()):
            raise RuntimeError(f"{measure}: the result differs from that of PyTorch")
        seconds = device_seconds(ours)
        yield Figure(measure, 1e6 * seconds, "µs")
        yield Figure(measure, device_seconds(theirs) / seconds, "times as fast as PyTorch")


def _collapse_and_expand(
    backend: HyperConnectionBackend, streams: Tensor, weights: StreamWeights
) -> Tensor:
    collapsed, coefficients = backend.collapse(streams, weights)
    return backend.expand(collapsed, streams, coefficients)
