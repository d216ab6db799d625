"""What became of one request, and the limits that it is held to."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.cli.bench.workload import RequestShape

GAP_PERCENTILE = 95


@dataclass(frozen=True)
class Failure:
    kind: str  # what failures are grouped by, since messages differ in their numbers
    message: str
    status: int | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


UNFINISHED = Failure("interrupted", "the run was stopped before the answer ended")


@dataclass
class RequestTiming:
    """Filled in while the answer streams. Times are seconds on one clock; counts are the server's if it gives any."""

    shape: RequestShape
    sent_at: float
    ended_at: float
    token_times: list[float] = field(default_factory=list)  # one for each chunk that brought tokens
    first_chunk_tokens: int = 0
    input_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None
    failure: Failure | None = UNFINISHED

    @property
    def ttft_s(self) -> float:
        return self.token_times[0] - self.sent_at

    @property
    def gaps_s(self) -> np.ndarray:
        return np.diff(self.token_times)

    @property
    def tail_gap_s(self) -> float | None:
        """The gap that is held to the limit. An answer of one chunk has none."""
        return (
            float(np.percentile(self.gaps_s, GAP_PERCENTILE)) if len(self.token_times) > 1 else None
        )


@dataclass(frozen=True)
class LatencyLimits:
    ttft_ms: float
    gap_ms: float

    def met_by(self, timeline: RequestTiming) -> bool:
        if timeline.failure:
            return False
        return (
            timeline.ttft_s * 1000 <= self.ttft_ms
            and (timeline.tail_gap_s or 0) * 1000 <= self.gap_ms
        )
