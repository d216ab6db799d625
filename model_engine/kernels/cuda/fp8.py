"""FP8 on a GPU. Before Ada it has no such type, so there the kernels see bytes, and convert them bit by bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, capability, launch_options
from model_engine.quantization.scaled_weight import FP8, LARGEST

_LARGEST = tl.constexpr(LARGEST[FP8])
_INPUTS_PER_PROGRAM = 2048


def has_fp8() -> bool:
    return capability() >= 89


def readable(tensor: Tensor) -> Tensor:
    """As a kernel must be given a tensor that may hold FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not has_fp8() else tensor


def quantize_rows(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """FP8 numbers, and [groups, rows] scales, one for each `group` of a row's inputs. No row depends on another."""
    rows, inputs = x.shape
    groups = triton.cdiv(inputs, group)
    numbers = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(groups, rows, dtype=torch.float32)
    padded_group = triton.next_power_of_2(group)
    groups_per_program = triton.cdiv(_INPUTS_PER_PROGRAM, padded_group)
    _quantize_kernel[rows, triton.cdiv(groups, groups_per_program)](
        x, numbers, scales, inputs, group, padded_group, groups_per_program, **launch_options()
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
        return (
            (tl.where(size < 0.015625, subnormal, normal) | sign)
            .to(tl.uint8)
            .to(DTYPE, bitcast=True)
        )
    else:
        return numbers


@triton.jit
def _quantize_kernel(
    x: tl.tensor,
    numbers: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    within = tl.arange(0, PADDED_GROUP)[None, :]
    inputs = groups[:, None] * GROUP + within
    present = (within < GROUP) & (inputs < INPUTS)
    floats = tl.load(x + row * INPUTS + inputs, mask=present, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(floats), axis=1), 1e-30), _LARGEST)
    scale += 0 * tl.sum(floats, axis=1)  # so that NaN is passed on
    # Triton's `/` is approximate, and would round a tie between two FP8 numbers unlike PyTorch.
    tl.store(
        numbers + row * INPUTS + inputs,
        tl.div_rn(floats, scale[:, None]).to(tl.float8e4nv),
        mask=present,
    )
    tl.store(scales + groups * tl.num_programs(0) + row, scale, mask=groups * GROUP < INPUTS)
