"""The grouped matmul of a mixture of experts, which multiplies each row by its experts' weights.

A job takes one expert batch and a few panels, and is otherwise like a job of the linear kernel.
`moe_routing.py` defines *pair* and *expert batch*, and `operands.py` *panel* and *band*.
"""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.amx_tile import configure_tiles
from model_engine.kernels.cpu.jit import IntPtr
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.left_operand import pack_row
from model_engine.kernels.cpu.linear import LinearArgs, make_linear_call, multiply_panels, write_row
from model_engine.kernels.cpu.moe_routing import ROWS_PER_BATCH, CpuMoeRouting, ExpertBatchPtr
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    BandedMatrix,
    banded_size,
    ceil_div,
    row_pointer,
)
from model_engine.kernels.cpu.weights import PackedExperts


class ExpertLinearArgs(NamedTuple):
    """The arguments of the experts' kernel."""

    linear: LinearArgs  # for the first expert
    expert_offsets: IntPtr  # `PackedExperts.offsets`
    batches: ExpertBatchPtr
    sorted_pairs: IntPtr
    pairs_per_row: int  # top_k if `x` has a row for each token, or 1 if it has one for each pair


def make_experts_call(
    num_rows: int,
    experts: PackedExperts,
    routing: CpuMoeRouting,
    x: int,
    pairs_per_row: int,
    out: int,
) -> KernelCall:
    """Splits the matmul into jobs. `x` and `out` are addresses, and `out` has a row for each pair.

    Routing has not run yet, so there are jobs for as many batches as `num_rows` tokens could need.
    """
    matrix = experts.first
    # The panels are shared out as for one row, since any batch may be that small.
    linear = make_linear_call(1, matrix, x, out).args
    assert isinstance(linear, LinearArgs)
    args = ExpertLinearArgs(
        linear=linear,
        expert_offsets=experts.offsets.ctypes.data,
        batches=routing.batches.ctypes.data,
        sorted_pairs=routing.sorted_pairs.ctypes.data,
        pairs_per_row=pairs_per_row,
    )
    num_jobs = routing.max_batches(num_rows) * ceil_div(matrix.num_panels, linear.panels_per_job)
    scratch_panels = matrix.num_left_panels + linear.panels_per_job
    scratch_floats = banded_size(ROWS_PER_BATCH, scratch_panels)
    return KernelCall(_experts, args, num_jobs, scratch_floats, matrix.numbers.dtype)


def _experts(args_ptr: Any, job: Job) -> None:
    """Computes one job: gathers and packs a batch's rows, multiplies, and scatters the result."""
    args, expert_offsets, batches, sorted_pairs, pairs_per_row = args_ptr[0]
    jobs_across = ceil_div(args.num_panels, args.panels_per_job)
    expert, first, num_rows = batches[job.number // jobs_across]
    pairs = sorted_pairs + first
    first_panel = job.number % jobs_across * args.panels_per_job

    configure_tiles(args.weights)
    x = BandedMatrix(job.scratch, args.num_left_panels)
    # If this thread's previous job had the same batch, its rows are still packed in the scratch.
    num_rows_to_pack = num_rows if job.previous // jobs_across != job.number // jobs_across else 0
    for row in range(num_rows_to_pack):
        source = args.x + pairs[row] // pairs_per_row * args.inputs
        pack_row(source, args.inputs, row_pointer(x, row), args.weights)
    num_panels = min(args.panels_per_job, args.num_panels - first_panel)
    sums = BandedMatrix(job.scratch + banded_size(ROWS_PER_BATCH, x.num_panels), num_panels)
    for band in range(ceil_div(num_rows, BAND_ROWS)):
        offsets = (expert_offsets[2 * expert], expert_offsets[2 * expert + 1])
        multiply_panels(args, offsets, first_panel, x, sums, band, num_rows)
    if claim(job):
        for row in range(num_rows):
            write_row(args, row_pointer(sums, row), pairs[row], first_panel, num_panels)
