"""The memory behind the host tier's slots."""

import weakref
from contextlib import nullcontext

import torch

from baton.errors import ConfigError
from model_engine.kv_cache.copies import BlockCopy, Move
from model_engine.kv_cache.tensors import KvTensors


def count_host_blocks(num_bytes: int, block_bytes: int) -> int:
    if 0 < num_bytes < block_bytes:
        raise ConfigError(
            f"host_cache_size counts bytes, and {num_bytes} is less than one block ({block_bytes})"
        )
    return num_bytes // block_bytes


class HostTensors:
    """For each cache group, [slots, layers, words], so that a block crosses the bus in one piece."""

    def __init__(self, kv: KvTensors, num_slots: int) -> None:
        self._pools = [kv.words(group) for group in range(len(kv.layout.block_bytes))]
        # Zeros take the pages now, so that a host without them fails at start-up and not under load.
        self._slots = [
            torch.zeros(num_slots, *pool[:, 0].shape, dtype=pool.dtype) for pool in self._pools
        ]
        self._stream = torch.cuda.Stream(kv.device) if kv.device.type == "cuda" else None
        for group, slots in enumerate(self._slots if self._stream else ()):
            if slots.nbytes:
                self._pin(slots)
            # A kernel's first load would wait behind a link's posted receive.
            self.copy([Move(group, to_host, block=0, slot=0) for to_host in (True, False)])

    def copy(self, copy: BlockCopy) -> None:
        """Returns once the data is in place. On a GPU it has a stream of its own."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for group, to_host, block, slot in copy:
                in_pool = self._pools[group][:, block]
                on_host = self._slots[group][slot]
                target, source = (on_host, in_pool) if to_host else (in_pool, on_host)
                target.copy_(source, non_blocking=True)
        if self._stream:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _pin(self, slots: torch.Tensor) -> None:
        """In place, because torch's allocator of pinned memory rounds a size up to a power of two."""
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(slots.data_ptr(), slots.nbytes, 0)):
            raise ConfigError(
                f"host_cache_size: {slots.nbytes >> 20} MiB cannot be pinned (CUDA error {error})"
            )
        weakref.finalize(self, runtime.cudaHostUnregister, slots.data_ptr())
