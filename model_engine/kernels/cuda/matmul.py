"""A matrix product whose order of sums, unlike cuBLAS's, does not depend on the number of rows.

Each output is one running sum over the inputs, in order. The shape of a tile does not enter into that, so it can suit
the batch. What is given up is splitting the inputs among programs.

With FP8 weights, each tile of inputs is summed from zero, then scaled and added in float32, because
the tensor cores' own FP8 sums keep too few bits. Those tiles always have the same number of inputs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cuda import fp8
from model_engine.kernels.cuda.fp8 import widened
from model_engine.kernels.cuda.gate import gate_pairs
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.tiles import SCALED_INPUTS, MatmulTile, Operands
from model_engine.kernels.reference import DenseMatrix

_TMA_ALIGNMENT = 16  # in bytes, of each row
_FEWEST_FP8_INPUTS = 32  # that a tensor core instruction takes
_BAND = tl.constexpr(16)  # in tiles
_RELU = tl.constexpr(Activation.RELU.value)
_EXACT_GELU = tl.constexpr(Activation.GELU.value)


def operands_of(dtype: torch.dtype, matrix: DenseMatrix) -> Operands:
    """What a product with activations of `dtype` multiplies on this GPU."""
    if dtype == torch.float32:
        return Operands.FLOAT32
    if matrix.scales is None:
        return Operands.HALF
    if fp8.has_fp8() and math.gcd(SCALED_INPUTS, scale_group(matrix)) >= _FEWEST_FP8_INPUTS:
        return Operands.FP8
    return Operands.FP8_WEIGHTS


def scale_group(matrix: DenseMatrix) -> int:
    """How many inputs share a weight's scale, or 0 if all do or there is none."""
    return matrix.group if matrix.group < matrix.weight.shape[-1] else 0


def prepare_inputs(
    x: Tensor, matrix: DenseMatrix, tile: MatmulTile
) -> tuple[Tensor, Tensor | None, MatmulTile]:
    """Narrows the tile so that it has one scale for each output, and quantizes `x` for an FP8 product."""
    if group := scale_group(matrix):
        tile = tile._replace(inputs=math.gcd(tile.inputs, group))
    if operands_of(x.dtype, matrix) == Operands.FP8:
        return *fp8.quantize_rows(x, tile.inputs), tile
    return x, None, tile


def fixed_order_linear(
    x: Tensor,
    matrix: DenseMatrix,
    tile: MatmulTile,
    residual: Tensor | None = None,
    deltas: Tensor | None = None,
    lora_slots: Tensor | None = None,
) -> Tensor:
    """`deltas` are added before the gate, in the rows that have a slot."""
    rows = len(x)
    outputs, inputs = matrix.weight.shape
    result = x.new_empty(rows, outputs // 2 if matrix.gate else outputs)
    x, x_scales, tile = prepare_inputs(x, matrix, tile)
    weight = fp8.readable(matrix.weight)
    if tile.descriptors and _suits_tma(x) and _suits_tma(weight):
        x = TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs])
        weight = TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs])
    else:
        tile = tile._replace(descriptors=False)
    _linear_kernel[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs),)](
        x,
        x_scales,
        weight,
        matrix.scales,
        matrix.bias,
        residual,
        deltas,
        lora_slots,
        result,
        rows,
        outputs,
        result.shape[1],
        inputs,
        TILE=MatmulTile(*map(tl.constexpr, tile)),
        GROUP=scale_group(matrix),
        GATED=bool(matrix.gate),
        GELU=matrix.gate == Gate.GELU,
        ACTIVATION=matrix.activation.value,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(),
    )
    return result


def _suits_tma(tensor: Tensor) -> bool:
    row_bytes = tensor.shape[1] * tensor.element_size()
    return row_bytes % _TMA_ALIGNMENT == 0 and tensor.data_ptr() % _TMA_ALIGNMENT == 0


@triton.jit(do_not_specialize=["num_rows"])
def _linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    deltas: tl.tensor,
    lora_slots: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    result_width: tl.tensor,
    num_inputs: tl.tensor,
    TILE: tl.tuple,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    # Programs that run together cover a near square of tiles, so that they share their loads in the L2 cache.
    tiles_per_band = tl.cdiv(num_outputs, TILE.outputs) * _BAND
    band = tl.program_id(0) // tiles_per_band
    within = tl.program_id(0) % tiles_per_band
    band_height = tl.minimum(tl.cdiv(num_rows, TILE.rows) - band * _BAND, _BAND)
    first_row = (band * _BAND + within % band_height) * TILE.rows
    column = within // band_height

    rows = first_row.to(tl.int64) + tl.arange(0, TILE.rows)
    exists = rows < num_rows
    x_rows = tl.where(exists, rows, 0)
    sizes = num_rows, num_outputs, num_inputs
    sums = multiply(x, x_scales, weight, scales, x_rows, first_row, column, sizes, TILE, GROUP)
    finish(
        sums,
        rows[:, None],
        exists[:, None],
        column,
        bias,
        residual,
        deltas,
        lora_slots,
        result,
        num_outputs,
        result_width,
        GATED,
        GELU,
        ACTIVATION,
    )


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    sizes: tl.tuple,
    TILE: tl.tuple,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """One tile of `x @ weight.T` in float32. `sizes` is the rows of `x`, the outputs and the inputs.

    `x` and `weight` are pointers or descriptors. `rows` must all exist, and a descriptor loads from
    `first_row` on instead. `column` counts in tiles.
    """
    num_rows, num_outputs, num_inputs = sizes
    outputs = column * TILE.outputs + tl.arange(0, TILE.outputs)
    # the extra ones are not stored
    outputs = tl.where(outputs < num_outputs, outputs, 0).to(tl.int64)
    ROW_AXIS: tl.constexpr = 1 if TILE.transposed else 0
    sums = tl.zeros(
        [TILE.outputs, TILE.rows] if TILE.transposed else [TILE.rows, TILE.outputs], tl.float32
    )
    # Unless the loop itself names its stages, Triton fetches only the operands ahead, and not the scales.
    for first_input in tl.range(0, num_inputs, TILE.inputs, num_stages=TILE.stages):
        if TILE.descriptors:
            activations = x.load([first_row, first_input])
            weights = weight.load([column * TILE.outputs, first_input])
        else:
            inputs = first_input + tl.arange(0, TILE.inputs)[None, :]
            activations = tl.load(
                x + rows[:, None] * num_inputs + inputs, mask=inputs < num_inputs, other=0.0
            )
            weights = tl.load(
                weight + outputs[:, None] * num_inputs + inputs, mask=inputs < num_inputs, other=0.0
            )
        if x_scales is None:
            weights = widened(weights, activations.dtype)
        left = weights if TILE.transposed else activations
        right = activations.T if TILE.transposed else weights.T

        if x_scales is None and not GROUP:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        else:
            scale = 1.0
            if GROUP:
                scale = tl.expand_dims(
                    tl.load(scales + first_input // GROUP * num_outputs + outputs), ROW_AXIS
                )
            if x_scales is not None:
                scale *= tl.expand_dims(
                    tl.load(x_scales + first_input // TILE.inputs * num_rows + rows), 1 - ROW_AXIS
                )
            sums = tl.fma(tl.dot(left, right, input_precision="ieee"), scale, sums)
    if scales is not None and not GROUP:
        sums *= tl.expand_dims(tl.load(scales + outputs), ROW_AXIS)
    return sums.T if TILE.transposed else sums


@triton.jit
def finish(
    sums: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    deltas: tl.tensor,
    lora_slots: tl.tensor,
    result: tl.tensor,
    num_outputs: tl.tensor,
    result_width: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stores a tile's result. `rows` is a column of their numbers, and `column` counts in tiles."""
    outputs = column * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    if deltas is not None:
        has_delta = (tl.load(lora_slots + rows, mask=exists, other=-1) >= 0) & (
            outputs < num_outputs
        )
        sums += tl.load(deltas + rows * num_outputs + outputs, mask=has_delta, other=0.0).to(
            tl.float32
        )
    if bias is not None:
        sums += tl.load(bias + outputs, mask=outputs < num_outputs, other=0.0).to(tl.float32)
    if ACTIVATION == _RELU:
        sums = tl.where(sums < 0, 0.0, sums)  # unlike a maximum, it keeps NaN
    if ACTIVATION == _EXACT_GELU:
        sums = 0.5 * sums * (1 + tl.erf(sums * 0.5**0.5))
    if GATED:
        sums = gate_pairs(sums, GELU)
    columns = column * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    offsets = rows * result_width + columns
    inside = exists & (columns < result_width)
    if residual is not None:
        sums += tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(result + offsets, sums, mask=inside)
