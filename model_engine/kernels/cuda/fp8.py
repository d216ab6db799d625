"""FP8 (E4M3) helpers: dynamic quantisation of activations, and conversions inside kernels.

GPUs before Ada have no FP8 type, so there the kernels see bytes and convert them bit by bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, capability, launch_options
from model_engine.kernels.scaled_weight import FP8, QUANT_MAX

_LARGEST = tl.constexpr(QUANT_MAX[FP8])
_INPUTS_PER_PROGRAM = 2048


def has_fp8() -> bool:
    return capability() >= 89


def to_kernel_dtype(tensor: Tensor) -> Tensor:
    """Returns `tensor`, but viewed as bytes if it is FP8 and this GPU has no such type."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not has_fp8() else tensor


def quantize_rows(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Quantises `x` to FP8, with a scale for each `group` consecutive inputs of a row.

    It returns the FP8 numbers and their [groups, rows] scales. No row depends on another.
    """
    num_rows, num_inputs = x.shape
    num_groups = triton.cdiv(num_inputs, group)
    numbers = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(num_groups, num_rows, dtype=torch.float32)
    padded_group = triton.next_power_of_2(group)
    groups_per_program = triton.cdiv(_INPUTS_PER_PROGRAM, padded_group)
    _quantize_kernel[num_rows, triton.cdiv(num_groups, groups_per_program)](
        x,
        numbers,
        scales,
        INPUTS=num_inputs,
        GROUP=group,
        PADDED_GROUP=padded_group,
        GROUPS=groups_per_program,
        **launch_options(),
    )
    return numbers, scales


@triton.jit
def widen_fp8(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts FP8, or its bytes, exactly to `DTYPE`. Any other dtype is returned as it is."""
    if stored.dtype == tl.uint8:
        # The sign, exponent and mantissa, shifted into a float16's, give 1/256 of the number.
        bits = stored.to(tl.uint16)
        half_bits = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16)
        return (half_bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0).to(DTYPE)
    elif stored.dtype == tl.float8e4nv:
        return stored.to(tl.float32).to(DTYPE)
    else:
        return stored


@triton.jit
def to_cache_dtype(numbers: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts `numbers` for a store to a KV cache of `DTYPE`.

    For FP8, or its bytes, it rounds to the nearest, ties to even, and clamps what is too large. Any
    other conversion is left to the store.
    """
    if tl.uint8 == DTYPE or tl.float8e4nv == DTYPE:
        floats = numbers.to(tl.float32)
        magnitude = tl.where(tl.abs(floats) < _LARGEST, tl.abs(floats), _LARGEST)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # The last bit of this sum is worth 2^-9, which is the step between FP8 subnormals.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (floats.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (
            (tl.where(magnitude < 0.015625, subnormal, normal) | sign)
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
    USE_PDL: tl.constexpr,
) -> None:
    """Quantises `GROUPS` groups of one row."""
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    in_group = tl.arange(0, PADDED_GROUP)[None, :]
    inputs = groups[:, None] * GROUP + in_group
    mask = (in_group < GROUP) & (inputs < INPUTS)
    floats = tl.load(x + row * INPUTS + inputs, mask=mask, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(floats), axis=1), 1e-30), _LARGEST)
    scale += 0 * tl.sum(floats, axis=1)  # This passes a NaN on to the scale.
    # Triton's `/` is approximate, and would round a tie between two FP8 numbers unlike PyTorch.
    tl.store(
        numbers + row * INPUTS + inputs,
        tl.div_rn(floats, scale[:, None]).to(tl.float8e4nv),
        mask=mask,
    )
    tl.store(scales + groups * tl.num_programs(0) + row, scale, mask=groups * GROUP < INPUTS)
