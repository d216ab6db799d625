"""Which entries of a block table a cache group needs, given its attention window.

A table always has an entry for each block of its sequence. Those that the window has left behind are NO_BLOCK. A prompt
that is longer than a window and a chunk gets only that many blocks, and its table goes round and round this *ring*.
So a prompt has all the blocks that it needs from the start, as it does without a window.
"""

import sys
from collections.abc import Callable, Sequence

from baton.config import MAX_DRAFT_LENGTH
from baton.messages import SlidingWindow

NO_BLOCK = -1
# a smaller pool has one block for its prefix cache to so many of the widest group's
_CACHED_SHARE = 8


class SlidingWindowPolicy:
    def __init__(
        self, window: SlidingWindow | None, tokens_per_block: int, max_chunk: int = 1
    ) -> None:
        self.window = window
        self._block_size = tokens_per_block
        self._size, sinks = window or SlidingWindow(sys.maxsize)
        self._num_sinks = self._blocks_for(sinks)
        self._ring = max(
            self._blocks_for(self._size + max_chunk), self._blocks_for(self._size - 1) + 1
        )
        self.decode_blocks = (
            self._num_sinks
            + self._blocks_for(self._size + min(max_chunk, MAX_DRAFT_LENGTH + 1))
            + 1
        )  # at most
        self.prompt_blocks = self.decode_blocks + self._ring  # likewise, with its hits
        self.max_in_use = sys.maxsize  # that its pool is sized for

    def pool_size(self, num_blocks: int) -> int:
        """Where the widest group has so many."""
        return min(num_blocks, self.max_in_use + num_blocks // _CACHED_SHARE)

    def hidden_from(self, position: int) -> range:
        return range(
            self._num_sinks, max(self._num_sinks, (position + 1 - self._size) // self._block_size)
        )

    def visible_after(self, num_blocks: int) -> list[int]:
        """The entries that a sequence needs to go on after so many."""
        hidden = self.hidden_from(num_blocks * self._block_size)
        return [*range(min(hidden.start, num_blocks)), *range(hidden.stop, num_blocks)]

    def chunk_end(self, start: int) -> int:
        """Beyond it, a step would write over what its first token must read."""
        return (self.hidden_from(start).stop + self._ring) * self._block_size

    def count_new(self, first: int, end: int) -> int:
        """The blocks that `extend` takes for those entries."""
        return min(end, max(first, self._num_sinks) + self._ring) - first

    def extend(self, table: list[int], end: int, take_block: Callable[[], int]) -> None:
        table += [take_block() for _ in range(self.count_new(len(table), end))]
        while len(table) < end:
            table.append(table[-self._ring])

    def comes_again(self, table: Sequence[int], at: int) -> bool:
        return at + self._ring < len(table) and table[at + self._ring] == table[at]

    def slide(self, table: list[int], position: int) -> list[int]:
        """Clears the entries that are hidden from there on, and gives the blocks that the table no longer has."""
        left = []
        for at in reversed(self.hidden_from(position)):
            if table[at] == NO_BLOCK:
                break
            left.append(at)
        blocks = [table[at] for at in left if not self.comes_again(table, at)]
        for at in left:
            table[at] = NO_BLOCK
        return blocks

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)


def window_policies_of(
    windows: Sequence[SlidingWindow | None],
    tokens_per_block: int,
    max_batch_size: int,
    max_num_tokens: int,
) -> list[SlidingWindowPolicy]:
    """The widest group comes first. The others need no more blocks than a full batch and two prompts use."""
    window_policies = [
        SlidingWindowPolicy(window, tokens_per_block, max_num_tokens) for window in windows
    ]
    for window_policy in window_policies[1:]:
        window_policy.max_in_use = (
            max_batch_size * window_policy.decode_blocks + 2 * window_policy.prompt_blocks
        )
    return window_policies


def blocks_of(table: Sequence[int]) -> list[int]:
    return [block for block in dict.fromkeys(table) if block != NO_BLOCK]
