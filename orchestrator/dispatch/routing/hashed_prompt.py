"""A prompt as the routers see it: its length, and the hashes of its KV blocks."""

from collections.abc import Iterable

from baton.messages import BlockHash, TokenizedRequest
from model_engine.kv_cache.block_hashes import extend_hashes


class HashedPrompt:
    """A prompt's block hashes, which are the same as in a worker's prefix cache."""

    def __init__(self, tokenized: TokenizedRequest) -> None:
        self.length = len(tokenized.prompt_token_ids)
        # For each value of tokens_per_block, this has the blocks that could be cache hits.
        self.hashes: dict[int, list[BlockHash]] = {}
        self._tokenized = tokenized

    def compute_hashes(self, block_sizes: Iterable[int]) -> None:
        """Fills `hashes` for each block size that it lacks.

        The input processor calls it first, on a thread, so that the event loop finds it done.
        """
        tokenized = self._tokenized
        # The last token is always computed, and so is every token of a prompt that is scored.
        num_cacheable = 0 if tokenized.scores_prompt else self.length - 1
        for size in block_sizes:
            hashes = self.hashes.setdefault(size, [])
            extend_hashes(
                hashes, tokenized, tokenized.prompt_token_ids, size, num_cacheable // size
            )
