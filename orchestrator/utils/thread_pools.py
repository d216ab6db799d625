"""The thread pools that keep CPU work, such as parsing and tokenising, off the event loop.

Small, large and huge requests have a pool each, so that a small one never waits for a larger one.
Grammars, adapters, audio and monitoring have pools of their own too. The front ends and
`InputRunner` are the main callers.
"""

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

SMALL_BYTES = 16 << 10  # the largest request that is small
HUGE_BYTES = 1 << 20  # the largest request that is not huge
# The work on even an empty request costs as much as this many bytes of text.
REQUEST_OVERHEAD_BYTES = 256

_TIME_SLICE_S = 0.02
_PAUSE_PER_WORK_S = 2.0  # seconds of pause for each second of work on huge requests
_MAX_PAUSE_S = 1.0
_BUSY_FOR_S = 1.0  # how long `mark_server_busy` lasts
_HUGE_READ_BYTES_PER_S = 100 << 20

_SMALL_POOL = ThreadPoolExecutor(2, "small-requests")
_LARGE_POOL = ThreadPoolExecutor(2, "large-requests")
# Huge requests get one thread, because tokenising takes over 100 times the text's size in memory.
_HUGE_POOL = ThreadPoolExecutor(1, "huge-requests")
_GRAMMAR_POOL = ThreadPoolExecutor(2, "grammars")  # a short grammar can take long to compile
_ADAPTER_POOL = ThreadPoolExecutor(1, "adapters")
_AUDIO_POOL = ThreadPoolExecutor(1, "audio")  # a long file takes seconds
_MONITORING_POOL = ThreadPoolExecutor(1, "monitoring")


class _Throttle:
    """A limit on huge requests' share of the time, while any request is arriving or running.

    Parsing megabytes holds the GIL for tens of milliseconds at a time. Without pauses, a queue of
    such bodies would make the event loop wait that long in every iteration.
    """

    def __init__(self) -> None:
        self.last_busy_at = -math.inf
        self._pause_until = 0.0
        self._next_read_at = 0.0

    async def wait_after_read(self, num_bytes: int) -> None:
        """Waits on the event loop, so that all huge bodies together are read at a limited rate."""
        now = time.monotonic()
        self._next_read_at = max(now, self._next_read_at) + num_bytes / _HUGE_READ_BYTES_PER_S
        await asyncio.sleep(self._next_read_at - now)

    def run(self, work: Callable[[], T]) -> T:
        """Runs `work` on the calling thread, which must be the huge pool's only one.

        On a busy server it first pauses, for twice as long as the previous work, up to 1 s.
        """
        if time.monotonic() < self.last_busy_at + _BUSY_FOR_S:
            time.sleep(max(0.0, self._pause_until - time.monotonic()))
        began_at = time.monotonic()
        try:
            return work()
        finally:
            now = time.monotonic()
            self._pause_until = now + min(_PAUSE_PER_WORK_S * (now - began_at), _MAX_PAUSE_S)


_huge_throttle = _Throttle()


def mark_server_busy() -> None:
    """Marks the server as busy for a second, in which work on huge requests is throttled."""
    _huge_throttle.last_busy_at = time.monotonic()


async def throttle_body_read(size: int, new_bytes: int) -> None:
    """Slows the reading of a body down once it is huge. Call it after each read.

    `size` is all that has been read of the body, and `new_bytes` is what the last read added.
    """
    if size > HUGE_BYTES:
        await _huge_throttle.wait_after_read(new_bytes)


async def run_in_pool(num_bytes: int, work: Callable[[], T]) -> T:
    """Runs `work` in the thread pool for requests of `num_bytes`."""
    if num_bytes > HUGE_BYTES:
        try:
            return await _run(_HUGE_POOL, partial(_huge_throttle.run, work))
        finally:
            return_free_memory_soon()
    return await _run(_SMALL_POOL if num_bytes <= SMALL_BYTES else _LARGE_POOL, work)


async def run_in_pool_if_large(num_bytes: int, work: Callable[[], T]) -> T:
    """Runs `work` as `run_in_pool` does, but on the event loop if the request is small.

    Use it for work that, on a usual request, takes less time than the hand-over to a thread.
    """
    return work() if num_bytes <= SMALL_BYTES else await run_in_pool(num_bytes, work)


async def map_in_pool(
    num_bytes: int, function: Callable[[ItemT], T], items: Sequence[ItemT]
) -> list[T]:
    """Applies `function` to the items of one call, in the thread pool for a call of `num_bytes`.

    It releases the thread after each time slice. So calls in the same pool take turns, and the rest
    of the work is dropped if the caller is cancelled.
    """
    results: list[T] = []

    def run_time_slice() -> None:
        ends_at = time.monotonic() + _TIME_SLICE_S
        for index in range(len(results), len(items)):
            results.append(function(items[index]))
            if time.monotonic() >= ends_at:
                return

    while len(results) < len(items):
        await run_in_pool(num_bytes, run_time_slice)
    return results


async def map_in_pool_if_large(
    num_bytes: int, function: Callable[[ItemT], T], items: Sequence[ItemT]
) -> list[T]:
    """Maps as `map_in_pool` does, but at once and on the event loop if the call is small."""
    if num_bytes <= SMALL_BYTES:
        return list(map(function, items))
    return await map_in_pool(num_bytes, function, items)


async def run_in_grammar_pool(work: Callable[[], T]) -> T:
    return await _run(_GRAMMAR_POOL, work)


async def run_in_adapter_pool(work: Callable[[], T]) -> T:
    return await _run(_ADAPTER_POOL, work)


async def run_in_audio_pool(work: Callable[[], T]) -> T:
    return await _run(_AUDIO_POOL, work)


async def run_in_monitoring_pool(work: Callable[[], T]) -> T:
    return await _run(_MONITORING_POOL, work)


async def _run(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Runs `work` in `pool`. Work that has not begun is dropped if its caller is cancelled."""
    # The pool's queue keeps even cancelled work until its turn. Clearing the box frees the work,
    # and the request that it refers to, at once.
    box = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: box[0]())
    finally:
        box.clear()
