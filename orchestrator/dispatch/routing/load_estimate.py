"""What one worker has cached, and what it will have once the prompts that were sent its way are there."""

from bisect import bisect_left
from collections import Counter
from functools import partial
from itertools import takewhile

from baton.messages import BlockHash, WorkerInfo
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.prefix_index import RemotePrefixIndex

# a power of two. Of the blocks to come only every so many are marked, each for all before it.
_STRIDE = 8


class WorkerLoadEstimate:
    def __init__(self, process: WorkerInfo) -> None:
        self.mirror = RemotePrefixIndex()
        self.queued_tokens = 0  # that it has yet to compute
        self._size = process.tokens_per_block
        self._reuses_blocks = process.reuses_blocks
        self._coming: Counter[BlockHash] = Counter()
        self._tokens_left: dict[int, int] = {}  # by global ID
        self._marks: dict[int, list[BlockHash]] = {}  # likewise

    def cached_now(self, prompt: HashedPrompt) -> int:
        """In tokens, on the device or the host."""
        return self._size * len(
            list(takewhile(self.mirror.blocks.__contains__, prompt.hashes[self._size]))
        )

    def cached_soon(self, prompt: HashedPrompt, more_than: int = 0) -> int:
        """0 unless it is `more_than` so many tokens. A block outlasts those that continue it, so few are looked up."""
        hashes = prompt.hashes[self._size]
        first = more_than // self._size
        if first >= len(hashes) or self._lacks(hashes, first):
            return 0
        return self._size * bisect_left(
            range(len(hashes)), True, first + 1, key=partial(self._lacks, hashes)
        )

    def last_hash(self, prompt: HashedPrompt, num_tokens: int) -> BlockHash:
        return prompt.hashes[self._size][num_tokens // self._size - 1]

    def expect(self, global_id: int, prompt: HashedPrompt, computes: bool) -> None:
        """Until `settle`. Unless the worker `computes` the prompt, it receives it."""
        self._tokens_left[global_id] = 0
        if computes:
            self.revise(global_id, prompt.length - self.cached_soon(prompt))
        self._marks[global_id] = (
            prompt.hashes[self._size][_STRIDE - 1 :: _STRIDE] if self._reuses_blocks else []
        )
        self._coming.update(self._marks[global_id])

    def revise(self, global_id: int, tokens_left: int) -> None:
        if global_id in self._tokens_left:
            self.queued_tokens += tokens_left - self._tokens_left[global_id]
            self._tokens_left[global_id] = tokens_left

    def settle(self, global_id: int) -> None:
        self.queued_tokens -= self._tokens_left.pop(global_id, 0)
        for mark in self._marks.pop(global_id, ()):
            if others := self._coming.pop(mark) - 1:
                self._coming[mark] = others

    def _lacks(self, hashes: list[BlockHash], index: int) -> bool:
        if hashes[index] in self.mirror.blocks:
            return False
        next_mark = index | (_STRIDE - 1)
        return next_mark >= len(hashes) or hashes[next_mark] not in self._coming
