"""Plots a run of `baton bench`: each request against the limits, the throughput and the gaps."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.cli.bench.report import BenchReport
from orchestrator.cli.bench.timing import GAP_PERCENTILE, RequestTiming, concatenate_gaps_s

_GOOD_COLOUR = "#0072b2"
_SLOW_COLOUR = "#e69f00"
_FAILED_COLOUR = "#c00000"
_MAX_BINS = 40
_MIN_CHUNKS_PER_BIN = 20  # with fewer, the curve shows where the bins' edges fall


def save_plot(report: BenchReport, path: Path) -> None:
    build_figure(report).savefig(path, dpi=120)


def build_figure(report: BenchReport) -> Figure:
    figure = Figure(figsize=(11, 8), layout="constrained")
    title = f"{report.model}\n{report.settings.describe()}\nGoodput {report.describe_goodput()}"
    figure.suptitle(title, fontsize=11, parse_math=False)
    ttft_axes, tail_gap_axes, throughput_axes, all_gaps_axes = figure.subplots(2, 2).flat
    succeeded = [timing for timing in report.timings if timing.failure is None]

    ttft_axes.set(title="Time to first token")
    ttfts_s = [(timing, timing.ttft_s) for timing in succeeded]
    _plot_requests(ttft_axes, report, ttfts_s, report.limits.ttft_ms)

    tail_gap_axes.set(title=f"Each request's p{GAP_PERCENTILE} gap between tokens")
    gaps_s = [(timing, timing.tail_gap_s) for timing in succeeded]
    tail_gaps_s = [(timing, gap_s) for timing, gap_s in gaps_s if gap_s is not None]
    _plot_requests(tail_gap_axes, report, tail_gaps_s, report.limits.gap_ms)

    _plot_throughput(throughput_axes, report, succeeded)
    _plot_all_gaps(all_gaps_axes, succeeded)
    handles, labels = ttft_axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_requests(
    axes: Axes, report: BenchReport, points: list[tuple[RequestTiming, float]], limit_ms: float
) -> None:
    """Scatters a latency, given in seconds for each request, against when the request was sent.

    Failed requests have no latency, so they go along the top.
    """
    started_at = report.timings[0].sent_at
    for is_good, colour, marker, label in (
        (True, _GOOD_COLOUR, "o", "within both limits"),
        (False, _SLOW_COLOUR, "^", "over a limit"),
    ):
        group = [point for point in points if report.limits.met_by(point[0]) == is_good]
        axes.scatter(
            [timing.sent_at - started_at for timing, _ in group],
            [seconds * 1000 for _, seconds in group],
            s=18,
            color=colour,
            marker=marker,
            alpha=0.8,
            label=f"{label} ({len(group)})",
        )
    top_ms = 1.12 * max([limit_ms, *(seconds * 1000 for _, seconds in points)])
    failed_at = [timing.sent_at - started_at for timing in report.timings if timing.failure]
    axes.scatter(
        failed_at,
        [0.97 * top_ms] * len(failed_at),
        color=_FAILED_COLOUR,
        marker="x",
        label=f"failed ({len(failed_at)})",
    )
    axes.axhline(limit_ms, color="grey", linestyle="--", label="limit")
    axes.set(xlabel="sent at, s", ylabel="ms", ylim=(0, top_ms))


def _plot_throughput(axes: Axes, report: BenchReport, succeeded: list[RequestTiming]) -> None:
    """Plots output tokens a second over time. A request's tokens are spread over its chunks."""
    chunk_times = np.concatenate([[], *(timing.token_times for timing in succeeded)])
    chunk_times -= report.timings[0].sent_at
    num_chunks = [len(timing.token_times) for timing in succeeded]
    tokens_per_chunk = [timing.output_tokens / len(timing.token_times) for timing in succeeded]
    tokens, edges = np.histogram(
        chunk_times,
        bins=min(_MAX_BINS, 1 + len(chunk_times) // _MIN_CHUNKS_PER_BIN),
        range=(0, report.summary.duration_s),
        weights=np.repeat(tokens_per_chunk, num_chunks),
    )
    axes.stairs(tokens / np.diff(edges), edges, fill=True, color=_GOOD_COLOUR, alpha=0.7)
    axes.set(title="Output throughput", xlabel="time, s", ylabel="tokens/s")


def _plot_all_gaps(axes: Axes, succeeded: list[RequestTiming]) -> None:
    """Plots the tail distribution of the gaps of all requests together, on a log scale."""
    axes.set(
        title="All gaps between tokens", xlabel="gap, ms", ylabel="share of gaps at least this long"
    )
    gaps_ms = np.sort(concatenate_gaps_s(succeeded)) * 1000
    if len(gaps_ms):
        axes.step(gaps_ms, 1 - np.arange(len(gaps_ms)) / len(gaps_ms), color=_GOOD_COLOUR)
        axes.set(yscale="log", xlim=(0, None))
        axes.yaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
        axes.tick_params(axis="y", which="minor", labelleft=False)
