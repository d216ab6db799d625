"""A run's results, as a table and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, fields
from functools import cached_property
from typing import Any

from orchestrator.cli.bench.endpoint import ApiFeatures
from orchestrator.cli.bench.settings import BenchSettings
from orchestrator.cli.bench.summary import Spread, Summary, summarise
from orchestrator.cli.bench.timeline import GAP_PERCENTILE, LatencyLimits, RequestTiming

FORMAT_VERSION = 1  # changes when a field is removed or changes its meaning, not when one is added
NOTABLE_DELAY_S = 0.1
NOTABLE_CACHED_SHARE = 0.05
_LABEL_WIDTH = 21


@dataclass(frozen=True, kw_only=True)
class BenchReport:
    url: str
    model: str
    dialect: ApiFeatures
    settings: BenchSettings
    limits: LatencyLimits
    timelines: list[RequestTiming]
    longest_delay_s: float

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.timelines, self.limits)

    def table(self) -> str:
        heading = [f"{self.model} at {self.url}", self.settings.describe()]
        totals = [f"{label:<{_LABEL_WIDTH}}{text}" for label, text in self._totals()]
        sections = [
            heading,
            list(self._spreads()),
            totals,
            [f"Note: {note}" for note in self._notes()],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def json(self) -> str:
        document = {
            "format_version": FORMAT_VERSION,
            "server": {"url": self.url, "model": self.model, **asdict(self.dialect)},
            "settings": asdict(self.settings),
            "limits": asdict(self.limits),
            "summary": asdict(self.summary),
            "notes": list(self._notes()),
            "requests": [self._request(timeline) for timeline in self.timelines],
        }
        return json.dumps(document, indent=2)

    def goodput(self) -> str:
        summary = self.summary
        return (
            f"{summary.goodput_per_s:,.2f} requests/s: {summary.within_limits:,} of {summary.sent:,} "
            f"({summary.goodput_share:.1%}) had a first token within {self.limits.ttft_ms:g} ms "
            f"and a p{GAP_PERCENTILE} gap within {self.limits.gap_ms:g} ms"
        )

    def _spreads(self) -> Iterator[str]:
        summary = self.summary
        if summary.succeeded:
            yield "ms".ljust(_LABEL_WIDTH) + "".join(
                f"{field.name:>10}" for field in fields(Spread)
            )
        rows = {
            "First token": summary.ttft_ms,
            "Gap between tokens": summary.gap_ms,
            "Request": summary.latency_ms,
        }
        for label, spread in rows.items():
            if spread:
                yield label.ljust(_LABEL_WIDTH) + "".join(
                    f" {value:>9,.1f}" for value in astuple(spread)
                )

    def _totals(self) -> Iterator[tuple[str, str]]:
        summary = self.summary
        failed = summary.sent - summary.succeeded
        yield (
            "Requests",
            f"{summary.succeeded:,} succeeded and {failed:,} failed in {summary.duration_s:,.1f} s",
        )
        for failure in summary.failures:
            yield f"  {failure.count:,} failed", f"{failure.kind}: {failure.first_message}"
        tokens = f"{summary.output_tokens_per_s:,.1f} output tokens/s, {summary.input_tokens_per_s:,.1f} input tokens/s"
        yield "Throughput", f"{summary.requests_per_s:,.2f} requests/s, {tokens}"
        yield "Goodput", self.goodput()
        if summary.reusable_tokens:
            shared = f"{summary.reusable_tokens / summary.input_tokens:.1%} of input tokens could be reused"
            if summary.cached_tokens is not None:
                shared += (
                    f", and the server reused {summary.cached_tokens / summary.input_tokens:.1%}"
                )
            yield "Shared prefixes", shared

    def _notes(self) -> Iterator[str]:
        """Whatever makes the figures mean something else than was asked for."""
        summary = self.summary
        if not self.dialect.token_ids:
            yield "the server refuses token IDs, so prompts were words of about one token each"
        if not self.dialect.ignore_eos:
            yield "the server refuses ignore_eos, so the model could end its answers"
        if summary.ended_early:
            yield f"{summary.ended_early:,} of the answers had fewer tokens than were asked for"
        if (
            summary.cached_tokens or 0
        ) - summary.reusable_tokens > NOTABLE_CACHED_SHARE * summary.input_tokens:
            yield f"the server had {summary.cached_tokens:,} input tokens cached; has it seen this --seed before?"
        if self.longest_delay_s > NOTABLE_DELAY_S:
            yield f"requests left up to {self.longest_delay_s * 1000:,.0f} ms late: the load generator was short of CPU"

    def _request(self, timeline: RequestTiming) -> dict[str, Any]:
        return {
            "sent_s": round(timeline.sent_at - self.timelines[0].sent_at, 6),
            "input_tokens": timeline.input_tokens or timeline.shape.input_tokens,
            "output_tokens": timeline.output_tokens,
            "cached_tokens": timeline.cached_tokens,
            "ttft_ms": _ms(timeline.ttft_s if timeline.token_times else None),
            "p95_gap_ms": _ms(timeline.tail_gap_s),
            "max_gap_ms": _ms(max(timeline.gaps_s.tolist(), default=None)),
            "latency_ms": _ms(timeline.ended_at - timeline.sent_at),
            "within_limits": self.limits.met_by(timeline),
            "error": str(timeline.failure) if timeline.failure else None,
        }


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)
