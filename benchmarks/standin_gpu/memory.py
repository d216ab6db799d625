"""Tracks whether a tensor is in pageable, pinned or device memory on the stand-in GPU.

All of it is really host memory, so the kind is a mark on the tensor's storage.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor

HAS_DATA = os.environ.get("TRITON_INTERPRET") == "1"
TOTAL_BYTES = (2 if HAS_DATA else 80) << 30

_MAP_NORESERVE = 0x4000  # Linux's value; the mmap module names it only from Python 3.13
_MIN_MAPPED_BYTES = 1 << 30  # an allocation this large is mapped without reserving memory

registered_addresses: set[int] = set()  # of host memory that was pinned in place


class MemoryKind(Enum):
    """The kind of memory that a tensor would be in on a machine with a GPU."""

    PAGEABLE = "pageable"
    PINNED = "pinned"
    DEVICE = "device"


class DeviceAllocation:
    """A storage's claim on device memory, whose bytes count for as long as the storage lives."""

    total_bytes = 0
    reserved_bytes = 0  # the most since the cache was emptied, as torch's allocator would keep it

    def __init__(self, num_bytes: int) -> None:
        self._num_bytes = num_bytes
        type(self).total_bytes += num_bytes
        type(self).reserved_bytes = max(self.reserved_bytes, self.total_bytes)
        if self.total_bytes > TOTAL_BYTES:
            raise torch.OutOfMemoryError(f"the stand-in GPU has no room for {num_bytes} more bytes")

    def __del__(self) -> None:
        type(self).total_bytes -= self._num_bytes


@contextmanager
def as_host_memory() -> Iterator[None]:
    """Turns the stand-in's modes off, so that torch sees each tensor as the CPU tensor it is."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def memory_of(tensor: Tensor) -> MemoryKind:
    storage = tensor.untyped_storage()
    if registered_addresses and storage.data_ptr() in registered_addresses:
        return MemoryKind.PINNED
    return getattr(storage, "standin_memory", MemoryKind.PAGEABLE)


def mark_memory(tensor: Tensor, memory: MemoryKind) -> Tensor:
    """Records the kind of memory that a tensor's storage is in, and returns the tensor."""
    storage: Any = tensor.untyped_storage()
    if memory is MemoryKind.DEVICE and not hasattr(storage, "standin_allocation"):
        storage.standin_allocation = DeviceAllocation(storage.nbytes())
    storage.standin_memory = memory
    return tensor


def allocate_on_device(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a device tensor that takes no host memory until it is written to."""
    last_offset = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    num_bytes = dtype.itemsize * (1 + last_offset)
    if num_bytes < _MIN_MAPPED_BYTES:
        return mark_memory(torch.empty_strided(shape, strides, dtype=dtype), MemoryKind.DEVICE)
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mark_memory(
        torch.frombuffer(pages, dtype=dtype).as_strided(shape, strides), MemoryKind.DEVICE
    )


def fill_with_garbage(tensor: Tensor) -> None:
    """Fills a tensor whose contents a GPU would leave undefined: with NaN, or -1 for integers."""
    if HAS_DATA:
        torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0xFF)
