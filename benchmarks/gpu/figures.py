"""A measured number with its target, and the table that shows them."""

import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.gpu.workloads import BatchWorkload, Timing
from benchmarks.tables import print_header, print_row


class Figure(NamedTuple):
    """One line of the report: a measured value, and its target if it has one."""

    measure: str
    value: float
    unit: str
    at_least: float | None = None
    under: float | None = None

    def cells(self) -> list[str]:
        """Returns the text of the columns Measure, Result and Target."""
        digits = 0 if abs(self.value) >= 1000 else 2
        separator = "" if self.unit.startswith("%") else " "
        return [self.measure, f"{self.value:,.{digits}f}{separator}{self.unit}", self._verdict()]

    def _verdict(self) -> str:
        if self.at_least is not None:
            outcome = "met" if self.value >= self.at_least else "MISSED"
            return f"at least {self.at_least:,g}: {outcome}"
        if self.under is not None:
            outcome = "met" if self.value < self.under else "MISSED"
            return f"under {self.under:,g}: {outcome}"
        return ""


def step_figure(workload: BatchWorkload, contender: str, seconds: float) -> Figure:
    return Figure(f"{workload.name}: {contender}", 1000 * seconds, "ms")


def serving_figures(
    workload: BatchWorkload, contender: str, timings: list[Timing]
) -> Iterator[Figure]:
    """Yields the throughput and the time to first token, each the median over `timings`."""
    measure = f"{workload.name}: {contender}"
    rate = statistics.median(timing.output_tokens_per_s for timing in timings)
    yield Figure(measure, rate, "output tokens/s")
    ttft_s = statistics.median(timing.median_ttft_s for timing in timings)
    yield Figure(measure, 1000 * ttft_s, "ms to the median first token")


def print_figures(figures: Iterable[Figure]) -> None:
    print_header("Measure", "Result", "Target")
    for figure in figures:
        print_row(*figure.cells())
