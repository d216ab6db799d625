"""Activations times a packed weight, with the adapters' deltas, the bias, the gate or activation, and the residual."""

from typing import Any, NamedTuple

from model_engine.kernels.activation import GELU_CUBIC, GELU_LINEAR, Activation, Gate
from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, StoredPtr, jit_helper, jit_inlined
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    GroupScales,
    SlicePtr,
    StoredMatrix,
    banded_size,
    ceil_div,
    pack_bands,
    row_pointer,
)
from model_engine.kernels.cpu.pointers import prefetch
from model_engine.kernels.cpu.tile import make_band_matmul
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
from model_engine.kernels.cpu.weights import PANELS_PER_LONG_JOB, SCALED_PANELS_AHEAD, PackedMatrix

_JOB_ACTIVATION_BYTES = 320 << 10  # they stay in the L2 cache while the weights stream past
_MANY_ROWS = 24  # above this, a product waits for arithmetic and not for memory

_multiply_band = make_band_matmul(may_read_before=True)


class LinearArgs(NamedTuple):
    x: FloatPtr
    residual: FloatPtr
    out: FloatPtr
    deltas: FloatPtr
    lora_slots: IntPtr
    rows: int
    inputs: int
    outputs: int
    weights: StoredPtr
    scales: FloatPtr
    num_groups: int
    segments_per_group: int
    bias: FloatPtr
    panels: SlicePtr
    num_panels: int
    segments: SlicePtr
    has_residual: int
    has_deltas: int
    has_bias: int
    gated: int
    has_gelu: int
    activation: int
    rows_per_job: int
    panels_per_job: int
    panels_ahead: int


def make_linear_call(
    rows: int,
    x: int,
    residual: int,
    out: int,
    matrix: PackedMatrix,
    deltas: int = 0,
    lora_slots: int = 0,
) -> KernelCall:
    """All but `rows` and `matrix` are addresses, or 0 where there is none."""
    num_panels = matrix.num_panels
    inputs = matrix.inputs
    row_blocks = ceil_div(rows * inputs * 4, _JOB_ACTIVATION_BYTES)
    rows_per_job = ceil_div(rows, row_blocks * BAND_ROWS) * BAND_ROWS
    if rows > _MANY_ROWS:
        panels_per_job = panels_ahead = PANELS_PER_LONG_JOB
    else:
        # Short jobs share out evenly, but a gate needs its pair.
        tile_panels = next(shape.panels for shape in UNIT.tile_shapes if shape.rows <= rows)
        panels_ahead = UNIT.panels_ahead if matrix.scales is None else SCALED_PANELS_AHEAD
        panels_per_job = max(tile_panels, 2, panels_ahead)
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
        panels=matrix.panels.ctypes.data,
        num_panels=num_panels,
        segments=matrix.segments.ctypes.data,
        has_residual=residual != 0,
        has_deltas=deltas != 0,
        has_bias=matrix.bias is not None,
        gated=bool(matrix.gate),
        has_gelu=matrix.gate == Gate.GELU,
        activation=matrix.activation,
        rows_per_job=rows_per_job,
        panels_per_job=panels_per_job,
        panels_ahead=panels_ahead,
    )
    num_jobs = ceil_div(rows, rows_per_job) * ceil_div(num_panels, panels_per_job)
    scratch_floats = banded_size(rows_per_job, ceil_div(inputs, LANES) + panels_per_job)
    return KernelCall(_linear, arguments, num_jobs, scratch_floats, matrix.numbers.dtype)


def _linear(arguments: Any, job: Job) -> None:
    call = arguments[0]
    jobs_across = ceil_div(call.num_panels, call.panels_per_job)
    num_segments = ceil_div(call.inputs, LANES)
    first_row = job.number // jobs_across * call.rows_per_job
    first_panel = job.number % jobs_across * call.panels_per_job
    rows = min(call.rows_per_job, call.rows - first_row)
    num_panels = min(call.panels_per_job, call.num_panels - first_panel)

    x = BandedMatrix(job.scratch, num_segments)
    if job.previous // jobs_across != job.number // jobs_across:
        pack_bands(call.x + first_row * call.inputs, rows, call.inputs, x)
    sums = BandedMatrix(job.scratch + banded_size(call.rows_per_job, num_segments), num_panels)
    for band in range(ceil_div(rows, BAND_ROWS)):
        _prefetch_results(call, first_row + band * BAND_ROWS, first_panel, num_panels)
        multiply_panels(call, (0, 0), first_panel, x, sums, band, rows)
    if call.has_deltas:
        for row in range(rows):
            if call.lora_slots[first_row + row] >= 0:
                _add_deltas(call, row_pointer(sums, row), first_row + row, first_panel, num_panels)
    if claim(job):
        for row in range(rows):
            write_row(call, row_pointer(sums, row), first_row + row, first_panel, num_panels)


@jit_inlined
def multiply_panels(
    call: LinearArgs,
    offsets: tuple[int, int],
    first_panel: int,
    x: BandedMatrix,
    sums: BandedMatrix,
    band: int,
    rows: int,
) -> None:
    """`offsets` are added to the call's weights and scales."""
    numbers = call.weights + offsets[0]
    panels = call.panels + first_panel
    ahead = call.panels_ahead
    weights = StoredMatrix(
        numbers, LANES, panels, sums.num_panels, call.segments, x.num_panels, ahead, 0
    )
    first_scale = call.scales + (offsets[1] + first_panel * call.num_groups * LANES)
    _multiply_band(
        x,
        weights,
        sums,
        band,
        rows,
        False,
        GroupScales(first_scale, call.num_groups, call.segments_per_group),
    )


@jit_helper
def _prefetch_results(call: LinearArgs, first_row: int, first_panel: int, num_panels: int) -> None:
    """Their lines are far apart and often in another core's cache."""
    for row in range(first_row, min(first_row + BAND_ROWS, call.rows)):
        for panel in range(first_panel >> call.gated, (first_panel + num_panels) >> call.gated):
            prefetch(call.out + (row * call.outputs + panel * LANES))
            if call.has_residual:
                prefetch(call.residual + (row * call.outputs + panel * LANES))


@jit_helper
def _add_deltas(
    call: LinearArgs, sums: FloatPtr, row: int, first_panel: int, num_panels: int
) -> None:
    """A row of them has all the gates before all that they scale."""
    for panel in range(num_panels):
        half = (first_panel + panel) & call.gated
        column = ((first_panel + panel) >> call.gated) * LANES
        deltas = load_up_to(
            call.deltas + (((row << call.gated) + half) * call.outputs + column),
            call.outputs - column,
        )
        store(sums + panel * PANEL_STRIDE, load(sums + panel * PANEL_STRIDE) + deltas)


@jit_helper
def write_row(
    call: LinearArgs, sums: FloatPtr, row: int, first_panel: int, num_panels: int
) -> None:
    for panel in range(0, num_panels, 1 + call.gated):
        result = _with_bias(call, sums + panel * PANEL_STRIDE, first_panel + panel)
        if call.gated:
            scaled = _with_bias(call, sums + (panel + 1) * PANEL_STRIDE, first_panel + panel + 1)
            inner = (
                result * (result * result * GELU_CUBIC + GELU_LINEAR) if call.has_gelu else result
            )
            result = result / (1.0 + exp2(inner * -LOG2_E)) * scaled
        elif call.activation:
            result = (
                gelu(result) if call.activation == Activation.GELU.value else at_least(result, 0.0)
            )
        column = ((first_panel + panel) >> call.gated) * LANES
        offset = row * call.outputs + column
        count = call.outputs - column
        if call.has_residual:
            result = result + load_up_to(call.residual + offset, count)
        store_up_to(call.out + offset, count, result)


@jit_helper
def _with_bias(call: LinearArgs, sums: FloatPtr, panel: int) -> Vector:
    return load(sums) + load(call.bias + panel * LANES) if call.has_bias else load(sums)
