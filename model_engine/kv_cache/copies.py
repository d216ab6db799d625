"""Copies between the pool and the host. They run beside the steps, one after another, in the order of this queue."""

from typing import NamedTuple


class BlockCopy(NamedTuple):
    group: int
    to_host: bool
    pairs: list[tuple[int, int]]  # of a block and a slot, also in order


class CopyQueue:
    """A ticket is a copy's number. Nothing else may touch a block until its last copy is done."""

    def __init__(self) -> None:
        self.num_done = 0
        self._num_made = 0
        self._untaken: list[BlockCopy] = []

    @property
    def is_busy(self) -> bool:
        return self.num_done < self._num_made

    def add(self, group: int, to_host: bool, block: int, slot: int) -> int:
        """Gives the ticket."""
        if not self._untaken or self._untaken[-1][:2] != (group, to_host):
            self._untaken.append(BlockCopy(group, to_host, []))
            self._num_made += 1
        self._untaken[-1].pairs.append((block, slot))
        return self._num_made

    def take(self) -> list[BlockCopy]:
        copies, self._untaken = self._untaken, []
        return copies
