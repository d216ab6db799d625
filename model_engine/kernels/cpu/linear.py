"""Activations times a packed weight."""

import numpy as np
from numba import prange

from model_engine.kernels.cpu.jit import helper, kernel
from model_engine.kernels.cpu.scalars import next_ticket
from model_engine.kernels.cpu.tile import LANES, MAX_ROWS, MAX_VECTORS, multiply

_ROWS_PER_JOB = 8 * MAX_ROWS  # their activations stay in the L2 cache while the weights stream past
_PANELS_PER_JOB = MAX_VECTORS
_PREFETCH_BYTES = 1024


@kernel
def linear(
    x: np.ndarray, panels: np.ndarray, bias: np.ndarray, residual: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`panels` is [outputs / LANES, inputs, LANES]. `bias` and `residual` are empty where there is none."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _run_jobs(x, panels, bias, residual, out, counter)


@helper
def _run_jobs(
    x: np.ndarray, panels: np.ndarray, bias: np.ndarray, residual: np.ndarray, out: np.ndarray, counter: np.ndarray
) -> None:
    num_rows, depth = x.shape
    num_panels, width = len(panels), out.shape[1]
    jobs_across = -(-num_panels // _PANELS_PER_JOB)
    num_jobs = -(-num_rows // _ROWS_PER_JOB) * jobs_across
    flat_x, flat_panels, flat_out = x.reshape(-1), panels.reshape(-1), out.reshape(-1)
    while True:  # Numba cannot type an assignment expression here
        job = next_ticket(counter)
        if job >= num_jobs:
            return
        row, panel = job // jobs_across * _ROWS_PER_JOB, job % jobs_across * _PANELS_PER_JOB
        rows, vectors = min(_ROWS_PER_JOB, num_rows - row), min(_PANELS_PER_JOB, num_panels - panel)
        first, last = panel * LANES, (panel + vectors) * LANES
        weights = (flat_panels, first * depth, LANES, depth * LANES)
        inputs, outputs = (flat_x, row * depth, depth), (flat_out, row * width + first, width)
        multiply(inputs, weights, outputs, rows, vectors, depth, False, _PREFETCH_BYTES // panels.itemsize)
        if bias.size or residual.size:
            for index in range(row, row + rows):
                _add(out[index, first:last], bias[first:last])
                if residual.size:
                    _add(out[index, first:last], residual[index, first:last])


@helper
def _add(target: np.ndarray, addend: np.ndarray) -> None:
    for index in range(len(addend)):
        target[index] += addend[index]
