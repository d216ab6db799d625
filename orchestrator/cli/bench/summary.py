"""Computes a run's statistics: throughput, goodput and latency percentiles.

The field names here are those of the JSON report, and so are promised.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.cli.bench.timing import (
    Failure,
    LatencyLimits,
    RequestTiming,
    concatenate_gaps_s,
)
from orchestrator.cli.bench.workload import count_reusable_tokens


@dataclass(frozen=True)
class LatencyStats:
    """The mean and the percentiles of one kind of latency, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @staticmethod
    def from_seconds(seconds: Sequence[float] | np.ndarray) -> "LatencyStats | None":
        """Computes the statistics of the samples, or returns None if there are none."""
        if not len(seconds):
            return None
        values_ms = np.asarray(seconds) * 1000
        p50, p90, p95, p99, p100 = np.percentile(values_ms, [50, 90, 95, 99, 100]).tolist()
        mean = float(values_ms.mean())
        return LatencyStats(mean=mean, p50=p50, p90=p90, p95=p95, p99=p99, max=p100)


@dataclass(frozen=True)
class FailureCount:
    """How many requests failed in one way."""

    kind: str
    count: int
    first_message: str


@dataclass(frozen=True, kw_only=True)
class BenchSummary:
    """The totals of a run.

    Tokens and latencies are those of the requests that succeeded. Rates are over the whole run.
    """

    duration_s: float
    sent: int
    succeeded: int
    within_limits: int
    ended_early: int  # requests with fewer output tokens than were asked for
    failures: list[FailureCount]
    input_tokens: int
    output_tokens: int
    reusable_tokens: int  # what an unlimited prefix cache would have held
    cached_tokens: int | None  # what the server says that it held
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float  # requests within both limits
    goodput_share: float
    ttft_ms: LatencyStats | None
    gap_ms: LatencyStats | None
    latency_ms: LatencyStats | None


def summarize(timings: Sequence[RequestTiming], limits: LatencyLimits) -> BenchSummary:
    started_at = min(timing.sent_at for timing in timings)
    duration_s = max(timing.ended_at for timing in timings) - started_at
    succeeded = [timing for timing in timings if timing.failure is None]
    num_within_limits = sum(map(limits.met_by, timings))
    input_tokens = sum(timing.input_tokens or timing.shape.input_tokens for timing in succeeded)
    output_tokens = sum(timing.output_tokens for timing in succeeded)
    cached = [timing.cached_tokens for timing in succeeded if timing.cached_tokens is not None]
    latencies_s = [timing.ended_at - timing.sent_at for timing in succeeded]
    return BenchSummary(
        duration_s=duration_s,
        sent=len(timings),
        succeeded=len(succeeded),
        within_limits=num_within_limits,
        ended_early=sum(timing.output_tokens < timing.shape.output_tokens for timing in succeeded),
        failures=_count_by_kind([timing.failure for timing in timings if timing.failure]),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        reusable_tokens=count_reusable_tokens([timing.shape for timing in succeeded]),
        cached_tokens=sum(cached) if cached else None,
        requests_per_s=len(succeeded) / duration_s,
        input_tokens_per_s=input_tokens / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        goodput_per_s=num_within_limits / duration_s,
        goodput_share=num_within_limits / len(timings),
        ttft_ms=LatencyStats.from_seconds([timing.ttft_s for timing in succeeded]),
        gap_ms=LatencyStats.from_seconds(concatenate_gaps_s(succeeded)),
        latency_ms=LatencyStats.from_seconds(latencies_s),
    )


def _count_by_kind(failures: list[Failure]) -> list[FailureCount]:
    by_kind: dict[str, list[str]] = {}
    for failure in failures:
        by_kind.setdefault(failure.kind, []).append(failure.message)
    return [FailureCount(kind, len(messages), messages[0]) for kind, messages in by_kind.items()]
