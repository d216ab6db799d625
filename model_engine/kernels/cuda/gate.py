"""Gates: the gated activation of an MLP, like vLLM's `SiluAndMul`, and the product with a gate.

A gate-up matrix is packed with each gate output beside the up output that it scales. One GEMM tile
then has both, so the matmul's epilogue can apply the gate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.activation import (
    CLAMPED_SILU_LIMIT,
    GELU_CUBIC,
    GELU_LINEAR,
    SWIGLU_OAI_ALPHA,
    SWIGLU_OAI_LIMIT,
    Gate,
)
from model_engine.kernels.cuda.launch import await_inputs, launch_options

_PAIRS_PER_PROGRAM = 1024
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)
_SWIGLU_OAI_ALPHA = tl.constexpr(SWIGLU_OAI_ALPHA)
_SWIGLU_OAI_LIMIT = tl.constexpr(SWIGLU_OAI_LIMIT)
_CLAMPED_SILU_LIMIT = tl.constexpr(CLAMPED_SILU_LIMIT)
_GELU = tl.constexpr(Gate.GELU.value)
_SIGMOID = tl.constexpr(Gate.SIGMOID.value)
_SWIGLU_OAI = tl.constexpr(Gate.SWIGLU_OAI.value)
_CLAMPED_SILU = tl.constexpr(Gate.CLAMPED_SILU.value)


def interleave_halves(halves: Tensor) -> Tensor:
    """Interleaves the two halves of a weight's outputs, or of a bias."""
    return halves.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1).contiguous()


def apply_gate(pairs: Tensor, gate: Gate) -> Tensor:
    """Returns `activation(gate) * up` for interleaved columns. It is the unfused form."""
    result = pairs.new_empty(len(pairs), pairs.shape[1] // 2)
    _gate_kernel[len(result), triton.cdiv(result.shape[1], _PAIRS_PER_PROGRAM)](
        pairs,
        result,
        WIDTH=result.shape[1],
        PAIRS=_PAIRS_PER_PROGRAM,
        GATE=gate.value,
        **launch_options(),
    )
    return result


def multiply(x: Tensor, y: Tensor, gate: Gate) -> Tensor:
    """Returns `x * gate(y)`, as `KernelBackend.multiply` specifies."""
    result = torch.empty_like(x)
    width = x.shape[1:].numel()
    _multiply_kernel[len(x), triton.cdiv(width, _PAIRS_PER_PROGRAM)](
        x,
        y,
        result,
        WIDTH=width,
        PAIRS=_PAIRS_PER_PROGRAM,
        Y_IS_COLUMN=y.shape != x.shape,
        GATE=gate.value,
        **launch_options(),
    )
    return result


@triton.jit
def gate_pairs(pairs: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Returns `activation(gate) * up` for a tile of interleaved columns, so half as many."""
    gate, up = pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()
    return _gate_product(gate, up, GATE)


@triton.jit
def _gate_product(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Returns `activation(gate) * up`. Each activation is a multiple of `sigmoid(inner)`."""
    if GATE == _SWIGLU_OAI or GATE == _CLAMPED_SILU:  # noqa: SIM109
        limit: tl.constexpr = _SWIGLU_OAI_LIMIT if GATE == _SWIGLU_OAI else _CLAMPED_SILU_LIMIT
        # Unlike a minimum, these keep NaN.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    inner = gate
    if GATE == _GELU:
        inner = gate * (gate * gate * _GELU_CUBIC + _GELU_LINEAR)
    if GATE == _SWIGLU_OAI:
        inner = gate * _SWIGLU_OAI_ALPHA
        up += 1
    return (1.0 if GATE == _SIGMOID else gate) / (1 + tl.exp(-inner)) * up


@triton.jit
def _multiply_kernel(
    x: tl.tensor,
    y: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    Y_IS_COLUMN: tl.constexpr,
    GATE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)
    offsets = row * WIDTH + columns
    in_row = columns < WIDTH
    values = tl.load(x + offsets, mask=in_row, other=0.0).to(tl.float32)
    if Y_IS_COLUMN:
        factors = tl.load(y + row).to(tl.float32)
    else:
        factors = tl.load(y + offsets, mask=in_row, other=0.0).to(tl.float32)
    products = _gate_product(factors, values, GATE) if GATE else factors * values
    tl.store(result + offsets, products, mask=in_row)


@triton.jit
def _gate_kernel(
    pairs: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    GATE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * PAIRS
    inputs = 2 * first + tl.arange(0, 2 * PAIRS)[None, :]
    outputs = first + tl.arange(0, PAIRS)[None, :]
    loaded = tl.load(pairs + row * (2 * WIDTH) + inputs, mask=inputs < 2 * WIDTH, other=0.0)
    tl.store(
        result + row * WIDTH + outputs,
        gate_pairs(loaded.to(tl.float32), GATE),
        mask=outputs < WIDTH,
    )
