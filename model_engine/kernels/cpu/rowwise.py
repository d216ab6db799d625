"""Kernels that treat each row alone."""

import numpy as np
from numba import prange

from model_engine.kernels.cpu.jit import kernel, reduction
from model_engine.kernels.cpu.scalars import exp


@kernel
def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    width = x.shape[1]
    for row in prange(len(x)):
        source, target = x[row], out[row]
        scale = np.float32(1 / np.sqrt(_sum_of_squares(source) / width + epsilon))
        for index in range(width):
            target[index] = source[index] * scale * weight[index]


@kernel
def silu_gate(x: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for row in prange(len(x)):
        gate, up, target = x[row, :width], x[row, width:], out[row]
        for index in range(width):
            target[index] = gate[index] / (np.float32(1) + exp(-gate[index])) * up[index]


@kernel
def rotate(qkv: np.ndarray, num_heads: int, cos_sin: np.ndarray) -> None:
    half = cos_sin.shape[2]
    for row in prange(len(qkv)):
        cos, sin = cos_sin[row, 0], cos_sin[row, 1]
        for head in range(num_heads):
            low, high = qkv[row, head, :half], qkv[row, head, half:]
            for index in range(half):
                x, y = low[index], high[index]
                low[index] = x * cos[index] - y * sin[index]
                high[index] = y * cos[index] + x * sin[index]


@reduction
def _sum_of_squares(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total
