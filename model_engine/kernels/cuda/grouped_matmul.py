"""Products with experts' weights. A tile's rows all take one expert, and are summed as in matmul.py."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.activation import Gate
from model_engine.kernels.cuda.fp8 import readable
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.matmul import (
    finish,
    multiply,
    operands_of,
    prepare_inputs,
    scale_group,
)
from model_engine.kernels.cuda.moe_routing import CudaMoeRouting
from model_engine.kernels.cuda.tiles import MatmulTile, experts_tile
from model_engine.kernels.reference import DenseMatrix


def grouped_linear(x: Tensor, matrix: DenseMatrix, routing: CudaMoeRouting) -> Tensor:
    """The result has a row for each pair. `x` has one for each pair, or for each row of the step."""
    num_experts, outputs, inputs = matrix.weight.shape
    num_pairs = routing.shares.numel()
    result = x.new_empty(num_pairs, outputs // 2 if matrix.gate else outputs)
    tile = experts_tile(operands_of(x.dtype, matrix), triton.cdiv(num_pairs, num_experts))
    x, x_scales, tile = prepare_inputs(x, matrix, tile)
    busy_experts = min(num_pairs, num_experts)
    tiles_down = busy_experts + (num_pairs - busy_experts) // tile.rows
    _grouped_kernel[(tiles_down * triton.cdiv(outputs, tile.outputs),)](
        x,
        x_scales,
        readable(matrix.weight),
        matrix.scales,
        routing.pairs,
        routing.counts,
        result,
        len(routing.shares),
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE=MatmulTile(*map(tl.constexpr, tile)),
        GROUP=scale_group(matrix),
        EXPERTS=num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        PAIRS_PER_ROW=num_pairs // len(x),
        GATED=bool(matrix.gate),
        GELU=matrix.gate == Gate.GELU,
        ACTIVATION=matrix.activation.value,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(),
    )
    return result


@triton.jit(do_not_specialize=["step_rows", "x_rows"])
def _grouped_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    result: tl.tensor,
    step_rows: tl.tensor,
    x_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.tuple,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    # Programs that run together have the same outputs, so that an expert's weights are read from memory once.
    tiles_down = tl.num_programs(0) // tl.cdiv(OUTPUTS, TILE.outputs)
    tile = tl.program_id(0) % tiles_down
    column = tl.program_id(0) // tiles_down
    each = tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + each, mask=each < EXPERTS, other=0), TILE.rows)
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE.rows + tl.arange(0, TILE.rows)
    exists = places < tl.load(counts + expert)
    own_pairs = tl.load(pairs + expert * step_rows + places, mask=exists, other=0).to(tl.int64)

    weight += expert * (OUTPUTS * INPUTS)
    if scales is not None:
        scales += expert * (OUTPUTS * tl.cdiv(INPUTS, GROUP) if GROUP else OUTPUTS)
    sizes = x_rows, OUTPUTS, INPUTS
    sums = multiply(
        x, x_scales, weight, scales, own_pairs // PAIRS_PER_ROW, None, column, sizes, TILE, GROUP
    )
    finish(
        sums,
        own_pairs[:, None],
        exists[:, None],
        column,
        bias=None,
        residual=None,
        deltas=None,
        lora_slots=None,
        result=result,
        num_outputs=OUTPUTS,
        result_width=OUTPUTS // 2 if GATED else OUTPUTS,
        GATED=GATED,
        GELU=GELU,
        ACTIVATION=ACTIVATION,
    )
