"""Activations times a packed weight, with the adapters' deltas, the bias, the gate or activation, and the residual."""

from typing import Any, NamedTuple

from model_engine.kernels.activation import GELU_CUBIC, GELU_LINEAR, Activation, Gate
from model_engine.kernels.cpu.jit import Floats, Integers, Stored, helper, inlined
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    STRIP_STRIDE,
    Banded,
    Pieces,
    Scales,
    StoredMatrix,
    banded_size,
    ceil_div,
    copy_to_bands,
    row_of,
)
from model_engine.kernels.cpu.pointers import prefetch
from model_engine.kernels.cpu.tile import multiplier
from model_engine.kernels.cpu.vectors import (
    LOG2_E,
    Vector,
    at_least,
    exp2,
    gelu,
    load,
    load_up_to,
    store,
    store_up_to,
)
from model_engine.kernels.cpu.weights import SCALED_STRIPS_AHEAD, STRIPS_PER_LONG_JOB, PackedMatrix

_JOB_ACTIVATION_BYTES = 320 << 10  # they stay in the L2 cache while the weights stream past
_MANY_ROWS = 24  # above this, a product waits for arithmetic and not for memory

_multiply_band = multiplier(may_read_before=True)


class LinearArgs(NamedTuple):
    x: Floats
    residual: Floats
    out: Floats
    deltas: Floats
    lora_slots: Integers
    rows: int
    inputs: int
    outputs: int
    weights: Stored
    scales: Floats
    num_groups: int
    segments_per_group: int
    bias: Floats
    strips: Pieces
    num_strips: int
    segments: Pieces
    has_residual: int
    has_deltas: int
    has_bias: int
    gated: int
    has_gelu: int
    activation: int
    rows_per_job: int
    strips_per_job: int
    strips_ahead: int


def linear_call(
    rows: int,
    x: int,
    residual: int,
    out: int,
    matrix: PackedMatrix,
    deltas: int = 0,
    lora_slots: int = 0,
) -> KernelCall:
    """All but `rows` and `matrix` are addresses, or 0 where there is none."""
    num_strips = matrix.num_strips
    inputs = matrix.inputs
    row_blocks = ceil_div(rows * inputs * 4, _JOB_ACTIVATION_BYTES)
    rows_per_job = ceil_div(rows, row_blocks * BAND_ROWS) * BAND_ROWS
    if rows > _MANY_ROWS:
        strips_per_job = strips_ahead = STRIPS_PER_LONG_JOB
    else:
        # Short jobs share out evenly, but a gate needs its pair.
        tile_strips = next(shape.strips for shape in UNIT.tile_shapes if shape.rows <= rows)
        strips_ahead = UNIT.strips_ahead if matrix.scales is None else SCALED_STRIPS_AHEAD
        strips_per_job = max(tile_strips, 2, strips_ahead)
    arguments = LinearArgs(
        x=x,
        residual=residual,
        out=out,
        deltas=deltas,
        lora_slots=lora_slots,
        rows=rows,
        inputs=inputs,
        outputs=matrix.outputs,
        weights=matrix.numbers.data_ptr(),
        scales=matrix.scaling[0],
        num_groups=matrix.scaling[1],
        segments_per_group=ceil_div(matrix.group, LANES),
        bias=0 if matrix.bias is None else matrix.bias.data_ptr(),
        strips=matrix.strips.ctypes.data,
        num_strips=num_strips,
        segments=matrix.segments.ctypes.data,
        has_residual=residual != 0,
        has_deltas=deltas != 0,
        has_bias=matrix.bias is not None,
        gated=bool(matrix.gate),
        has_gelu=matrix.gate == Gate.GELU,
        activation=matrix.activation,
        rows_per_job=rows_per_job,
        strips_per_job=strips_per_job,
        strips_ahead=strips_ahead,
    )
    num_jobs = ceil_div(rows, rows_per_job) * ceil_div(num_strips, strips_per_job)
    scratch_floats = banded_size(rows_per_job, ceil_div(inputs, LANES) + strips_per_job)
    return KernelCall(_linear, arguments, num_jobs, scratch_floats, matrix.numbers.dtype)


def _linear(arguments: Any, job: Job) -> None:
    call = arguments[0]
    jobs_across = ceil_div(call.num_strips, call.strips_per_job)
    num_segments = ceil_div(call.inputs, LANES)
    first_row = job.number // jobs_across * call.rows_per_job
    first_strip = job.number % jobs_across * call.strips_per_job
    rows = min(call.rows_per_job, call.rows - first_row)
    num_strips = min(call.strips_per_job, call.num_strips - first_strip)

    x = Banded(job.scratch, num_segments)
    if job.previous // jobs_across != job.number // jobs_across:
        copy_to_bands(call.x + first_row * call.inputs, rows, call.inputs, x)
    sums = Banded(job.scratch + banded_size(call.rows_per_job, num_segments), num_strips)
    for band in range(ceil_div(rows, BAND_ROWS)):
        _prefetch_results(call, first_row + band * BAND_ROWS, first_strip, num_strips)
        multiply_strips(call, (0, 0), first_strip, x, sums, band, rows)
    if call.has_deltas:
        for row in range(rows):
            if call.lora_slots[first_row + row] >= 0:
                _add_deltas(call, row_of(sums, row), first_row + row, first_strip, num_strips)
    if claim(job):
        for row in range(rows):
            write_row(call, row_of(sums, row), first_row + row, first_strip, num_strips)


@inlined
def multiply_strips(
    call: LinearArgs,
    offsets: tuple[int, int],
    first_strip: int,
    x: Banded,
    sums: Banded,
    band: int,
    rows: int,
) -> None:
    """`offsets` are added to the call's weights and scales."""
    numbers = call.weights + offsets[0]
    strips = call.strips + first_strip
    ahead = call.strips_ahead
    weights = StoredMatrix(
        numbers, LANES, strips, sums.num_strips, call.segments, x.num_strips, ahead, 0
    )
    first_scale = call.scales + (offsets[1] + first_strip * call.num_groups * LANES)
    _multiply_band(
        x,
        weights,
        sums,
        band,
        rows,
        False,
        Scales(first_scale, call.num_groups, call.segments_per_group),
    )


@helper
def _prefetch_results(call: LinearArgs, first_row: int, first_strip: int, num_strips: int) -> None:
    """Their lines are far apart and often in another core's cache."""
    for row in range(first_row, min(first_row + BAND_ROWS, call.rows)):
        for strip in range(first_strip >> call.gated, (first_strip + num_strips) >> call.gated):
            prefetch(call.out + (row * call.outputs + strip * LANES))
            if call.has_residual:
                prefetch(call.residual + (row * call.outputs + strip * LANES))


@helper
def _add_deltas(
    call: LinearArgs, sums: Floats, row: int, first_strip: int, num_strips: int
) -> None:
    """A row of them has all the gates before all that they scale."""
    for strip in range(num_strips):
        half = (first_strip + strip) & call.gated
        column = ((first_strip + strip) >> call.gated) * LANES
        deltas = load_up_to(
            call.deltas + (((row << call.gated) + half) * call.outputs + column),
            call.outputs - column,
        )
        store(sums + strip * STRIP_STRIDE, load(sums + strip * STRIP_STRIDE) + deltas)


@helper
def write_row(call: LinearArgs, sums: Floats, row: int, first_strip: int, num_strips: int) -> None:
    for strip in range(0, num_strips, 1 + call.gated):
        result = _with_bias(call, sums + strip * STRIP_STRIDE, first_strip + strip)
        if call.gated:
            scaled = _with_bias(call, sums + (strip + 1) * STRIP_STRIDE, first_strip + strip + 1)
            inner = (
                result * (result * result * GELU_CUBIC + GELU_LINEAR) if call.has_gelu else result
            )
            result = result / (1.0 + exp2(inner * -LOG2_E)) * scaled
        elif call.activation:
            result = (
                gelu(result) if call.activation == Activation.GELU.value else at_least(result, 0.0)
            )
        column = ((first_strip + strip) >> call.gated) * LANES
        offset = row * call.outputs + column
        count = call.outputs - column
        if call.has_residual:
            result = result + load_up_to(call.residual + offset, count)
        store_up_to(call.out + offset, count, result)


@helper
def _with_bias(call: LinearArgs, sums: Floats, strip: int) -> Vector:
    return load(sums) + load(call.bias + strip * LANES) if call.has_bias else load(sums)
