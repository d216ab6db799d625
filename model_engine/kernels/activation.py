"""The activation functions that the kernels can fuse into a matmul, with a gate or without."""

import math
from enum import IntEnum

# GELU's tanh approximation is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

SWIGLU_OAI_ALPHA = 1.702
SWIGLU_OAI_LIMIT = 7.0
CLAMPED_SILU_LIMIT = 10.0


class Gate(IntEnum):
    """How a gated MLP combines the outputs of its gate and up projections: `f(gate) * up`.

    The two with a limit first clamp `gate` from above, and `up` from both sides.
    """

    NONE = 0
    SILU = 1  # SwiGLU
    GELU = 2  # GeGLU, with the tanh approximation
    SIGMOID = 3  # only `multiply` takes it
    SWIGLU_OAI = 4  # gpt-oss: gate * sigmoid(SWIGLU_OAI_ALPHA * gate) * (up + 1), with a limit
    CLAMPED_SILU = 5  # DeepSeek V4: SwiGLU with a limit


class Activation(IntEnum):
    """The activation of an MLP that has no gate. GELU is the exact form, with erf."""

    NONE = 0
    RELU = 1
    GELU = 2
    RELU2 = 3  # the square of ReLU
