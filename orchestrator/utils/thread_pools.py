"""Threads for work on requests, kept apart by the requests' size, so that small ones never wait for large ones."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from model_engine.free_memory import return_free_memory_soon

T = TypeVar("T")
ItemT = TypeVar("ItemT")

SMALL_BYTES = 16 << 10
HUGE_BYTES = 1 << 20
REQUEST_BYTES = 256  # the work on even an empty request costs as much as so many bytes of text
_TURN_S = 0.02
_REST_PER_SECOND = 2.0  # of work on huge requests
_LONGEST_REST_S = 1.0
_REQUESTS_MEMORY_S = 1.0
_HUGE_READ_BYTES_PER_S = 100 << 20

_SMALL = ThreadPoolExecutor(2, "small-requests")
_LARGE = ThreadPoolExecutor(2, "large-requests")
# tokenising takes over 100 times the text's size in memory
_HUGE = ThreadPoolExecutor(1, "huge-requests")
_GRAMMARS = ThreadPoolExecutor(2, "grammars")  # a short one can take long to compile
_ADAPTERS = ThreadPoolExecutor(1, "adapters")
_AUDIO = ThreadPoolExecutor(1, "audio")  # a long file takes seconds
_MONITORING = ThreadPoolExecutor(1, "monitoring")


class _Throttle:
    """Keeps the work on huge requests to a share of the time while any request is arriving or running.

    Parsing megabytes holds the GIL for tens of milliseconds at a time. Without pauses, a queue of such bodies would
    make the event loop wait that long at every turn.
    """

    def __init__(self) -> None:
        self.requests_seen_at = -math.inf
        self._rests_until = 0.0
        self._reads_until = 0.0

    async def after_reading(self, num_bytes: int) -> None:
        """Waits on the event loop, so that all huge bodies together are read at a limited rate."""
        now = time.monotonic()
        self._reads_until = max(now, self._reads_until) + num_bytes / _HUGE_READ_BYTES_PER_S
        await asyncio.sleep(self._reads_until - now)

    def run(self, work: Callable[[], T]) -> T:
        """On the lane's one thread. It first rests, for longer than the previous work took."""
        if time.monotonic() < self.requests_seen_at + _REQUESTS_MEMORY_S:
            time.sleep(max(0.0, self._rests_until - time.monotonic()))
        began_at = time.monotonic()
        try:
            return work()
        finally:
            now = time.monotonic()
            self._rests_until = now + min(_REST_PER_SECOND * (now - began_at), _LONGEST_REST_S)


_huge_throttle = _Throttle()


def note_running_requests() -> None:
    """Tells the lane of huge requests that the server is in use, so that it leaves the event loop time."""
    _huge_throttle.requests_seen_at = time.monotonic()


async def pace_reading(size: int, new_bytes: int) -> None:
    """Call it for each piece of a body. `size` is what has been read of that body so far."""
    if size > HUGE_BYTES:
        await _huge_throttle.after_reading(new_bytes)


async def in_lane(num_bytes: int, work: Callable[[], T]) -> T:
    if num_bytes > HUGE_BYTES:
        try:
            return await _run(_HUGE, partial(_huge_throttle.run, work))
        finally:
            return_free_memory_soon()
    return await _run(_SMALL if num_bytes <= SMALL_BYTES else _LARGE, work)


async def map_in_lane(
    num_bytes: int, function: Callable[[ItemT], T], items: Sequence[ItemT]
) -> list[T]:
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
    # the lane's queue keeps even cancelled work until its turn, and with it the request
    box = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(lane, lambda: box[0]())
    finally:
        box.clear()


async def in_lane_if_large(num_bytes: int, work: Callable[[], T]) -> T:
    """For work that, on a usual request, takes less than the trip to a thread."""
    return work() if num_bytes <= SMALL_BYTES else await in_lane(num_bytes, work)


async def map_in_lane_if_large(
    num_bytes: int, function: Callable[[ItemT], T], items: Sequence[ItemT]
) -> list[T]:
    """As `map_in_lane`, but a small call's items are done at once, on the event loop."""
    if num_bytes <= SMALL_BYTES:
        return list(map(function, items))
    return await map_in_lane(num_bytes, function, items)
