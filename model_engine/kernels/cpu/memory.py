"""Memory for weights and activations, aligned to cache lines."""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

_LINE_BYTES = 64
_ARENA_BYTES = 64 << 20


def aligned_floats(count: int) -> np.ndarray:
    """The line before the array can be read too."""
    memory = np.empty(4 * count + 2 * _LINE_BYTES, np.uint8)
    start = _LINE_BYTES + -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + 4 * count].view(np.float32)


class WeightArena:
    """Lays matrices end to end in large arrays, for which NumPy asks for huge pages."""

    def __init__(self) -> None:
        self._free = aligned_floats(0)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The tensor must fill whole cache lines, for the next one to be aligned."""
        floats = math.prod(shape) * dtype.itemsize // 4
        if floats > len(self._free):
            self._free = aligned_floats(max(floats, _ARENA_BYTES // 4))
        taken = self._free[:floats]
        self._free = self._free[floats:]
        return torch.from_numpy(taken).view(dtype).view(shape)


class ActivationPool:
    """Hands out a tensor's memory again once Python has dropped the tensor, and frees none while it lives."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, *shape: int) -> Tensor:
        free = self._free[math.prod(shape)]
        memory = free.pop() if free else aligned_floats(math.prod(shape))
        view = memory.reshape(shape)
        weakref.finalize(view, free.append, memory)
        return torch.from_numpy(view)
