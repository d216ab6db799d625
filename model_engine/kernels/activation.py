"""The activation functions that the kernels can fuse into a matmul, with a gate or without."""

import math
from enum import IntEnum

# GELU's tanh approximation is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Gate(IntEnum):
    """The activation of a gated MLP: SiLU for SwiGLU, or GELU's tanh approximation for GeGLU.

    Both are `x * sigmoid(y)`: y is x for SiLU, and a cubic in x for GELU.
    """

    NONE = 0
    SILU = 1
    GELU = 2


class Activation(IntEnum):
    """The activation of an MLP that has no gate. GELU is the exact form, with erf."""

    NONE = 0
    RELU = 1
    GELU = 2
