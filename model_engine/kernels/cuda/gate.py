"""The gated activation of an MLP (SwiGLU or GeGLU), like vLLM's `SiluAndMul`.

A gate-up matrix is packed with each gate output beside the up output that it scales. One GEMM tile
then has both, so the matmul's epilogue can apply the gate.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.activation import GELU_CUBIC, GELU_LINEAR, Gate
from model_engine.kernels.cuda.launch import await_inputs, launch_options

_PAIRS_PER_PROGRAM = 1024
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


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
        GELU=gate == Gate.GELU,
        **launch_options(),
    )
    return result


@triton.jit
def gate_pairs(pairs: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """Returns `activation(gate) * up` for a tile of interleaved columns, so half as many.

    SiLU and the tanh form of GELU are both `gate * sigmoid(inner)`.
    """
    gate, up = pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()
    inner = gate * (gate * gate * _GELU_CUBIC + _GELU_LINEAR) if GELU else gate
    return gate / (1 + tl.exp(-inner)) * up


@triton.jit
def _gate_kernel(
    pairs: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    GELU: tl.constexpr,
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
        gate_pairs(loaded.to(tl.float32), GELU),
        mask=outputs < WIDTH,
    )
