"""The host tier's memory, and the copies between it and the block pools."""

import weakref
from contextlib import nullcontext

import torch

from baton.errors import ConfigError
from model_engine.kv_cache.copies import BlockCopy, BlockMove
from model_engine.kv_cache.tensors import KvTensors


def count_host_blocks(num_bytes: int, block_bytes: int) -> int:
    """Returns how many blocks fit in `host_cache_size` bytes."""
    if 0 < num_bytes < block_bytes:
        raise ConfigError(
            f"host_cache_size counts bytes, and {num_bytes} is less than one block ({block_bytes})"
        )
    return num_bytes // block_bytes


class HostTensors:
    """One rank's host tier: a tensor for each of its KV tensors, pinned if those are on a GPU.

    Each is [slots, layers, words], so that a block crosses the bus in one transfer.
    """

    def __init__(self, kv: KvTensors, num_slots: int) -> None:
        # For each group, this pairs each of its pools with that pool's slots. Zeroing takes the
        # pages now, so a host that lacks them fails at start-up, not under load.
        self._groups: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        for stacks in kv.stacks:
            pools = [stack.words for stack in stacks]
            slots = [torch.zeros(num_slots, *pool[:, 0].shape, dtype=pool.dtype) for pool in pools]
            self._groups.append(list(zip(pools, slots, strict=True)))
        self._stream = torch.cuda.Stream(kv.device) if kv.device.type == "cuda" else None
        if self._stream:
            for group, pairs in enumerate(self._groups):
                for _, on_host in pairs:
                    self._pin(on_host)
                # This loads the copy kernels. Later, that would wait behind a posted KV receive.
                self.copy([BlockMove(group, to_host, block=0, slot=0) for to_host in (True, False)])

    def copy(self, copy: BlockCopy) -> None:
        """Runs a copy's moves, and waits for them. On a GPU they have a stream of their own."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for group, to_host, block, slot in copy:
                for pool, slots in self._groups[group]:
                    if to_host:
                        slots[slot].copy_(pool[:, block], non_blocking=True)
                    else:
                        pool[:, block].copy_(slots[slot], non_blocking=True)
        if self._stream:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _pin(self, slots: torch.Tensor) -> None:
        """Pins a tensor in place, because torch's pinned allocator rounds up to a power of two."""
        runtime = torch.cuda.cudart()
        error = int(runtime.cudaHostRegister(slots.data_ptr(), slots.nbytes, 0))
        if error:
            raise ConfigError(
                f"host_cache_size: {slots.nbytes >> 20} MiB cannot be pinned (CUDA error {error})"
            )
        weakref.finalize(self, runtime.cudaHostUnregister, slots.data_ptr())
