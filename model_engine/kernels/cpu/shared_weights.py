"""Keeps one copy of each packed weight for all of a cluster's ranks on a machine.

Every rank packs every weight that it needs, and then looks for the same bytes in the shared memory.
So ranks with other shards, dtypes or checkpoints need no agreement, and never get a wrong weight.

The memory has an index of `_ENTRY`s, and then the weights. Both only grow. An entry is written
after its weight, so a rank that dies in between leaves nothing that another would use.
"""

import ctypes
import mmap
import os
import struct
import weakref
import zlib

import torch
from torch import Tensor

from baton.errors import ConfigError
from model_engine.kernels.cpu.memory import WeightArena
from model_engine.kernels.cpu.shared_memory import CORE_TABLE_BYTES, SharedMemory

_ENTRY = struct.Struct("qqq")  # a weight's offset, its size, and its CRC-32
_INDEX_START = CORE_TABLE_BYTES
_WEIGHTS_START = 64 << 20  # the index's unused part takes no memory
_HUGE_PAGE_BYTES = 2 << 20
_WINDOW_BYTES = 256 << 20
# Python's mmap module lacks these, which are from Linux's mman-common.h.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class SharedWeights:
    """A `WeightStore` in shared memory. Its tensors are mapped read-only.

    A weight that the memory lacks, and that this rank may not add, goes to memory of its own.
    """

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._own_weights = WeightArena()
        self._offsets: dict[tuple[int, int], int] = {}  # by size and checksum
        self._index_end = _INDEX_START
        self._weights_end = _WEIGHTS_START
        self._window = torch.empty(0, dtype=torch.uint8)
        self._window_start = 0

    def store(self, tensor: Tensor) -> Tensor:
        data = tensor.contiguous().view(torch.uint8).flatten()
        key = len(data), zlib.crc32(data.numpy().data)
        with self._memory.locked():
            self._read_new_entries()
            if key not in self._offsets and self._memory.may_add_weights:
                self._append(data, key)
        # Comparing is slow, so it is done without the lock.
        stored = self._find(data, key)
        if stored is None:
            return self._own_weights.store(tensor)
        _request_huge_pages(stored)
        return stored.view(tensor.dtype).view(tensor.shape)

    def _read_new_entries(self) -> None:
        while True:
            entry = os.pread(self._memory.descriptor, _ENTRY.size, self._index_end)
            if not any(entry):
                return
            offset, size, checksum = _ENTRY.unpack(entry)
            self._offsets[size, checksum] = offset
            self._index_end += _ENTRY.size
            self._weights_end = offset + size

    def _find(self, data: Tensor, key: tuple[int, int]) -> Tensor | None:
        """Returns the stored weight with this key, if there is one and all its bytes are these."""
        if key not in self._offsets:
            return None
        stored = self._map(self._offsets[key], len(data))
        return stored if torch.equal(stored.view(torch.int64), data.view(torch.int64)) else None

    def _append(self, data: Tensor, key: tuple[int, int]) -> None:
        """Writes a weight and its entry. The caller holds the lock."""
        if self._index_end + 2 * _ENTRY.size > _WEIGHTS_START:
            raise ConfigError("this machine's workers have too many weights to share")
        descriptor = self._memory.descriptor
        offset = self._weights_end
        num_written = 0
        while num_written < len(data):  # Linux writes at most 2 GiB at a time
            num_written += os.pwrite(
                descriptor, data[num_written:].numpy().data, offset + num_written
            )
        os.pwrite(descriptor, _ENTRY.pack(offset, *key), self._index_end)
        self._read_new_entries()

    def _map(self, offset: int, size: int) -> Tensor:
        """Returns these bytes. As with `aligned_floats`, the ones before are readable too."""
        if not self._window_start < offset <= self._window_start + len(self._window) - size:
            self._window_start = (offset - 1) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
            window_bytes = max(_WINDOW_BYTES, offset + size - self._window_start)
            self._window = _map_aligned(self._memory.descriptor, self._window_start, window_bytes)
        start = offset - self._window_start
        return self._window[start : start + size]


def _map_aligned(descriptor: int, offset: int, size: int) -> Tensor:
    """Maps a part of a file at the start of a huge page, until its last tensor has been dropped."""
    reserved_bytes = size + _HUGE_PAGE_BYTES
    reserved = _mmap(0, reserved_bytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address = reserved + -reserved % _HUGE_PAGE_BYTES
    _mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
    buffer = (ctypes.c_char * size).from_address(address)
    # At exit, a thread may still be computing with the weights.
    weakref.finalize(buffer, _libc.munmap, reserved, reserved_bytes).atexit = False
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _mmap(*arguments: int) -> int:
    address = _libc.mmap(*arguments)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _request_huge_pages(weight: Tensor) -> None:
    """Asks for a huge page for each that ends within the weight. Linux before 6.1 declines.

    Shared memory does not get them by default, and decoding reads every weight in every step.
    """
    start = weight.data_ptr() // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    end = (weight.data_ptr() + len(weight)) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    _libc.madvise(start, end - start, _MADV_COLLAPSE)
