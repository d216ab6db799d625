"""What an MLP does between its two products."""

import math
from enum import IntEnum

GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Gate(IntEnum):
    """Both are `x * sigmoid(y)`: y is x for SiLU, and a cubic in x for GELU's tanh form."""

    NONE = 0
    SILU = 1
    GELU = 2


class Activation(IntEnum):
    """Of an MLP that has no gate. GELU is the exact form, with erf."""

    NONE = 0
    RELU = 1
    GELU = 2
