"""The activation functions and gates of `kernels/activation.py`, on vectors."""

from model_engine.kernels.activation import (
    CLAMPED_SILU_LIMIT,
    GELU_CUBIC,
    GELU_LINEAR,
    SWIGLU_OAI_ALPHA,
    SWIGLU_OAI_LIMIT,
    Activation,
    Gate,
)
from model_engine.kernels.cpu.jit import jit_helper
from model_engine.kernels.cpu.vectors import LOG2_E, Vector, at_least, at_most, exp2, fma, gelu


@jit_helper
def activate(activation: int, x: Vector) -> Vector:
    """Applies an `Activation` other than NONE."""
    if activation == Activation.GELU.value:
        return gelu(x)
    rectified = at_least(x, 0.0)
    return rectified * rectified if activation == Activation.RELU2.value else rectified


@jit_helper
def apply_gate(kind: int, gate: Vector, up: Vector) -> Vector:
    """Returns `f(gate) * up` for a `Gate` other than NONE. Each f is a multiple of a sigmoid."""
    sigmoid_input = gate
    if kind == Gate.GELU.value:
        sigmoid_input = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR)
    elif kind == Gate.SIGMOID.value:
        return sigmoid(gate) * up
    elif kind == Gate.SWIGLU_OAI.value:
        gate = at_most(gate, SWIGLU_OAI_LIMIT)
        up = at_least(at_most(up, SWIGLU_OAI_LIMIT), -SWIGLU_OAI_LIMIT) + 1.0
        sigmoid_input = gate * SWIGLU_OAI_ALPHA
    elif kind == Gate.CLAMPED_SILU.value:
        gate = at_most(gate, CLAMPED_SILU_LIMIT)
        up = at_least(at_most(up, CLAMPED_SILU_LIMIT), -CLAMPED_SILU_LIMIT)
        sigmoid_input = gate
    return gate / (1.0 + exp2(sigmoid_input * -LOG2_E)) * up


@jit_helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@jit_helper
def softplus(x: Vector) -> Vector:
    """Returns log(1 + e^x), as `relu(x) + log(1 + t)` with t = e^-|x|.

    That logarithm is 2 atanh(t / (2 + t)), whose series converges quickly for t up to 1.
    """
    t = exp2(at_least(x, 0.0 - x) * -LOG2_E)
    s = t / (2.0 + t)
    square = s * s
    series = fma(square, 2 / 13, 2 / 11)
    for coefficient in (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0):
        series = fma(square, series, coefficient)
    return fma(s, series, at_least(x, 0.0))
