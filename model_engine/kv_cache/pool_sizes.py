"""Sizes the pools of a model's cache groups from the memory that they may take."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

from model_engine.config.cache_spec import CacheSpec, count_block_bytes
from model_engine.kv_cache.sliding_window import SlidingWindowPolicy, build_window_policies
from model_engine.kv_cache.state_policy import MIN_STATE_BLOCKS, StatePolicy

_MAX_WINDOW_SHARE = 7 / 8


def build_cache_policies(
    cache: CacheSpec, tokens_per_block: int, max_batch_size: int, max_num_tokens: int
) -> list[SlidingWindowPolicy]:
    """Builds a policy for each of a model's cache groups."""
    windows = cache.windows[: cache.num_token_groups]
    policies = build_window_policies(windows, tokens_per_block, max_batch_size, max_num_tokens)
    # The narrower groups' prefix caches together take no more memory than the widest group's pool.
    # Only the ratio matters, so a cache that is not float32 is taken to have 16 bits.
    widest_bytes, *narrower_bytes = (
        sum(count_block_bytes(cache.layers[index], tokens_per_block, 2) for index in layers)
        for layers in cache.layer_groups[: len(policies)]
    )
    for policy in policies[1:]:
        ratio = math.ceil(sum(narrower_bytes) / max(widest_bytes, 1))
        policy.prefix_cache_divisor = max(policy.prefix_cache_divisor, ratio)
    if cache.state_group is not None:
        policies.append(StatePolicy(tokens_per_block, max_batch_size))
    return policies


def fit_pool_sizes(
    policies: Sequence[SlidingWindowPolicy],
    block_bytes: Sequence[int],
    max_bytes: int,
    max_blocks: int,
    count_other_bytes: Callable[[int], int] = lambda num_blocks: 0,
) -> list[int]:
    """Returns the largest pools that fit in `max_bytes`, with at most `max_blocks` in the first.

    States take at most half of the bytes, and narrower windows seven eighths. So where memory is
    short, fewer sequences run at once, and each can still be long.
    `count_other_bytes` says what else must fit, given the size of the first pool.
    """

    has_state = isinstance(policies[-1], StatePolicy)
    narrower_groups = range(1, len(policies) - has_state)

    def size_pools(num_blocks: int) -> list[int]:
        sizes = [policy.pool_size(num_blocks) for policy in policies]
        window_bytes = sum(sizes[group] * block_bytes[group] for group in narrower_groups)
        share = _MAX_WINDOW_SHARE * max_bytes / max(window_bytes, 1)
        for group in narrower_groups:
            min_size = policies[group].prompt_blocks + policies[group].decode_blocks
            sizes[group] = min(sizes[group], max(min_size, int(share * sizes[group])))
        if has_state and block_bytes[-1]:
            sizes[-1] = min(sizes[-1], max(MIN_STATE_BLOCKS, max_bytes // 2 // block_bytes[-1]))
        return sizes

    def count_bytes(num_blocks: int) -> int:
        groups = zip(size_pools(num_blocks), block_bytes, strict=True)
        return sum(size * each for size, each in groups) + count_other_bytes(num_blocks)

    candidates = range(1, min(max_blocks, max_bytes) + 1)
    return size_pools(bisect_right(candidates, max_bytes, key=count_bytes))
