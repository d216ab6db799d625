"""Cuts long outputs into short segments, so that a simulation reaches its steady state sooner."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from baton.config import DEFAULT_TOKENS_PER_BLOCK
from orchestrator.cli.bench.workload import RequestShape

SEGMENT_TOKENS = 256
_CONTINUATION_PREFIX_IDS = (-1,)  # all continuations share this prefix, so it stays cached


def cut_into_segments(
    shapes: Sequence[RequestShape], block_size: int = DEFAULT_TOKENS_PER_BLOCK
) -> list[RequestShape]:
    """Returns the requests cut off after one segment of output, and continuations for the rest.

    A continuation is a request whose prompt is as long as the context at that point, but is cached
    and so costs nothing. Continuations arrive all through the run, as if their requests had begun
    long before. Prefills, batches and context lengths stay as they were. The KV pool seems emptier,
    but a layout's `max_batch_size` keeps its batches within the real pool.
    """
    rng = np.random.default_rng(0)
    end_s = shapes[-1].arrival_s
    first_segments = []
    continuations = []
    for shape in shapes:
        first_tokens = min(shape.output_tokens, SEGMENT_TOKENS)
        first_segments.append(replace(shape, output_tokens=first_tokens))
        for start in range(SEGMENT_TOKENS, shape.output_tokens, SEGMENT_TOKENS):
            continuation = _build_continuation(
                context_tokens=shape.input_tokens + start,
                output_tokens=min(SEGMENT_TOKENS, shape.output_tokens - start),
                arrival_s=rng.uniform(0, end_s),
                block_size=block_size,
            )
            continuations.append(continuation)
    return first_segments + continuations


def is_continuation(shape: RequestShape) -> bool:
    return shape.prefix_ids == _CONTINUATION_PREFIX_IDS


def _build_continuation(
    context_tokens: int, output_tokens: int, arrival_s: float, block_size: int
) -> RequestShape:
    # Only whole blocks are cached, so the prompt is cut to whole blocks and one token more.
    cached_tokens = (context_tokens - 1) // block_size * block_size
    return RequestShape(
        input_tokens=cached_tokens + 1,
        output_tokens=output_tokens,
        arrival_s=arrival_s,
        prefix_ids=_CONTINUATION_PREFIX_IDS,
        tokens_per_id=cached_tokens,
    )
