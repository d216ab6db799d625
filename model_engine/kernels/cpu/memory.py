"""Allocators for packed weights and activations, which align them to cache lines."""

import math
import weakref
from collections import defaultdict
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_LINE_BYTES = 64
_ARENA_BYTES = 64 << 20


def aligned_floats(count: int) -> np.ndarray:
    """Allocates an uninitialised float32 array that starts on a cache line.

    The line before the array is readable too, which the micro-kernel's `may_read_before` relies on.
    """
    memory = np.empty(4 * count + 2 * _LINE_BYTES, np.uint8)
    start = _LINE_BYTES + -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + 4 * count].view(np.float32)


class WeightStore(Protocol):
    """Where packed weights are kept."""

    def store(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy that starts on a cache line. It must fill whole lines too."""


class WeightArena:
    """A process's own `WeightStore`, over arrays large enough that NumPy asks for huge pages."""

    def __init__(self) -> None:
        self._free = aligned_floats(0)

    def store(self, tensor: Tensor) -> Tensor:
        num_floats = tensor.nbytes // 4
        if num_floats > len(self._free):
            self._free = aligned_floats(max(num_floats, _ARENA_BYTES // 4))
        memory = self._free[:num_floats]
        self._free = self._free[num_floats:]
        return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor)


class ActivationPool:
    """The allocator of a recording's float32 activations, like a CUDA graph's memory pool.

    It reuses a tensor's memory once Python has dropped the tensor. It frees nothing while the pool
    lives, so the addresses in a recording stay valid.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, *shape: int) -> Tensor:
        free = self._free[math.prod(shape)]
        memory = free.pop() if free else aligned_floats(math.prod(shape))
        view = memory.reshape(shape)
        weakref.finalize(view, free.append, memory)
        return torch.from_numpy(view)
