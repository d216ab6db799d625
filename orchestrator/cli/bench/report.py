"""Formats the results of `baton bench`, as a table and as JSON whose fields are promised."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, fields
from functools import cached_property
from typing import Any

from orchestrator.cli.bench.endpoint import ApiFeatures
from orchestrator.cli.bench.settings import BenchSettings
from orchestrator.cli.bench.summary import BenchSummary, LatencyStats, summarize
from orchestrator.cli.bench.timing import GAP_PERCENTILE, LatencyLimits, RequestTiming

FORMAT_VERSION = 1  # changes when a field is removed or changes its meaning, not when one is added
NOTABLE_DELAY_S = 0.1
NOTABLE_CACHED_SHARE = 0.05
_LABEL_WIDTH = 21


@dataclass(frozen=True, kw_only=True)
class BenchReport:
    """All that is known of one run: the server, the settings, and every request's timing."""

    url: str
    model: str
    features: ApiFeatures
    settings: BenchSettings
    limits: LatencyLimits
    timings: list[RequestTiming]  # in order of sending, and never empty
    max_send_delay_s: float

    @cached_property
    def summary(self) -> BenchSummary:
        return summarize(self.timings, self.limits)

    def format_table(self) -> str:
        sections = [
            [f"{self.model} at {self.url}", self.settings.describe()],
            [label.ljust(_LABEL_WIDTH) + text for label, text in self._latency_rows()],
            [label.ljust(_LABEL_WIDTH) + text for label, text in self._total_rows()],
            [f"Note: {note}" for note in self._notes()],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def to_json(self) -> str:
        document = {
            "format_version": FORMAT_VERSION,
            "server": {"url": self.url, "model": self.model, **asdict(self.features)},
            "settings": asdict(self.settings),
            "limits": asdict(self.limits),
            "summary": asdict(self.summary),
            "notes": list(self._notes()),
            "requests": [self._request_to_dict(timing) for timing in self.timings],
        }
        return json.dumps(document, indent=2)

    def describe_goodput(self) -> str:
        summary = self.summary
        return (
            f"{summary.goodput_per_s:,.2f} requests/s: "
            f"{summary.within_limits:,} of {summary.sent:,} ({summary.goodput_share:.1%}) "
            f"had a first token within {self.limits.ttft_ms:g} ms "
            f"and a p{GAP_PERCENTILE} gap within {self.limits.gap_ms:g} ms"
        )

    def _latency_rows(self) -> Iterator[tuple[str, str]]:
        """Yields the label and the text of each row of percentiles, under their heading."""
        summary = self.summary
        if summary.succeeded:
            yield "ms", "".join(f"{field.name:>10}" for field in fields(LatencyStats))
        rows = {
            "First token": summary.ttft_ms,
            "Gap between tokens": summary.gap_ms,
            "Request": summary.latency_ms,
        }
        for label, stats in rows.items():
            if stats:
                yield label, "".join(f" {value:>9,.1f}" for value in astuple(stats))

    def _total_rows(self) -> Iterator[tuple[str, str]]:
        """Yields the label and the text of each row of counts and rates."""
        summary = self.summary
        counts = f"{summary.succeeded:,} succeeded and {summary.sent - summary.succeeded:,} failed"
        yield "Requests", f"{counts} in {summary.duration_s:,.1f} s"
        for failure in summary.failures:
            yield f"  {failure.count:,} failed", f"{failure.kind}: {failure.first_message}"
        throughput = (
            f"{summary.requests_per_s:,.2f} requests/s, "
            f"{summary.output_tokens_per_s:,.1f} output tokens/s, "
            f"{summary.input_tokens_per_s:,.1f} input tokens/s"
        )
        yield "Throughput", throughput
        yield "Goodput", self.describe_goodput()
        if summary.reusable_tokens:
            reusable_share = summary.reusable_tokens / summary.input_tokens
            reuse = f"{reusable_share:.1%} of input tokens could be reused"
            if summary.cached_tokens is not None:
                cached_share = summary.cached_tokens / summary.input_tokens
                reuse += f", and the server reused {cached_share:.1%}"
            yield "Shared prefixes", reuse

    def _notes(self) -> Iterator[str]:
        """Yields a warning for each thing that makes the run differ from what was asked for."""
        summary = self.summary
        if not self.features.token_ids:
            yield "the server refuses token IDs, so prompts were words of about one token each"
        if not self.features.ignore_eos:
            yield "the server refuses ignore_eos, so the model could end its answers"
        if summary.ended_early:
            yield f"{summary.ended_early:,} of the answers had fewer tokens than were asked for"
        unexpectedly_cached = (summary.cached_tokens or 0) - summary.reusable_tokens
        if unexpectedly_cached > NOTABLE_CACHED_SHARE * summary.input_tokens:
            cached = f"{summary.cached_tokens:,} input tokens cached"
            yield f"the server had {cached}; has it seen this --seed before?"
        if self.max_send_delay_s > NOTABLE_DELAY_S:
            delay = f"{self.max_send_delay_s * 1000:,.0f} ms"
            yield f"requests left up to {delay} late: the load generator was short of CPU"

    def _request_to_dict(self, timing: RequestTiming) -> dict[str, Any]:
        return {
            "sent_s": round(timing.sent_at - self.timings[0].sent_at, 6),
            "input_tokens": timing.input_tokens or timing.shape.input_tokens,
            "output_tokens": timing.output_tokens,
            "cached_tokens": timing.cached_tokens,
            "ttft_ms": _to_ms(timing.ttft_s if timing.token_times else None),
            "p95_gap_ms": _to_ms(timing.tail_gap_s),
            "max_gap_ms": _to_ms(max(timing.gaps_s.tolist(), default=None)),
            "latency_ms": _to_ms(timing.ended_at - timing.sent_at),
            "within_limits": self.limits.met_by(timing),
            "error": str(timing.failure) if timing.failure else None,
        }


def _to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)
