"""Sliding window attention: which entries of a block table a cache group needs.

A table always has an entry for each block of its sequence. Those that the window has left behind
are NO_BLOCK. A prompt that is longer than a window and a chunk gets only that many blocks, and its
table repeats them: they are a *ring*. So a prompt has all the blocks that it needs from the start,
as it does without a window.
"""

import sys
from collections.abc import Callable, Sequence

from baton.config import MAX_DRAFT_LENGTH
from baton.messages import SlidingWindow

NO_BLOCK = -1


class SlidingWindowPolicy:
    """The block arithmetic of one cache group. Full attention is a window without end."""

    def __init__(
        self, window: SlidingWindow | None, tokens_per_block: int, max_num_tokens: int = 1
    ) -> None:
        self.window = window
        self._tokens_per_block = tokens_per_block
        size, num_sink_tokens = window or SlidingWindow(sys.maxsize)
        self._window_size = size
        self._num_sink_blocks = self._blocks_for(num_sink_tokens)
        self._ring_size = max(
            self._blocks_for(size + max_num_tokens), self._blocks_for(size - 1) + 1
        )
        max_decode_tokens = min(max_num_tokens, MAX_DRAFT_LENGTH + 1)
        # A decoding sequence holds at most this many blocks.
        self.decode_blocks = self._num_sink_blocks + self._blocks_for(size + max_decode_tokens) + 1
        # A prompt holds at most this many, with its prefix cache hits.
        self.prompt_blocks = self.decode_blocks + self._ring_size
        self.max_in_use = sys.maxsize  # the blocks in use that the group's pool is sized for
        # The pool has one more block, for its prefix cache, for this many of the widest group's.
        self.prefix_cache_divisor = 8

    def pool_size(self, num_blocks: int) -> int:
        """Returns the size of this group's pool, if the widest group's has `num_blocks`."""
        return min(num_blocks, self.max_in_use + num_blocks // self.prefix_cache_divisor)

    def max_request_blocks(self, num_blocks: int, num_sequences: int) -> int:
        """Returns the most that a request holds here, if it needs `num_blocks` with no window."""
        return min(num_blocks, self.prompt_blocks * num_sequences)

    def hidden_entries(self, position: int) -> range:
        """Returns the table entries that no token from `position` on attends to."""
        first_in_window = (position + 1 - self._window_size) // self._tokens_per_block
        return range(self._num_sink_blocks, max(self._num_sink_blocks, first_in_window))

    def visible_entries(self, num_blocks: int) -> list[int]:
        """Returns the entries that a sequence needs to continue after `num_blocks`."""
        hidden = self.hidden_entries(num_blocks * self._tokens_per_block)
        return [*range(min(hidden.start, num_blocks)), *range(hidden.stop, num_blocks)]

    def max_chunk_end(self, start: int) -> int:
        """Returns where a chunk must end, or it would overwrite KV that its first token reads."""
        return (self.hidden_entries(start).stop + self._ring_size) * self._tokens_per_block

    def count_new_blocks(self, first: int, end: int) -> int:
        """Returns how many blocks `extend` takes for the entries from `first` to `end`."""
        return min(end, max(first, self._num_sink_blocks) + self._ring_size) - first

    def extend(self, table: list[int], end: int, take_block: Callable[[], int]) -> None:
        """Extends a table to `end` entries: new blocks until the ring is full, then the ring's."""
        table += [take_block() for _ in range(self.count_new_blocks(len(table), end))]
        while len(table) < end:
            table.append(table[-self._ring_size])

    def is_reused_later(self, table: list[int], entry: int) -> bool:
        """Whether an entry's block comes again in the ring's next round."""
        later = entry + self._ring_size
        return later < len(table) and table[later] == table[entry]

    def slide(self, table: list[int], position: int) -> list[int]:
        """Clears the entries hidden from `position` on, and returns the blocks to release."""
        newly_hidden = []
        for entry in reversed(self.hidden_entries(position)):
            if table[entry] == NO_BLOCK:
                break
            newly_hidden.append(entry)
        blocks = [table[entry] for entry in newly_hidden if not self.is_reused_later(table, entry)]
        for entry in newly_hidden:
            table[entry] = NO_BLOCK
        return blocks

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._tokens_per_block)


def build_window_policies(
    windows: Sequence[SlidingWindow | None],
    tokens_per_block: int,
    max_batch_size: int,
    max_num_tokens: int,
) -> list[SlidingWindowPolicy]:
    """Builds a policy for each cache group. `windows` has the widest first.

    The other groups' pools are sized for a full batch of decodes and two prompts.
    """
    policies = [SlidingWindowPolicy(window, tokens_per_block, max_num_tokens) for window in windows]
    for policy in policies[1:]:
        policy.max_in_use = max_batch_size * policy.decode_blocks + 2 * policy.prompt_blocks
    return policies


def distinct_blocks(table: Sequence[int]) -> list[int]:
    """Returns a table's blocks in order, without NO_BLOCK and without a ring's repeats."""
    return [block for block in dict.fromkeys(table) if block != NO_BLOCK]
