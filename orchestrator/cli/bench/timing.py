"""The measurements of one request, and the latency limits (the SLO) that it is held to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from orchestrator.cli.bench.workload import RequestShape

GAP_PERCENTILE = 95


@dataclass(frozen=True)
class Failure:
    """Why a request did not complete."""

    kind: str  # what failures are grouped by, since messages differ in their numbers
    message: str
    status: int | None = None  # of an HTTP error

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


UNFINISHED = Failure("interrupted", "the run was stopped before the answer ended")


@dataclass
class RequestTiming:
    """One request's times and token counts, which are filled in while its response streams.

    Times are seconds on one clock. Counts are the server's, if it gives any.
    """

    shape: RequestShape
    sent_at: float
    ended_at: float
    token_times: list[float] = field(default_factory=list)  # one for each chunk that brought tokens
    first_chunk_tokens: int = 0
    input_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None
    failure: Failure | None = UNFINISHED  # None once the request has succeeded

    @property
    def ttft_s(self) -> float:
        return self.token_times[0] - self.sent_at

    @property
    def gaps_s(self) -> np.ndarray:
        """The times between consecutive chunks: the inter-token latencies."""
        return np.diff(self.token_times)

    @property
    def tail_gap_s(self) -> float | None:
        """The p95 gap, which is held to the limit. A response of one chunk has none."""
        if len(self.token_times) < 2:
            return None
        return float(np.percentile(self.gaps_s, GAP_PERCENTILE))


@dataclass(frozen=True)
class LatencyLimits:
    """The limits on time to first token and on the p95 gap, within which a request is goodput."""

    ttft_ms: float
    gap_ms: float

    def met_by(self, timing: RequestTiming) -> bool:
        if timing.failure or timing.ttft_s * 1000 > self.ttft_ms:
            return False
        return (timing.tail_gap_s or 0) * 1000 <= self.gap_ms


def concatenate_gaps_s(timings: Iterable[RequestTiming]) -> np.ndarray:
    """Returns the gaps of all the requests as one array, which is empty if there are none."""
    return np.concatenate([[], *(timing.gaps_s for timing in timings)])
