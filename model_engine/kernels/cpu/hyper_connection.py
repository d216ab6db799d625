"""`CpuHyperConnections`, the CPU's back end for hyper-connections, and its two row-wise kernels.

`kernels/hyper_connection_backend.py` specifies them. A row of coefficients has pre, post and comb.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from model_engine.kernels.cpu.activations import sigmoid
from model_engine.kernels.cpu.jit import FloatPtr, jit_helper, jit_inlined
from model_engine.kernels.cpu.jobs import Job
from model_engine.kernels.cpu.launcher import Launcher, address_of, new_activation
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.rowwise import claim_rows
from model_engine.kernels.cpu.vectors import (
    LOG2_E,
    exp2,
    fma,
    lane_sum,
    load,
    load_up_to,
    splat,
    store,
    store_up_to,
)
from model_engine.kernels.hyper_connection_backend import StreamWeights

_COEFFICIENTS_WIDTH = 2 * LANES  # pre and post fit one vector, and so does comb


class CpuHyperConnections:
    """Hyper-connections on the CPU."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def collapse(self, streams: Tensor, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        weights.check_shapes(streams)
        hidden_size = streams.shape[1] // weights.num_streams
        out = new_activation(len(streams), hidden_size)
        coefficients = new_activation(len(streams), _COEFFICIENTS_WIDTH)
        args = CollapseArgs(
            num_rows=len(streams),
            streams=address_of(streams),
            projection=address_of(weights.projection),
            scales=address_of(weights.scales),
            bias=address_of(weights.bias),
            coefficients=address_of(coefficients),
            out=address_of(out),
            num_streams=weights.num_streams,
            hidden_size=hidden_size,
            num_logits=len(weights.projection),
            norm_epsilon=weights.norm_epsilon,
            epsilon=weights.epsilon,
            sinkhorn_iterations=weights.sinkhorn_iterations,
        )
        self._launcher.submit_rowwise(_collapse, args)
        return out, coefficients

    def expand(self, output: Tensor, streams: Tensor, coefficients: Tensor) -> Tensor:
        out = new_activation(*streams.shape)
        args = ExpandArgs(
            num_rows=len(streams),
            block_output=address_of(output),
            streams=address_of(streams),
            coefficients=address_of(coefficients),
            out=address_of(out),
            num_streams=streams.shape[1] // output.shape[1],
            hidden_size=output.shape[1],
        )
        self._launcher.submit_rowwise(_expand, args)
        return out


class CollapseArgs(NamedTuple):
    """The arguments of the `_collapse` kernel."""

    num_rows: int
    streams: FloatPtr
    projection: FloatPtr
    scales: FloatPtr
    bias: FloatPtr
    coefficients: FloatPtr
    out: FloatPtr
    num_streams: int
    hidden_size: int
    num_logits: int
    norm_epsilon: float
    epsilon: float
    sinkhorn_iterations: int


def _collapse(args_ptr: Any, job: Job) -> None:
    args = args_ptr[0]
    hidden_size = args.hidden_size
    width = args.num_streams * hidden_size
    rows = claim_rows(job, args.num_rows)
    # Four rows of the projection stay in the L2 cache while all the job's rows use them.
    for first_logit in range(0, args.num_logits, 4):
        for row in rows:
            coefficients = args.coefficients + row * _COEFFICIENTS_WIDTH
            _project(args, args.streams + row * width, first_logit, coefficients)
    for row in rows:
        coefficients = args.coefficients + row * _COEFFICIENTS_WIDTH
        _compute_coefficients(args, coefficients)
        for column in range(0, hidden_size, LANES):
            count = hidden_size - column
            total = splat(0)
            for stream in range(args.num_streams):
                source = args.streams + (row * width + stream * hidden_size + column)
                total = fma(load_up_to(source, count), coefficients[stream], total)
            store_up_to(args.out + (row * hidden_size + column), count, total)


@jit_inlined
def _project(args: CollapseArgs, streams: FloatPtr, first: int, logits: FloatPtr) -> None:
    """Writes one row's four logits from `first` on, or as many as there are."""
    width = args.num_streams * args.hidden_size
    last = args.num_logits - 1
    weights_0 = args.projection + first * width
    weights_1 = args.projection + min(first + 1, last) * width
    weights_2 = args.projection + min(first + 2, last) * width
    weights_3 = args.projection + min(first + 3, last) * width
    squares = sums_0 = sums_1 = sums_2 = sums_3 = splat(0)
    tail_start = width // LANES * LANES
    for column in range(0, tail_start, LANES):
        values = load(streams + column)
        squares = fma(values, values, squares)
        sums_0 = fma(values, load(weights_0 + column), sums_0)
        sums_1 = fma(values, load(weights_1 + column), sums_1)
        sums_2 = fma(values, load(weights_2 + column), sums_2)
        sums_3 = fma(values, load(weights_3 + column), sums_3)
    tail = load_up_to(streams + tail_start, width - tail_start)
    norm_scale = 1 / np.sqrt(lane_sum(fma(tail, tail, squares)) / width + args.norm_epsilon)
    all_sums = sums_0, sums_1, sums_2, sums_3
    for logit in range(first, min(first + 4, args.num_logits)):
        tail_weights = load_up_to(
            args.projection + (logit * width + tail_start), width - tail_start
        )
        product = lane_sum(fma(tail, tail_weights, all_sums[logit - first]))
        logits[logit] = product * norm_scale * args.scales[logit] + args.bias[logit]


@jit_inlined
def _compute_coefficients(args: CollapseArgs, logits: FloatPtr) -> None:
    """Turns one row's logits into its coefficients, in place."""
    count = args.num_streams
    epsilon = np.float32(args.epsilon)
    num_gates = min(2 * count, args.num_logits)
    store_up_to(logits, num_gates, sigmoid(load(logits)))
    for index in range(num_gates):
        logits[index] = logits[index] + epsilon if index < count else 2 * logits[index]
    if args.num_logits == count:
        return
    comb = logits + 2 * count
    for first in range(0, count * count, count):
        highest = comb[first]
        for index in range(first, first + count):
            highest = max(highest, comb[index])
        shifted = load_up_to(comb + first, count) - highest
        store_up_to(comb + first, count, exp2(shifted * LOG2_E))
    _normalize(comb, count, count, 1, np.float32(0))
    store(comb, load(comb) + epsilon)
    for step in range(max(2 * args.sinkhorn_iterations - 1, 1)):
        line_stride = count if step % 2 else 1
        _normalize(comb, count, line_stride, count + 1 - line_stride, epsilon)


@jit_helper
def _normalize(
    matrix: FloatPtr, size: int, line_stride: int, entry_stride: int, epsilon: np.float32
) -> None:
    """Divides each row, or each column, of a square matrix by its sum plus `epsilon`."""
    for index in range(size):
        line = matrix + index * line_stride
        total = epsilon
        for entry in range(size):
            total += line[entry * entry_stride]
        for entry in range(size):
            line[entry * entry_stride] /= total


class ExpandArgs(NamedTuple):
    """The arguments of the `_expand` kernel."""

    num_rows: int
    block_output: FloatPtr
    streams: FloatPtr
    coefficients: FloatPtr
    out: FloatPtr
    num_streams: int
    hidden_size: int


def _expand(args_ptr: Any, job: Job) -> None:
    num_rows, block_output, streams, coefficients, out, num_streams, hidden_size = args_ptr[0]
    for row in claim_rows(job, num_rows):
        post = coefficients + (row * _COEFFICIENTS_WIDTH + num_streams)
        comb = post + num_streams
        for target in range(num_streams):
            for column in range(0, hidden_size, LANES):
                count = hidden_size - column
                start = row * num_streams * hidden_size + column
                total = (
                    load_up_to(block_output + (row * hidden_size + column), count) * post[target]
                )
                for source in range(num_streams):
                    values = load_up_to(streams + (start + source * hidden_size), count)
                    total = fma(values, comb[source * num_streams + target], total)
                store_up_to(out + (start + target * hidden_size), count, total)
