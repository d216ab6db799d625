"""Threads for work on requests, kept apart by the requests' size, so that small ones never wait for large ones."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
ItemT = TypeVar("ItemT")

SMALL_BYTES = 16 << 10
HUGE_BYTES = 1 << 20
REQUEST_BYTES = 256  # the work on even an empty request costs as much as so many bytes of text
_TURN_S = 0.02

_SMALL = ThreadPoolExecutor(2, "small-requests")
_LARGE = ThreadPoolExecutor(2, "large-requests")
_HUGE = ThreadPoolExecutor(1, "huge-requests")  # tokenising takes over 100 times the text's size in memory
_GRAMMARS = ThreadPoolExecutor(2, "grammars")  # a short one can take long to compile
_ADAPTERS = ThreadPoolExecutor(1, "adapters")
_AUDIO = ThreadPoolExecutor(1, "audio")  # a long file takes seconds
_MONITORING = ThreadPoolExecutor(1, "monitoring")


async def in_lane(num_bytes: int, work: Callable[[], T]) -> T:
    return await _run(_SMALL if num_bytes <= SMALL_BYTES else _LARGE if num_bytes <= HUGE_BYTES else _HUGE, work)


async def map_in_lane(num_bytes: int, function: Callable[[ItemT], T], items: Sequence[ItemT]) -> list[T]:
    """Applies `function` to the items of one call, whose size is `num_bytes`, and gives up the thread now and then.

    So calls in the same lane take turns, and the rest of the work is dropped if the caller is cancelled.
    """
    results: list[T] = []

    def take_turn() -> None:
        ends_at = time.monotonic() + _TURN_S
        for index in range(len(results), len(items)):
            results.append(function(items[index]))
            if time.monotonic() >= ends_at:
                return

    while len(results) < len(items):
        await in_lane(num_bytes, take_turn)
    return results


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
