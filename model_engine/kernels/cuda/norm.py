"""RMS norm and layer norm.

One program handles one row, or one of its groups, so the batch cannot change the order of sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.tiles import ROWWISE_WARPS

_VECTOR_BYTES = 16


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None) -> Tensor:
    return _norm(x, weight, bias=None, epsilon=epsilon, residual=residual)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _norm(x, weight, bias, epsilon, residual=None)


def _norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None
) -> Tensor:
    """Runs a layer norm if there is a `bias`, and otherwise an RMS norm."""
    # For a misaligned view, Triton would compile a variant that splits the sum among threads
    # differently.
    if x.data_ptr() % _VECTOR_BYTES:
        x = x.clone()
    width = weight.shape[-1]
    result = torch.empty_like(x)
    _norm_kernel[(x.numel() // width,)](
        x,
        weight,
        bias,
        residual,
        result,
        EPSILON=epsilon,
        GROUPS=weight.numel() // width,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=ROWWISE_WARPS,
        **launch_options(),
    )
    return result


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Normalises one row. A layer norm is an RMS norm of the centred row, plus a bias."""
    await_inputs(USE_PDL)
    columns = tl.arange(0, PADDED_WIDTH)
    in_row = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, mask=in_row, other=0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(in_row, row - tl.sum(row, axis=0) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(row * row, axis=0) / WIDTH + EPSILON)
    weight += tl.program_id(0) % GROUPS * WIDTH
    normed = row * scale * tl.load(weight + columns, mask=in_row)
    if bias is not None:
        normed += tl.load(bias + columns, mask=in_row)
    if residual is not None:
        normed += tl.load(residual + offsets, mask=in_row).to(tl.float32)
    tl.store(result + offsets, normed, mask=in_row)
