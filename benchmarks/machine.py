"""The two sides of a roofline: this machine's peak bandwidth and FLOP/s, and a model's needs."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from model_engine.config.model_spec import ModelSpec

READ_BYTES = 1 << 29  # far beyond the caches, so that memory is what is timed
MATRIX_SIZE = 2048
NUM_ATTEMPTS = 4


def measure_read_bytes_per_s() -> float:
    """Measures the memory bandwidth of all cores together.

    It takes the fastest of several ways to read a buffer, since the winner depends on the machine.
    """
    buffer = np.ones(READ_BYTES // 4, np.float32)
    if hasattr(os, "sched_getaffinity"):
        num_cores = len(os.sched_getaffinity(0))
    else:
        num_cores = os.cpu_count() or 1
    with ThreadPoolExecutor(num_cores) as pool:
        parts = np.array_split(buffer.view(np.uint32), num_cores)
        seconds = [_shortest_time(lambda: list(pool.map(np.max, parts)))]
    for width in (1024, 4096):
        seconds.append(
            _shortest_time(np.matmul, buffer.reshape(-1, width), np.ones(width, np.float32))
        )
    return READ_BYTES / min(seconds)


def measure_matmul_flops_per_s() -> float:
    """Measures numpy's BLAS in float32. Bfloat16 dot-product instructions can be far faster."""
    matrix = np.ones((MATRIX_SIZE, MATRIX_SIZE), np.float32)
    return 2 * MATRIX_SIZE**3 / _shortest_time(np.matmul, matrix, matrix.copy())


def decode_bytes(spec: ModelSpec, context_tokens: float, bytes_per_number: int) -> float:
    """Returns the bytes that a decode step must read.

    These are every matrix but the input embeddings, and the KV of `context_tokens`, which is the
    total over the step's sequences.
    """
    kv = int(spec.cache.bytes_per_token(1)) * context_tokens
    return bytes_per_number * (_layer_parameters(spec) + spec.vocab_size * spec.hidden_size + kv)


def prefill_flops_per_token(spec: ModelSpec, prompt_tokens: int) -> float:
    """Returns the FLOPs a prompt token for the layers' matmuls and causal attention.

    Logits are computed for one token only, and so are left out.
    """
    attention = 2 * spec.num_layers * spec.num_heads * spec.head_dim * (prompt_tokens + 1) / 2
    return 2 * (_layer_parameters(spec) + attention)


def _layer_parameters(spec: ModelSpec) -> int:
    """Returns how many parameters one token uses, outside the embeddings and the LM head."""
    return spec.count_layer_parameters(rows=1)


def _shortest_time(work: Callable[..., object], *arguments: object) -> float:
    seconds = []
    for _ in range(NUM_ATTEMPTS):
        started_at = time.perf_counter()
        work(*arguments)
        seconds.append(time.perf_counter() - started_at)
    return min(seconds)
