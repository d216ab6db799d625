"""A prompt as the routers see it."""

from collections.abc import Iterable

from baton.messages import BlockHash, Task
from model_engine.kv_cache.block_hashes import extend_hashes


class Prompt:
    def __init__(self, task: Task) -> None:
        self.length = len(task.prompt)
        self.hashes: dict[int, list[BlockHash]] = {}  # by tokens per block, of the blocks that could be hits
        self._task = task

    def hash_for(self, block_sizes: Iterable[int]) -> None:
        """The intake does this first, so that the event loop finds it done."""
        task = self._task
        for size in block_sizes:
            num_blocks = 0 if task.scores_prompt else (self.length - 1) // size  # the last token is always computed
            extend_hashes(self.hashes.setdefault(size, []), task, task.prompt, size, num_blocks)
