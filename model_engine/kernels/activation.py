"""The gates of an MLP. Both are `x * sigmoid(y)`: y is x for SiLU, and a cubic in x for GELU's tanh form."""

import math
from enum import IntEnum

GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Gate(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
