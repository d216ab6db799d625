"""Sends load with the generator of `baton bench`, and checks that the server did exactly that work.

A server that fails a request, stops early or finds a prompt in its cache would look faster than it
is, so it raises BenchmarkError and gives no figure.
"""

import asyncio
from collections.abc import Sequence

from benchmarks.errors import BenchmarkError
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape

WARM_UP = [
    RequestShape(input_tokens=300, output_tokens=4),
    *[RequestShape(input_tokens=16, output_tokens=16)] * 4,
]
HANG_UP_SECONDS = 1.5  # for a server to drop cancelled requests: llama.cpp looks once a second


def send_together(
    url: str, shapes: Sequence[RequestShape], seed: int, added_tokens: int = 0
) -> list[RequestTiming]:
    """Sends a random prompt for each shape, all at once, and returns their checked timings.

    `added_tokens` is the number of tokens that the model itself adds to a prompt.
    """

    async def send() -> list[RequestTiming]:
        async with connect(url) as endpoint:
            generator = LoadGenerator(endpoint, RandomPrompts(seed))
            await generator.send_concurrently(shapes, len(shapes))
            return generator.timings

    timings = asyncio.run(send())
    require_exact_work(url, timings, added_tokens)
    return timings


def require_exact_work(url: str, timings: Sequence[RequestTiming], added_tokens: int = 0) -> None:
    """Raises unless every request succeeded, with its shape's token counts and no cache hit."""
    for timing in timings:
        if timing.failure:
            raise BenchmarkError(f"a request to {url} failed: {timing.failure}")
        for name, added in (("input_tokens", added_tokens), ("output_tokens", 0)):
            done = getattr(timing, name)
            asked = getattr(timing.shape, name) + added
            if done != asked:
                raise BenchmarkError(f"{url} reports {name} = {done}, but was asked for {asked}")
        if (timing.cached_tokens or 0) > 1:  # two random prompts may begin with the same token
            raise BenchmarkError(
                f"{url} had {timing.cached_tokens} tokens of a prompt cached: "
                "restart it, or use another --seed"
            )
