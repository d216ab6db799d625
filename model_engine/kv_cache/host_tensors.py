"""The host tier's memory, and the copies between it and the block pools."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from baton.errors import ConfigError
from baton.messages import KvFormat
from model_engine.kv_cache.copies import BlockCopy, BlockMove
from model_engine.kv_cache.state_policy import TOKENS_PER_CACHED_STATE
from model_engine.kv_cache.tensors import KvTensors


def count_host_blocks(num_bytes: int, kv_format: KvFormat) -> list[int]:
    """Returns how many blocks of each cache group fit in `host_cache_size`, which the ranks share.

    States get their part of the bytes by the pool's rule, but between a quarter and a half.
    """
    size = kv_format.tokens_per_block
    group_bytes = [
        sum(kv_format.count_bytes(part, group, size) for part in kv_format.parts)
        for group in range(len(kv_format.layer_groups))
    ]
    if 0 < num_bytes < sum(group_bytes):
        raise ConfigError(
            f"host_cache_size counts bytes, and {num_bytes} is less than "
            f"one block ({sum(group_bytes)})"
        )
    if kv_format.state_group is None or not num_bytes:
        return [num_bytes // sum(group_bytes)] * len(group_bytes)
    state_bytes = group_bytes.pop()
    block_bytes = sum(group_bytes)
    share = state_bytes / (state_bytes + block_bytes * TOKENS_PER_CACHED_STATE / size)
    num_states = max(1, int(num_bytes * min(max(share, 1 / 4), 1 / 2)) // state_bytes)
    num_blocks = (num_bytes - num_states * state_bytes) // block_bytes
    return [num_blocks] * len(group_bytes) + [num_states]


class HostTensors:
    """One rank's host tier: a tensor for each of its KV tensors, pinned if those are on a GPU.

    Each is [slots, layers, words], so that a block crosses the bus in one transfer.
    """

    def __init__(self, kv: KvTensors, num_slots: Sequence[int]) -> None:
        """`num_slots` has a count for each cache group."""
        # For each group, this pairs each of its pools with that pool's slots. Zeroing takes the
        # pages now, so a host that lacks them fails at start-up, not under load.
        self._groups: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        for stacks, count in zip(kv.stacks, num_slots, strict=True):
            pools = [stack.words for stack in stacks]
            slots = [torch.zeros(count, *pool[:, 0].shape, dtype=pool.dtype) for pool in pools]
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
