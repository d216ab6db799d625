"""Each pair's row times its expert's weight. A job takes one batch and some strips."""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.jit import Integers
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.linear import LinearArgs, linear_call, multiply_strips, write_row
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.moe_routing import ROWS_PER_BATCH, Batches, CpuMoeRouting
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    STRIP_STRIDE,
    Banded,
    banded_size,
    ceil_div,
    row_of,
)
from model_engine.kernels.cpu.vectors import load_up_to, store
from model_engine.kernels.cpu.weights import PackedExperts


class ExpertLinear(NamedTuple):
    linear: LinearArgs  # of the first expert
    offsets: Integers
    batches: Batches
    sorted_pairs: Integers
    pairs_per_row: int  # of `x`


def experts_call(
    rows: int, x: int, pairs_per_row: int, out: int, experts: PackedExperts, routing: CpuMoeRouting
) -> KernelCall:
    """`out` has a row for each pair."""
    matrix = experts.first
    tables = (
        experts.offsets.ctypes.data,
        routing.batches.ctypes.data,
        routing.sorted_pairs.ctypes.data,
    )
    # Cut into strips as for one row, since any batch may be that small.
    linear = linear_call(1, x, 0, out, matrix).arguments
    assert isinstance(linear, LinearArgs)
    arguments = ExpertLinear(linear, *tables, pairs_per_row)
    num_jobs = routing.most_batches(rows) * ceil_div(matrix.num_strips, linear.strips_per_job)
    scratch_floats = banded_size(
        ROWS_PER_BATCH, ceil_div(matrix.inputs, LANES) + linear.strips_per_job
    )
    return KernelCall(_experts, arguments, num_jobs, scratch_floats, matrix.numbers.dtype)


def _experts(arguments: Any, job: Job) -> None:
    call, offsets, batches, sorted_pairs, pairs_per_row = arguments[0]
    jobs_across = ceil_div(call.num_strips, call.strips_per_job)
    num_segments = ceil_div(call.inputs, LANES)
    expert, first, rows = batches[job.number // jobs_across]
    pairs = sorted_pairs + first
    first_strip = job.number % jobs_across * call.strips_per_job

    x = Banded(job.scratch, num_segments)
    for row in range(rows if job.previous // jobs_across != job.number // jobs_across else 0):
        source = call.x + pairs[row] // pairs_per_row * call.inputs
        target = row_of(x, row)
        for column in range(0, call.inputs, LANES):
            store(
                target + column // LANES * STRIP_STRIDE,
                load_up_to(source + column, call.inputs - column),
            )
    num_strips = min(call.strips_per_job, call.num_strips - first_strip)
    sums = Banded(job.scratch + banded_size(ROWS_PER_BATCH, num_segments), num_strips)
    for band in range(ceil_div(rows, BAND_ROWS)):
        multiply_strips(
            call, (offsets[2 * expert], offsets[2 * expert + 1]), first_strip, x, sums, band, rows
        )
    if claim(job):
        for row in range(rows):
            write_row(call, row_of(sums, row), pairs[row], first_strip, num_strips)
