"""FP8 on a GPU. Before Ada it has no such type, so there the kernels see bytes, and convert them bit by bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, capability, launch_options
from model_engine.kernels.eight_bits import FP8, LARGEST

_LARGEST = tl.constexpr(LARGEST[FP8])
_GROUPS_PER_PROGRAM = 16


def has_fp8() -> bool:
    return capability() >= 89


def readable(tensor: Tensor) -> Tensor:
    """As a kernel must be given a tensor that may hold FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not has_fp8() else tensor


def quantize_rows(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """FP8 numbers, and a scale for each `group` of a row's inputs. No row depends on another."""
    (rows, inputs), groups = x.shape, triton.cdiv(x.shape[1], group)
    numbers, scales = torch.empty_like(x, dtype=FP8), x.new_empty(rows, groups, dtype=torch.float32)
    _quantize_kernel[rows, triton.cdiv(groups, _GROUPS_PER_PROGRAM)](
        x, numbers, scales, inputs, group, _GROUPS_PER_PROGRAM, **launch_options()
    )
    return numbers, scales


@triton.jit
def widened(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Every FP8 number is exact in each wider dtype."""
    if stored.dtype == tl.uint8:  # its bits, moved to their places in a float16, are 1/256 of it
        bits = stored.to(tl.uint16)
        moved = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16)
        return (moved.to(tl.float16, bitcast=True).to(tl.float32) * 256.0).to(DTYPE)
    elif stored.dtype == tl.float8e4nv:
        return stored.to(tl.float32).to(DTYPE)
    else:
        return stored


@triton.jit
def narrowed(numbers: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For a store to that dtype. To FP8 it rounds to the nearest, ties to even, and holds what is too large."""
    if tl.uint8 == DTYPE or tl.float8e4nv == DTYPE:
        floats = numbers.to(tl.float32)
        size = tl.where(tl.abs(floats) < _LARGEST, tl.abs(floats), _LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # its last bit is worth 2^-9
        sign = (floats.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8).to(DTYPE, bitcast=True)
    else:
        return numbers


@triton.jit
def _quantize_kernel(
    x: tl.tensor,
    numbers: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    inputs = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    floats = tl.load(x + row * INPUTS + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(floats), axis=1), 1e-30) / _LARGEST
    scale += 0 * tl.sum(floats, axis=1)  # so that NaN is passed on
    tl.store(numbers + row * INPUTS + inputs, narrowed(floats / scale[:, None], tl.float8e4nv), mask=inputs < INPUTS)
    tl.store(scales + row * ((INPUTS + GROUP - 1) // GROUP) + groups, scale, mask=groups * GROUP < INPUTS)
