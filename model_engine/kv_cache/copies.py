"""Copies between the pool and the host. They run beside the steps, block by block, in the order of this queue."""

from typing import NamedTuple


class Move(NamedTuple):
    group: int
    to_host: bool
    block: int
    slot: int


BlockCopy = list[Move]  # it is done, and waited for, as a whole


class CopyQueue:
    """A ticket is a copy's number. Nothing else may touch a block until its last copy is done."""

    def __init__(self) -> None:
        self.num_done = 0
        self._num_made = 0
        self._untaken: list[BlockCopy] = []
        self._is_open = False

    @property
    def is_busy(self) -> bool:
        return self.num_done < self._num_made

    def add(self, group: int, to_host: bool, block: int, slot: int) -> int:
        """Gives the ticket."""
        if not self._is_open:
            self._untaken.append([])
            self._num_made = self._num_made + 1
            self._is_open = True
        self._untaken[-1].append(Move(group, to_host, block, slot))
        return self._num_made

    def cut(self) -> None:
        """Those who wait for the moves so far will not wait for later ones."""
        self._is_open = False

    def take(self) -> list[BlockCopy]:
        copies = self._untaken
        self._untaken = []
        self._is_open = False
        return copies
