"""Kernels that treat each row alone."""

from typing import Any, NamedTuple

import numpy as np
import torch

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


def make_rowwise_call(kernel: Any, arguments: Any, stored: torch.dtype | None = None) -> KernelCall:
    return KernelCall(kernel, arguments, min(arguments.rows, _MAX_JOBS), stored=stored)


@jit_helper
def claim_rows(job: Job, rows: int) -> range:
    """These jobs are short, so they claim their rows first and work in place. A thread that is too late gets none."""
    num_jobs = min(rows, _MAX_JOBS)
    first = job.number * rows // num_jobs
    return range(first, (job.number + 1) * rows // num_jobs if claim(job) else first)


class RmsNormArgs(NamedTuple):
    rows: int
    x: FloatPtr
    weight: FloatPtr
    residual: FloatPtr
    has_residual: int
    out: FloatPtr
    width: int
    epsilon: float


def rms_norm(arguments: Any, job: Job) -> None:
    rows, x, weight, residual, has_residual, out, width, epsilon = arguments[0]
    for row in claim_rows(job, rows):
        start = row * width
        rms_norm_row(x + start, weight, residual + start, has_residual, out + start, width, epsilon)


@jit_helper
def rms_norm_row(
    source: FloatPtr,
    weight: FloatPtr,
    residual: FloatPtr,
    has_residual: int,
    target: FloatPtr,
    width: int,
    epsilon: float,
) -> None:
    """The RMS norm of one row. `target` may be `source`."""
    squares = splat(0)
    for column in range(0, width, LANES):
        numbers = load_up_to(source + column, width - column)
        squares = fma(numbers, numbers, squares)
    scale = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
    for column in range(0, width, LANES):
        count = width - column
        normed = load_up_to(source + column, count) * scale * load_up_to(weight + column, count)
        if has_residual:
            normed = normed + load_up_to(residual + column, count)
        store_up_to(target + column, count, normed)


class LayerNormArgs(NamedTuple):
    rows: int
    x: FloatPtr
    weight: FloatPtr
    bias: FloatPtr
    out: FloatPtr
    width: int
    epsilon: float


def layer_norm(arguments: Any, job: Job) -> None:
    rows, x, weight, bias, out, width, epsilon = arguments[0]
    for row in claim_rows(job, rows):
        source = x + row * width
        target = out + row * width
        sums = splat(0)
        squares = splat(0)
        for column in range(0, width, LANES):
            sums = sums + load_up_to(source + column, width - column)
        mean = lane_sum(sums) / width
        for column in range(0, width, LANES):
            centred = keep_first(
                load_up_to(source + column, width - column) - mean, width - column, 0
            )
            squares = fma(centred, centred, squares)
        scale = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
        for column in range(0, width, LANES):
            count = width - column
            normed = (load_up_to(source + column, count) - mean) * scale
            store_up_to(
                target + column,
                count,
                fma(normed, load_up_to(weight + column, count), load_up_to(bias + column, count)),
            )


class AddArgs(NamedTuple):
    rows: int
    x: FloatPtr
    y: FloatPtr
    out: FloatPtr
    width: int


def add(arguments: Any, job: Job) -> None:
    rows, x, y, out, width = arguments[0]
    for row in claim_rows(job, rows):
        for at in range(row * width, (row + 1) * width):
            out[at] = x[at] + y[at]


class EmbedArgs(NamedTuple):
    rows: int
    token_ids: IntPtr
    table: StoredPtr
    panels: SlicePtr
    segments: SlicePtr
    scales: FloatPtr
    num_groups: int  # 0 if it has no scales
    group: int
    out: FloatPtr
    width: int


def embed(arguments: Any, job: Job) -> None:
    rows, token_ids, table, panels, segments, scales, num_groups, group, out, width = arguments[0]
    for row in claim_rows(job, rows):
        panel = max(token_ids[row], 0) // LANES
        lane = max(token_ids[row], 0) % LANES
        numbers = table + (panels[panel].offset + lane)
        for column in range(width):
            out[row * width + column] = widen(
                numbers[segments[column // LANES].offset + column % LANES * LANES]
            )
        for index in range(num_groups):
            for column in range(index * group, min((index + 1) * group, width)):
                out[row * width + column] *= scales[(panel * num_groups + index) * LANES + lane]


class MergeEmbedsArgs(NamedTuple):
    rows: int
    token_ids: IntPtr
    inputs_embeds: FloatPtr
    x: FloatPtr
    width: int
    scale: float


def merge_embeds(arguments: Any, job: Job) -> None:
    rows, token_ids, inputs_embeds, x, width, scale = arguments[0]
    for row in claim_rows(job, rows):
        for at in range(row * width, (row + 1) * width):
            x[at] = (
                inputs_embeds[at]
                if token_ids[row] == INPUTS_EMBEDS_ID
                else x[at] * np.float32(scale)
            )


class CopyRowsArgs(NamedTuple):
    rows: int
    source: FloatPtr
    source_rows: IntPtr
    source_stride: int
    target: FloatPtr
    target_stride: int
    width: int


def copy_rows(arguments: Any, job: Job) -> None:
    rows, source, source_rows, source_stride, target, target_stride, width = arguments[0]
    for row in claim_rows(job, rows):
        for column in range(width):
            target[row * target_stride + column] = source[source_rows[row] * source_stride + column]
