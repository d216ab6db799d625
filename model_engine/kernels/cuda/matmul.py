"""A matrix product whose order of sums, unlike cuBLAS's, does not depend on the number of rows.

Each output is one running sum over the inputs, in order. The shape of a tile does not enter into that, so it can suit
the batch. What is given up is splitting the inputs among programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cuda.gate import gate_pairs
from model_engine.kernels.cuda.launch import await_inputs, capability, launch_options
from model_engine.kernels.reference import DenseMatrix

_ROW_BYTES = 16  # the copy engine takes rows that are a multiple of this long
_BAND = tl.constexpr(16)  # in tiles
_RELU, _EXACT_GELU = tl.constexpr(Activation.RELU.value), tl.constexpr(Activation.GELU.value)


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    transposed: bool = False  # Hopper's tensor cores take 64 lines at least of their left operand, but 8 of the right


def choose_tile(rows: int, outputs: int, element_bytes: int) -> Tile:
    if element_bytes == 4:
        return Tile(32, 64, 32, 4, 3)  # exact float32 has no tensor cores, and holds its operands in registers
    if capability() != 90:
        return Tile(64, 64, 64, 4, 4)  # one shape, so that one tensor core instruction does all the rounding
    if rows <= 16:
        return Tile(16, 64, 256, 4, 5, transposed=True)
    if rows <= 64:
        return Tile(64, 32, 128, 4, 8) if outputs < 8192 else Tile(64, 128, 64, 4, 4)
    if rows <= 512:
        return Tile(128, 128, 64, 4, 4)
    return Tile(128, 256, 64, 8, 4)


def fixed_order_linear(
    x: Tensor, matrix: DenseMatrix, residual: Tensor | None, deltas: Tensor | None, lora_slots: Tensor | None
) -> Tensor:
    """`deltas` are added before the gate, in the rows that have a slot."""
    rows, outputs = len(x), len(matrix.weight)
    tile = choose_tile(rows, outputs, x.element_size())
    result = x.new_empty(rows, outputs // 2 if matrix.gate else outputs)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    _linear_kernel[(tiles,)](
        _in_tiles(x, tile.rows, tile.inputs),
        _in_tiles(matrix.weight, tile.outputs, tile.inputs),
        matrix.bias,
        residual,
        deltas,
        lora_slots,
        result,
        rows,
        outputs,
        result.shape[1],
        x.shape[1],
        GATED=bool(matrix.gate),
        GELU=matrix.gate == Gate.GELU,
        ACTIVATION=matrix.activation.value,
        TRANSPOSED=tile.transposed,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(),
    )
    return result


def _in_tiles(tensor: Tensor, *tile_shape: int) -> TensorDescriptor:
    if excess := tensor.shape[1] % (_ROW_BYTES // tensor.element_size()):
        tensor = functional.pad(tensor, (0, _ROW_BYTES // tensor.element_size() - excess))
    return TensorDescriptor.from_tensor(tensor, list(tile_shape))


@triton.jit(do_not_specialize=["num_rows"])
def _linear_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    residual: tl.tensor,
    deltas: tl.tensor,
    lora_slots: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    result_width: tl.tensor,
    num_inputs: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    ROWS: tl.constexpr = x.block_shape[0]
    OUTPUTS: tl.constexpr = weight.block_shape[0]
    # Programs that run together cover a near square of tiles, so that they share their loads in the L2 cache.
    tiles_down, tiles_across = tl.cdiv(num_rows, ROWS), tl.cdiv(num_outputs, OUTPUTS)
    band, within = tl.program_id(0) // (tiles_across * _BAND), tl.program_id(0) % (tiles_across * _BAND)
    band_height = tl.minimum(tiles_down - band * _BAND, _BAND)
    first_row, column = (band * _BAND + within % band_height) * ROWS, within // band_height

    sums = tl.zeros([OUTPUTS, ROWS] if TRANSPOSED else [ROWS, OUTPUTS], tl.float32)
    for first_input in range(0, num_inputs, x.block_shape[1]):
        left, right = x.load([first_row, first_input]), weight.load([column * OUTPUTS, first_input])
        if TRANSPOSED:
            sums = tl.dot(right, left.T, sums, input_precision="ieee")
        else:
            sums = tl.dot(left, right.T, sums, input_precision="ieee")
    if TRANSPOSED:
        sums = sums.T

    rows = first_row.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    finish(
        sums,
        rows,
        rows < num_rows,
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
        has_delta = (tl.load(lora_slots + rows, mask=exists, other=-1) >= 0) & (outputs < num_outputs)
        sums += tl.load(deltas + rows * num_outputs + outputs, mask=has_delta, other=0.0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + outputs, mask=outputs < num_outputs, other=0.0).to(tl.float32)
    if ACTIVATION == _RELU:
        sums = tl.where(sums < 0, 0.0, sums)  # unlike a maximum, it keeps NaN
    if ACTIVATION == _EXACT_GELU:
        sums = 0.5 * sums * (1 + tl.erf(sums * 0.5**0.5))
    if GATED:
        sums = gate_pairs(sums, GELU)
    columns = column * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    offsets, inside = rows * result_width + columns, exists & (columns < result_width)
    if residual is not None:
        sums += tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(result + offsets, sums, mask=inside)
