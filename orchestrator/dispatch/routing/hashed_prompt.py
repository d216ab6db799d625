"""A prompt as the routers see it."""

from collections.abc import Iterable

from baton.messages import BlockHash, TokenizedRequest
from model_engine.kv_cache.block_hashes import extend_hashes


class HashedPrompt:
    def __init__(self, tokenized: TokenizedRequest) -> None:
        self.length = len(tokenized.prompt)
        # by tokens per block, of the blocks that could be hits
        self.hashes: dict[int, list[BlockHash]] = {}
        self._tokenized = tokenized

    def hash_for(self, block_sizes: Iterable[int]) -> None:
        """The intake does this first, so that the event loop finds it done."""
        tokenized = self._tokenized
        for size in block_sizes:
            num_blocks = (
                0 if tokenized.scores_prompt else (self.length - 1) // size
            )  # the last token is always computed
            extend_hashes(
                self.hashes.setdefault(size, []), tokenized, tokenized.prompt, size, num_blocks
            )
