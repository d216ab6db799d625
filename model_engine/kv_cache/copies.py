"""The queue of copies between the block pools and the host tier.

The worker runs them in order, beside the steps, with HostTensors.copy.
"""

from typing import NamedTuple


class BlockMove(NamedTuple):
    """One block's offload to a slot of the host tier, or its onboarding from one."""

    group: int
    to_host: bool
    block: int
    slot: int


# A batch of moves, which is run and waited for as a whole.
BlockCopy = list[BlockMove]


class CopyQueue:
    """Gathers moves into copies, and numbers the copies from 1. That number is a copy's *ticket*.

    Nothing else may touch a block until `num_done` has reached the ticket of its last copy.
    """

    def __init__(self) -> None:
        self.num_done = 0
        self._num_queued = 0
        self._untaken: list[BlockCopy] = []
        self._is_open = False  # whether the next move joins the last copy

    @property
    def is_busy(self) -> bool:
        return self.num_done < self._num_queued

    def add(self, group: int, to_host: bool, block: int, slot: int) -> int:
        """Queues a move, and returns the ticket of the copy that it is in."""
        if not self._is_open:
            self._untaken.append([])
            self._num_queued += 1
            self._is_open = True
        self._untaken[-1].append(BlockMove(group, to_host, block, slot))
        return self._num_queued

    def close_copy(self) -> None:
        """Ends the current copy, so that whoever waits for it does not wait for later moves."""
        self._is_open = False

    def take(self) -> list[BlockCopy]:
        """Returns the copies that were queued since the last call."""
        copies = self._untaken
        self._untaken = []
        self._is_open = False
        return copies
