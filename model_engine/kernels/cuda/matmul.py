"""A matrix product whose order of sums does not depend on the number of rows, as cuBLAS's does."""

import triton
import triton.language as tl
from torch import Tensor


def fixed_order_linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    rows = x.shape[0]
    outputs, inputs = weight.shape
    # Exact float32 has no tensor cores, and holds its operands in registers.
    tile_rows, tile_outputs, tile_inputs = (32, 64, 32) if x.element_size() == 4 else (64, 128, 64)

    result = x.new_empty(rows, outputs)
    # Rows vary fastest, so programs that run together share a tile of weights in the L2 cache.
    _linear_kernel[triton.cdiv(rows, tile_rows), triton.cdiv(outputs, tile_outputs)](
        x,
        weight,
        bias,
        residual,
        result,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tile_inputs,
        num_warps=4,
        num_stages=4,
    )
    return result


@triton.jit(do_not_specialize=["num_rows"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    in_rows = rows < num_rows
    in_outputs = outputs < OUTPUTS

    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        in_inputs = inputs < INPUTS
        left = tl.load(x + rows * INPUTS + inputs[None, :], mask=in_rows & in_inputs[None, :], other=0.0)
        right = tl.load(weight + outputs * INPUTS + inputs[:, None], mask=in_outputs & in_inputs[:, None], other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")

    offsets = rows * OUTPUTS + outputs
    if bias is not None:
        sums += tl.load(bias + outputs, mask=in_outputs, other=0.0).to(tl.float32)
    if residual is not None:
        sums += tl.load(residual + offsets, mask=in_rows & in_outputs, other=0.0).to(tl.float32)
    tl.store(result + offsets, sums, mask=in_rows & in_outputs)
