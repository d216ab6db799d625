"""A worker's batch size and token budget: as configured, or lowered to suit its latest requests."""

import math
from collections import deque

from baton.config import DynamicBatchConfig
from model_engine.request import EngineRequest

_MIN_SHARE_OF_BUDGET = 4  # below a quarter, a long prompt in light traffic would crawl


class BatchLimits:
    def __init__(
        self, max_batch_size: int, max_num_tokens: int, pool_tokens: int, config: DynamicBatchConfig
    ) -> None:
        self.batch_size = self.max_batch_size = max_batch_size
        self.num_tokens = self._max_num_tokens = max_num_tokens
        self._pool_tokens = pool_tokens
        self._config = config
        self._window: deque[tuple[int, ...]] = deque()
        self._sums = [0, 0, 0, 0]

    def learn_from(self, request: EngineRequest) -> None:
        """Once it has ended."""
        config = self._config
        if not (config.enable_batch_size_tuning or config.enable_max_num_tokens_tuning):
            return
        if not (num_outputs := request.sequences[0].num_outputs * request.tokenized.width):
            return
        # a hit may well be shared
        own_tokens = len(request.tokenized.prompt) - request.cached_tokens + num_outputs
        self._add((request.tokenized.width, own_tokens, request.num_prefilled, num_outputs))
        sequences, own_tokens, prefilled, outputs = self._sums
        # as many as the pool holds to their ends, so that few are paused
        if config.enable_batch_size_tuning:
            self.batch_size = max(
                1, min(self._pool_tokens * sequences // own_tokens, self.max_batch_size)
            )
        # enough to refill a full batch as fast as it empties
        if config.enable_max_num_tokens_tuning:
            needed = 1 << math.ceil(math.log2(self.batch_size * (1 + prefilled / outputs)))
            self.num_tokens = min(
                max(needed, self._max_num_tokens // _MIN_SHARE_OF_BUDGET), self._max_num_tokens
            )

    def _add(self, sample: tuple[int, ...]) -> None:
        self._window.append(sample)
        is_full = len(self._window) > self._config.dynamic_batch_moving_average_window
        oldest = self._window.popleft() if is_full else (0,) * len(sample)
        self._sums = [
            total + new - old for total, new, old in zip(self._sums, sample, oldest, strict=True)
        ]
