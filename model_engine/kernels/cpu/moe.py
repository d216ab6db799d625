"""Each pair's row times its expert's weight. A job takes one batch and some panels."""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.jit import IntPtr
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.linear import LinearArgs, make_linear_call, multiply_panels, write_row
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.moe_routing import ROWS_PER_BATCH, CpuMoeRouting, ExpertBatchPtr
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    banded_size,
    ceil_div,
    row_pointer,
)
from model_engine.kernels.cpu.vectors import load_up_to, store
from model_engine.kernels.cpu.weights import PackedExperts


class ExpertLinearArgs(NamedTuple):
    linear: LinearArgs  # of the first expert
    offsets: IntPtr
    batches: ExpertBatchPtr
    sorted_pairs: IntPtr
    pairs_per_row: int  # of `x`


def make_experts_call(
    rows: int, x: int, pairs_per_row: int, out: int, experts: PackedExperts, routing: CpuMoeRouting
) -> KernelCall:
    """`out` has a row for each pair."""
    matrix = experts.first
    tables = (
        experts.offsets.ctypes.data,
        routing.batches.ctypes.data,
        routing.sorted_pairs.ctypes.data,
    )
    # Cut into panels as for one row, since any batch may be that small.
    linear = make_linear_call(1, x, 0, out, matrix).arguments
    assert isinstance(linear, LinearArgs)
    arguments = ExpertLinearArgs(linear, *tables, pairs_per_row)
    num_jobs = routing.max_batches(rows) * ceil_div(matrix.num_panels, linear.panels_per_job)
    scratch_floats = banded_size(
        ROWS_PER_BATCH, ceil_div(matrix.inputs, LANES) + linear.panels_per_job
    )
    return KernelCall(_experts, arguments, num_jobs, scratch_floats, matrix.numbers.dtype)


def _experts(arguments: Any, job: Job) -> None:
    call, offsets, batches, sorted_pairs, pairs_per_row = arguments[0]
    jobs_across = ceil_div(call.num_panels, call.panels_per_job)
    num_segments = ceil_div(call.inputs, LANES)
    expert, first, rows = batches[job.number // jobs_across]
    pairs = sorted_pairs + first
    first_panel = job.number % jobs_across * call.panels_per_job

    x = BandedMatrix(job.scratch, num_segments)
    for row in range(rows if job.previous // jobs_across != job.number // jobs_across else 0):
        source = call.x + pairs[row] // pairs_per_row * call.inputs
        target = row_pointer(x, row)
        for column in range(0, call.inputs, LANES):
            store(
                target + column // LANES * PANEL_STRIDE,
                load_up_to(source + column, call.inputs - column),
            )
    num_panels = min(call.panels_per_job, call.num_panels - first_panel)
    sums = BandedMatrix(job.scratch + banded_size(ROWS_PER_BATCH, num_segments), num_panels)
    for band in range(ceil_div(rows, BAND_ROWS)):
        multiply_panels(
            call, (offsets[2 * expert], offsets[2 * expert + 1]), first_panel, x, sums, band, rows
        )
    if claim(job):
        for row in range(rows):
            write_row(call, row_pointer(sums, row), pairs[row], first_panel, num_panels)
