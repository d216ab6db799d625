"""Kernels that compute each row on its own: norms, sums, products, embedding lookup and copies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from model_engine.kernels.cpu.activations import apply_gate
from model_engine.kernels.cpu.attention_metadata import StepSize
from model_engine.kernels.cpu.dtypes import widen
from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, StoredPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import SlicePtr
from model_engine.kernels.cpu.vectors import (
    fma,
    keep_first,
    lane_sum,
    load_up_to,
    splat,
    store_up_to,
)
from model_engine.kernels.interface import INPUTS_EMBEDS_ID

_MAX_JOBS = 16


def make_rowwise_call(
    kernel: Any, args: Any, stored_dtype: torch.dtype | None = None
) -> KernelCall:
    """Returns a call that splits `args.num_rows` rows into the jobs that `claim_rows` expects."""
    return KernelCall(kernel, args, min(args.num_rows, _MAX_JOBS), stored_dtype=stored_dtype)


def make_rowwise_operation(
    kernel: Any, args: Any, stored_dtype: torch.dtype | None = None
) -> Callable[[StepSize], KernelCall]:
    """Returns a function that makes the call for a step of any size.

    The step's number of rows replaces `num_rows`, which must be the first field of `args`.
    """
    args_class = type(args)
    other_args = args[1:]

    def operation(step_size: StepSize) -> KernelCall:
        return make_rowwise_call(kernel, args_class(step_size.num_rows, *other_args), stored_dtype)

    return operation


@jit_helper
def claim_rows(job: Job, num_rows: int) -> range:
    """Claims the job and returns its rows, or no rows if another thread has claimed it.

    These jobs are short, so they claim before they compute, and can then work in place.
    """
    num_jobs = min(num_rows, _MAX_JOBS)
    first = job.number * num_rows // num_jobs
    end = (job.number + 1) * num_rows // num_jobs if claim(job) else first
    return range(first, end)


class RmsNormArgs(NamedTuple):
    """The arguments of the `rms_norm` kernel."""

    num_rows: int
    x: FloatPtr
    weight: FloatPtr
    residual: FloatPtr
    has_residual: int
    out: FloatPtr
    width: int
    group_size: int  # how many elements are normalised together
    weight_size: int  # a multiple of `group_size`, after which the weight repeats
    epsilon: float


def rms_norm(args_ptr: Any, job: Job) -> None:
    num_rows, x, weights, residual, has_residual, out, width, size, weight_size, epsilon = args_ptr[
        0
    ]
    for row in claim_rows(job, num_rows):
        for column in range(0, width, size):
            start = row * width + column
            weight = weights + column % weight_size
            rms_norm_row(
                x + start, weight, residual + start, has_residual, out + start, size, epsilon
            )


@jit_helper
def rms_norm_row(
    x: FloatPtr,
    weight: FloatPtr,
    residual: FloatPtr,
    has_residual: int,
    out: FloatPtr,
    width: int,
    epsilon: float,
) -> None:
    """Writes the RMS norm of one row, plus any residual, to `out`, which may be `x`."""
    squares = splat(0)
    for column in range(0, width, LANES):
        values = load_up_to(x + column, width - column)
        squares = fma(values, values, squares)
    scale = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
    for column in range(0, width, LANES):
        count = width - column
        normed = load_up_to(x + column, count) * scale * load_up_to(weight + column, count)
        if has_residual:
            normed = normed + load_up_to(residual + column, count)
        store_up_to(out + column, count, normed)


class LayerNormArgs(NamedTuple):
    """The arguments of the `layer_norm` kernel."""

    num_rows: int
    x: FloatPtr
    weight: FloatPtr
    bias: FloatPtr
    out: FloatPtr
    width: int
    epsilon: float


def layer_norm(args_ptr: Any, job: Job) -> None:
    num_rows, x, weight, bias, out, width, epsilon = args_ptr[0]
    for row in claim_rows(job, num_rows):
        source = x + row * width
        target = out + row * width
        sums = splat(0)
        squares = splat(0)
        for column in range(0, width, LANES):
            sums = sums + load_up_to(source + column, width - column)
        mean = lane_sum(sums) / width
        for column in range(0, width, LANES):
            count = width - column
            centered = keep_first(load_up_to(source + column, count) - mean, count, 0)
            squares = fma(centered, centered, squares)
        scale = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
        for column in range(0, width, LANES):
            count = width - column
            normed = (load_up_to(source + column, count) - mean) * scale
            weights = load_up_to(weight + column, count)
            biases = load_up_to(bias + column, count)
            store_up_to(target + column, count, fma(normed, weights, biases))


class AddArgs(NamedTuple):
    """The arguments of the `add` kernel."""

    num_rows: int
    x: FloatPtr
    y: FloatPtr
    out: FloatPtr
    width: int
    y_scale: float


def add(args_ptr: Any, job: Job) -> None:
    num_rows, x, y, out, width, y_scale = args_ptr[0]
    for row in claim_rows(job, num_rows):
        for index in range(row * width, (row + 1) * width):
            out[index] = x[index] + y[index] * np.float32(y_scale)


class MultiplyArgs(NamedTuple):
    """The arguments of the `multiply` kernel."""

    num_rows: int
    x: FloatPtr
    y: FloatPtr
    out: FloatPtr
    width: int
    y_is_column: int
    gate: int


def multiply(args_ptr: Any, job: Job) -> None:
    num_rows, x, y, out, width, y_is_column, gate = args_ptr[0]
    for row in claim_rows(job, num_rows):
        end = (row + 1) * width
        for start in range(row * width, end, LANES):
            values = load_up_to(x + start, end - start)
            factors = splat(y[row]) if y_is_column else load_up_to(y + start, end - start)
            products = apply_gate(gate, factors, values) if gate else factors * values
            store_up_to(out + start, end - start, products)


class EmbedArgs(NamedTuple):
    """The arguments of the `embed` kernel. Those about the table are as in `PackedMatrix`."""

    num_rows: int
    token_ids: IntPtr
    table: StoredPtr  # points to values, even if the table is packed in words
    inputs_per_word: int
    panels: SlicePtr
    segments: SlicePtr
    scales: FloatPtr
    num_groups: int  # 0 if the table has no scales
    group_size: int
    out: FloatPtr
    width: int


def embed(args_ptr: Any, job: Job) -> None:
    """Looks up embeddings in a packed weight, where a token's is one lane of a panel.

    A negative ID gets the embedding of token 0.
    """
    args = args_ptr[0]
    per_word = args.inputs_per_word
    for row in claim_rows(job, args.num_rows):
        panel = max(args.token_ids[row], 0) // LANES
        lane = max(args.token_ids[row], 0) % LANES
        out = args.out + row * args.width
        for column in range(args.width):
            word = column // per_word
            in_panel = args.segments[word // LANES].offset + word % LANES * LANES + lane
            offset = (args.panels[panel].offset + in_panel) * per_word + column % per_word
            out[column] = widen(args.table[offset])
        for group in range(args.num_groups):
            scale = args.scales[(panel * args.num_groups + group) * LANES + lane]
            first = group * args.group_size
            for column in range(first, min(first + args.group_size, args.width)):
                out[column] *= scale


class MergeEmbedsArgs(NamedTuple):
    """The arguments of the `merge_embeds` kernel."""

    num_rows: int
    token_ids: IntPtr
    inputs_embeds: FloatPtr
    x: FloatPtr
    width: int
    scale: float


def merge_embeds(args_ptr: Any, job: Job) -> None:
    """Scales `x` in place, but copies the row of `inputs_embeds` for each INPUTS_EMBEDS_ID."""
    num_rows, token_ids, inputs_embeds, x, width, scale = args_ptr[0]
    for row in claim_rows(job, num_rows):
        for index in range(row * width, (row + 1) * width):
            has_embeds = token_ids[row] == INPUTS_EMBEDS_ID
            x[index] = inputs_embeds[index] if has_embeds else x[index] * np.float32(scale)


class CopyRowsArgs(NamedTuple):
    """The arguments of the `copy_rows` kernel."""

    num_rows: int
    source: FloatPtr
    source_rows: IntPtr
    source_stride: int
    target: FloatPtr
    target_stride: int
    width: int


def copy_rows(args_ptr: Any, job: Job) -> None:
    """Gathers rows: `target[row] = source[source_rows[row]]`."""
    num_rows, source, source_rows, source_stride, target, target_stride, width = args_ptr[0]
    for row in claim_rows(job, num_rows):
        for column in range(width):
            target[row * target_stride + column] = source[source_rows[row] * source_stride + column]
