"""A worker's batch size and token budget: as configured, or lowered by `dynamic_batch_config`."""

import math
import operator
from collections import deque
from typing import NamedTuple

from baton.config import DynamicBatchConfig
from model_engine.request import EngineRequest

# A tuned budget is at least a quarter of the configured one, or a long prompt in light traffic
# would crawl.
_MAX_BUDGET_DIVISOR = 4


class _Usage(NamedTuple):
    """What a finished request used, or the sum over several."""

    num_sequences: int = 0
    num_own_tokens: int = 0  # without prefix cache hits, which may well be shared
    num_prefilled: int = 0
    num_outputs: int = 0


class BatchLimits:
    """The limits now in force: `batch_size` sequences, and `num_tokens` tokens in a step."""

    def __init__(
        self, max_batch_size: int, max_num_tokens: int, pool_tokens: int, config: DynamicBatchConfig
    ) -> None:
        self.max_batch_size = max_batch_size
        self.batch_size = max_batch_size
        self.num_tokens = max_num_tokens
        self._max_num_tokens = max_num_tokens
        self._pool_tokens = pool_tokens
        self._config = config
        self._window: deque[_Usage] = deque()
        self._total = _Usage()

    def learn_from(self, request: EngineRequest) -> None:
        """Adds a finished request to the moving average, and tunes the limits to that."""
        config = self._config
        if not (config.enable_batch_size_tuning or config.enable_max_num_tokens_tuning):
            return
        num_sequences = request.tokenized.num_sequences
        num_outputs = request.sequences[0].num_outputs * num_sequences
        if not num_outputs:
            return
        num_own_tokens = (
            len(request.tokenized.prompt_token_ids) - request.cached_tokens + num_outputs
        )
        self._add(_Usage(num_sequences, num_own_tokens, request.num_prefilled, num_outputs))
        total = self._total
        if config.enable_batch_size_tuning:
            # Take as many sequences as the pool holds to their ends, so that few are preempted.
            num_fitting = self._pool_tokens * total.num_sequences // total.num_own_tokens
            self.batch_size = max(1, min(num_fitting, self.max_batch_size))
        if config.enable_max_num_tokens_tuning:
            # Take enough tokens to refill a full batch as fast as it empties.
            needed = self.batch_size * (1 + total.num_prefilled / total.num_outputs)
            rounded = 1 << math.ceil(math.log2(needed))
            floor = self._max_num_tokens // _MAX_BUDGET_DIVISOR
            self.num_tokens = min(max(rounded, floor), self._max_num_tokens)

    def _add(self, usage: _Usage) -> None:
        self._window.append(usage)
        self._total = _Usage._make(map(operator.add, self._total, usage))
        if len(self._window) > self._config.dynamic_batch_moving_average_window:
            self._total = _Usage._make(map(operator.sub, self._total, self._window.popleft()))
