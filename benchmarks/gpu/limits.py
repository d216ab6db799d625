"""Measures the card's roofline: its memory bandwidth and its matmul rate."""

import statistics
from collections.abc import Callable

import torch

_LARGE_BYTES = 2 << 30
_MATRIX_SIZE = 8192
_HEAD_START_CYCLES = 10_000_000


def device_seconds(operation: Callable[[], object], runs: int = 10) -> float:
    """Returns the seconds a call takes on the device: the median of three, after a warm-up."""
    timings = []
    for _ in range(4):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        # The host queues the runs while the device sleeps, so launch overhead is not timed.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(runs):
            operation()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1000 / runs)
    return statistics.median(timings[1:])


def memory_bandwidth() -> float:
    """Measures bytes a second.

    It takes the better of a sum, which only reads, and a copy, counting its reads and writes.
    """
    source = torch.randn(_LARGE_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    sum_seconds = device_seconds(source.sum)
    copy_seconds = device_seconds(lambda: target.copy_(source))
    return _LARGE_BYTES / min(sum_seconds, copy_seconds / 2)


def matrix_rate() -> float:
    """Measures cuBLAS's FLOP/s in bfloat16, in a burst too short for the card to throttle much."""
    left, right = torch.randn(2, _MATRIX_SIZE, _MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    return 2 * _MATRIX_SIZE**3 / device_seconds(lambda: left @ right.T, runs=3)
