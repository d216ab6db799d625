"""The router's estimate of one worker's prefill queue and prefix cache."""

from bisect import bisect_left
from collections import Counter
from functools import partial
from itertools import takewhile

from baton.messages import BlockHash, WorkerInfo
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.prefix_index import RemotePrefixIndex

# Of a prompt that is on its way, only one block in this many is marked as coming, and it stands
# for the blocks before it. This must be a power of two.
_STRIDE = 8


class WorkerLoadEstimate:
    """What a worker has cached, and what it has yet to compute or receive of the prompts sent."""

    def __init__(self, process: WorkerInfo) -> None:
        self.prefix_index = RemotePrefixIndex()
        self.queued_tokens = 0  # the prompt tokens that it has yet to compute
        self._tokens_per_block = process.tokens_per_block
        self._reuses_blocks = process.reuses_blocks
        self._pending_blocks: Counter[BlockHash] = (
            Counter()
        )  # how many prompts have marked each block
        self._tokens_left: dict[int, int] = {}  # each prompt's part of queued_tokens, by global ID
        self._pending_hashes_by_request: dict[
            int, list[BlockHash]
        ] = {}  # each prompt's marked blocks, by global ID

    def count_cached_tokens(self, prompt: HashedPrompt) -> int:
        """Counts the prompt's leading tokens that are cached now, on the device or the host."""
        hashes = prompt.hashes[self._tokens_per_block]
        cached = list(takewhile(self.prefix_index.blocks.__contains__, hashes))
        return self._tokens_per_block * len(cached)

    def predict_cached_tokens(self, prompt: HashedPrompt, more_than: int = 0) -> int:
        """Counts the prompt's leading tokens that are cached or on their way to this worker.

        It returns 0 unless the count is above `more_than`, which takes one look-up to find out.
        A block is evicted only after those that continue it, so a binary search does the rest.
        """
        hashes = prompt.hashes[self._tokens_per_block]
        first = more_than // self._tokens_per_block
        if first >= len(hashes) or self._is_missing(hashes, first):
            return 0
        is_missing = partial(self._is_missing, hashes)
        first_missing = bisect_left(range(len(hashes)), True, lo=first + 1, key=is_missing)
        return self._tokens_per_block * first_missing

    def prefix_hash(self, prompt: HashedPrompt, num_tokens: int) -> BlockHash:
        """Returns the hash that identifies the prompt's first `num_tokens`: their last block's."""
        return prompt.hashes[self._tokens_per_block][num_tokens // self._tokens_per_block - 1]

    def add_prompt(self, global_id: int, prompt: HashedPrompt, does_prefill: bool) -> None:
        """Counts a prompt as on its way to this worker, until `remove_prompt`.

        Unless the worker `does_prefill`, it receives the KV, which adds nothing to its queue.
        """
        self._tokens_left[global_id] = 0
        if does_prefill:
            self.set_tokens_left(global_id, prompt.length - self.predict_cached_tokens(prompt))
        marks = []
        if self._reuses_blocks:
            marks = prompt.hashes[self._tokens_per_block][_STRIDE - 1 :: _STRIDE]
        self._pending_hashes_by_request[global_id] = marks
        self._pending_blocks.update(marks)

    def set_tokens_left(self, global_id: int, tokens_left: int) -> None:
        """Corrects how much of a prompt is left to compute, unless it has been removed."""
        if global_id in self._tokens_left:
            self.queued_tokens += tokens_left - self._tokens_left[global_id]
            self._tokens_left[global_id] = tokens_left

    def remove_prompt(self, global_id: int) -> None:
        """Stops counting a prompt as on its way, because it has arrived or never will."""
        self.queued_tokens -= self._tokens_left.pop(global_id, 0)
        for mark in self._pending_hashes_by_request.pop(global_id, ()):
            num_others = self._pending_blocks.pop(mark) - 1
            if num_others:
                self._pending_blocks[mark] = num_others

    def _is_missing(self, hashes: list[BlockHash], index: int) -> bool:
        """Returns whether the block at `index` is neither cached nor on its way."""
        if hashes[index] in self.prefix_index.blocks:
            return False
        next_mark = index | (_STRIDE - 1)
        return next_mark >= len(hashes) or hashes[next_mark] not in self._pending_blocks
