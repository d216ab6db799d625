"""Cuts long outputs into short ones, so that a simulation reaches its steady state sooner."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from baton.config import KvCacheConfig
from orchestrator.cli.bench.workload import RequestShape

SEGMENT_TOKENS = 256
_CACHED = (-1,)  # the prefix that all continuations share


def in_segments(shapes: Sequence[RequestShape]) -> list[RequestShape]:
    """The rest of an answer becomes continuations: requests with its context, which is cached and so costs nothing.

    They arrive all through the run, as if their answers had begun long before. Prompts, batches and contexts stay as
    they were. The KV pool seems emptier, but a layout's `max_batch_size` keeps its batches within the real one.
    """
    rng = np.random.default_rng(0)
    end_s = shapes[-1].arrival_s
    firsts = [
        replace(each, output_tokens=min(each.output_tokens, SEGMENT_TOKENS)) for each in shapes
    ]
    return firsts + [
        _continuation(
            each.input_tokens + done,
            min(SEGMENT_TOKENS, each.output_tokens - done),
            rng.uniform(0, end_s),
        )
        for each in shapes
        for done in range(SEGMENT_TOKENS, each.output_tokens, SEGMENT_TOKENS)
    ]


def is_continuation(shape: RequestShape) -> bool:
    return shape.prefix_ids == _CACHED


def _continuation(context: int, tokens: int, arrival_s: float) -> RequestShape:
    """Only whole blocks are cached, so it has one token more than some."""
    cached = (context - 1) // KvCacheConfig.tokens_per_block * KvCacheConfig.tokens_per_block
    return RequestShape(cached + 1, tokens, arrival_s, _CACHED, cached)
