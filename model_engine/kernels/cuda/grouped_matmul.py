"""Products with FP8 weights, with experts' weights, or both. As in matmul.py, no sum depends on the batch.

A tile's rows all take one expert. FP8 inputs are summed a stretch at a time, and each stretch is scaled and added in
float32, because the tensor cores' own FP8 sums keep too few bits.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.activation import Gate
from model_engine.kernels.cuda import fp8
from model_engine.kernels.cuda.fp8 import widened
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.matmul import finish
from model_engine.kernels.cuda.routing import Routing
from model_engine.kernels.reference import DenseMatrix

_ROWS = 64  # of every tile, so that one tensor core instruction does all the rounding
_LONGEST_STRETCH = 128  # of inputs
_SHORTEST_FP8_STRETCH = 32
_FEW_TILES = 512  # narrower tiles then keep more multiprocessors reading


def grouped_linear(
    x: Tensor,
    matrix: DenseMatrix,
    residual: Tensor | None = None,
    deltas: Tensor | None = None,
    lora_slots: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """With a routing, the result has a row for each pair, and `x` has one for each pair or for each of the step's."""
    outputs, inputs = matrix.weight.shape[-2:]
    num_rows, num_experts = (routing.shares.numel(), len(routing.counts)) if routing else (len(x), 1)
    result, is_exact = x.new_empty(num_rows, outputs // 2 if matrix.gate else outputs), x.element_size() == 4
    groups = 0 if matrix.scales is None else matrix.scales.shape[-1]
    stretch = math.gcd(32 if is_exact else _LONGEST_STRETCH if groups else 64, matrix.group if groups > 1 else 0)
    x_scales = None
    if groups and fp8.has_fp8() and not is_exact and stretch >= _SHORTEST_FP8_STRETCH:
        x, x_scales = fp8.quantize_rows(x, stretch)
    busy_experts = min(num_rows, num_experts)
    tiles_down = busy_experts + (num_rows - busy_experts) // _ROWS
    tile_outputs = 64 if is_exact or (not routing and tiles_down * outputs < _FEW_TILES * 64) else 128
    _grouped_kernel[(tiles_down * triton.cdiv(outputs, tile_outputs),)](
        x,
        x_scales,
        fp8.readable(matrix.weight),
        matrix.scales,
        *(routing[1:] if routing else (None, None)),
        matrix.bias,
        residual,
        deltas,
        lora_slots,
        result,
        len(routing.shares) if routing else num_rows,
        SHAPE=tuple(map(tl.constexpr, (outputs, inputs, result.shape[1]))),
        TILE=tuple(map(tl.constexpr, (_ROWS, tile_outputs, stretch))),
        GROUP=matrix.group if groups > 1 else inputs,
        EXPERTS=num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        PAIRS_PER_ROW=num_rows // len(x),
        GATED=bool(matrix.gate),
        GELU=matrix.gate == Gate.GELU,
        ACTIVATION=matrix.activation.value,
        num_warps=4,
        num_stages=3,
        **launch_options(),
    )
    return result


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    deltas: tl.tensor,
    lora_slots: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    SHAPE: tl.tuple,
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
    OUTPUTS: tl.constexpr = SHAPE[0]
    INPUTS: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = TILE[0]
    STRETCH: tl.constexpr = TILE[2]
    # Programs that run together have the same outputs, so that an expert's weights are read from memory once.
    tiles_down = tl.num_programs(0) // tl.cdiv(OUTPUTS, TILE[1])
    tile, column = tl.program_id(0) % tiles_down, tl.program_id(0) // tiles_down
    if pairs is None:
        expert, rows = 0, tile * ROWS + tl.arange(0, ROWS)
        exists = rows < num_rows
    else:
        each = tl.arange(0, PADDED_EXPERTS)
        tiles = tl.cdiv(tl.load(counts + each, mask=each < EXPERTS, other=0), ROWS)
        is_earlier = tl.cumsum(tiles) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        exists = places < tl.load(counts + expert)
        rows = tl.load(pairs + expert * num_rows + places, mask=exists, other=0)

    # Rows and outputs past the end read the first ones, and are not stored.
    rows, outputs = tl.where(exists, rows, 0).to(tl.int64)[:, None], column * TILE[1] + tl.arange(0, TILE[1])
    lines = tl.where(outputs < OUTPUTS, outputs, 0).to(tl.int64)[None, :] + expert * OUTPUTS
    sums = tl.zeros([ROWS, TILE[1]], tl.float32)
    for first in range(0, INPUTS, STRETCH):
        inputs = first + tl.arange(0, STRETCH)
        is_inside = inputs < INPUTS if INPUTS % STRETCH else tl.full([STRETCH], True, tl.int1)
        left = tl.load(x + rows // PAIRS_PER_ROW * INPUTS + inputs[None, :], mask=is_inside[None, :], other=0.0)
        right = tl.load(weight + lines * INPUTS + inputs[:, None], mask=is_inside[:, None], other=0.0)
        if scales is None:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        else:
            scale = tl.load(scales + lines * tl.cdiv(INPUTS, GROUP) + first // GROUP)
            if x_scales is None:
                right = widened(right, left.dtype)
            else:
                scale *= tl.load(x_scales + rows // PAIRS_PER_ROW * tl.cdiv(INPUTS, STRETCH) + first // STRETCH)
            sums = tl.fma(tl.dot(left, right, input_precision="ieee"), scale, sums)
    finish(
        sums,
        rows,
        exists[:, None],
        column,
        bias,
        residual,
        deltas,
        lora_slots,
        result,
        OUTPUTS,
        SHAPE[2],
        GATED,
        GELU,
        ACTIVATION,
    )
