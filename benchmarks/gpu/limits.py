"""What the card can do at best."""

import statistics
from collections.abc import Callable

import torch

_LARGE_BYTES = 2 << 30
_MATRIX_SIZE = 8192
_HEAD_START_CYCLES = 10_000_000


def device_seconds(operation: Callable[[], object], runs: int = 10) -> float:
    """The median of three timings on the device's clock, after a warm-up."""
    timings = []
    for _ in range(4):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        # the host queues the runs meanwhile, so its pace is not timed
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(runs):
            operation()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1000 / runs)
    return statistics.median(timings[1:])


def memory_bandwidth() -> float:
    """Bytes a second: the better of a sum, which only reads, and a copy, counting its reads and writes."""
    source = torch.randn(_LARGE_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    return _LARGE_BYTES / min(
        device_seconds(source.sum), device_seconds(lambda: target.copy_(source)) / 2
    )


def matrix_rate() -> float:
    """Operations a second of cuBLAS in bfloat16, in a burst too short for the card to slow its clock much."""
    left, right = torch.randn(2, _MATRIX_SIZE, _MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    return 2 * _MATRIX_SIZE**3 / device_seconds(lambda: left @ right.T, runs=3)
