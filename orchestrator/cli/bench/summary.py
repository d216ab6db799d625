"""The figures of a run. The field names are those of the JSON report, and so are promised."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.cli.bench.timeline import Failure, LatencyLimits, RequestTiming
from orchestrator.cli.bench.workload import reusable_tokens


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @staticmethod
    def in_ms(seconds: Sequence[float] | np.ndarray) -> "Spread | None":
        if not len(seconds):
            return None
        values = np.asarray(seconds) * 1000
        return Spread(float(values.mean()), *np.percentile(values, [50, 90, 95, 99, 100]).tolist())


@dataclass(frozen=True)
class FailureCount:
    kind: str
    count: int
    first_message: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Tokens and times are those of the requests that succeeded. Rates are over the whole run."""

    duration_s: float
    sent: int
    succeeded: int
    within_limits: int
    ended_early: int
    failures: list[FailureCount]
    input_tokens: int
    output_tokens: int
    reusable_tokens: int
    cached_tokens: int | None
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float
    goodput_share: float
    ttft_ms: Spread | None
    gap_ms: Spread | None
    latency_ms: Spread | None


def summarise(timelines: Sequence[RequestTiming], limits: LatencyLimits) -> Summary:
    duration_s = max(each.ended_at for each in timelines) - min(each.sent_at for each in timelines)
    succeeded = [each for each in timelines if each.failure is None]
    within_limits = sum(map(limits.met_by, timelines))
    input_tokens = sum(each.input_tokens or each.shape.input_tokens for each in succeeded)
    output_tokens = sum(each.output_tokens for each in succeeded)
    cached = [each.cached_tokens for each in succeeded if each.cached_tokens is not None]
    return Summary(
        duration_s=duration_s,
        sent=len(timelines),
        succeeded=len(succeeded),
        within_limits=within_limits,
        ended_early=sum(each.output_tokens < each.shape.output_tokens for each in succeeded),
        failures=_count_by_kind([each.failure for each in timelines if each.failure]),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        reusable_tokens=reusable_tokens([each.shape for each in succeeded]),
        cached_tokens=sum(cached) if cached else None,
        requests_per_s=len(succeeded) / duration_s,
        input_tokens_per_s=input_tokens / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        goodput_per_s=within_limits / duration_s,
        goodput_share=within_limits / len(timelines),
        ttft_ms=Spread.in_ms([each.ttft_s for each in succeeded]),
        gap_ms=Spread.in_ms(np.concatenate([[], *(each.gaps_s for each in succeeded)])),
        latency_ms=Spread.in_ms([each.ended_at - each.sent_at for each in succeeded]),
    )


def _count_by_kind(failures: list[Failure]) -> list[FailureCount]:
    messages: dict[str, list[str]] = {}
    for failure in failures:
        messages.setdefault(failure.kind, []).append(failure.message)
    return [FailureCount(kind, len(each), each[0]) for kind, each in messages.items()]
