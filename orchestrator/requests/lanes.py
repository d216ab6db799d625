"""Threads for work on requests, kept apart by the requests' size, so that small ones never wait for large ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SMALL_BYTES = 16 << 10
HUGE_BYTES = 1 << 20

_SMALL = ThreadPoolExecutor(2, "small-requests")
_LARGE = ThreadPoolExecutor(2, "large-requests")
_HUGE = ThreadPoolExecutor(1, "huge-requests")  # tokenising takes over 100 times the text's size in memory
_GRAMMARS = ThreadPoolExecutor(2, "grammars")  # a short one can take long to compile
_ADAPTERS = ThreadPoolExecutor(1, "adapters")
_AUDIO = ThreadPoolExecutor(1, "audio")  # a long file takes seconds
_MONITORING = ThreadPoolExecutor(1, "monitoring")


async def in_lane(num_bytes: int, work: Callable[[], T]) -> T:
    return await _run(_SMALL if num_bytes <= SMALL_BYTES else _LARGE if num_bytes <= HUGE_BYTES else _HUGE, work)


async def in_grammar_lane(work: Callable[[], T]) -> T:
    return await _run(_GRAMMARS, work)


async def in_adapter_lane(work: Callable[[], T]) -> T:
    return await _run(_ADAPTERS, work)


async def in_audio_lane(work: Callable[[], T]) -> T:
    return await _run(_AUDIO, work)


async def in_monitoring_lane(work: Callable[[], T]) -> T:
    return await _run(_MONITORING, work)


async def _run(lane: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Work that has not begun is dropped if its caller is cancelled."""
    box = [work]  # the lane's queue keeps even cancelled work until its turn, and with it the request
    try:
        return await asyncio.get_running_loop().run_in_executor(lane, lambda: box[0]())
    finally:
        box.clear()


async def in_lane_if_large(num_bytes: int, work: Callable[[], T]) -> T:
    """For work that, on a usual request, takes less than the trip to a thread."""
    return work() if num_bytes <= SMALL_BYTES else await in_lane(num_bytes, work)
