"""A run's results as a picture: each request against the limits, and the flow of tokens."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.cli.bench.report import BenchReport
from orchestrator.cli.bench.timeline import GAP_PERCENTILE, RequestTiming

_GOOD, _SLOW, _FAILED = "#0072b2", "#e69f00", "#c00000"
_MAX_BINS = 40
_TOKENS_A_BIN = 20  # with fewer, the curve shows where the bins' edges fall


def draw(report: BenchReport) -> Figure:
    figure = Figure(figsize=(11, 8), layout="constrained")
    title = f"{report.model}\n{report.settings.describe()}\nGoodput {report.goodput()}"
    figure.suptitle(title, fontsize=11, parse_math=False)
    (first_tokens, gaps), (flow, all_gaps) = figure.subplots(2, 2)
    succeeded = [each for each in report.timelines if each.failure is None]

    first_tokens.set(title="Time to first token")
    _requests(
        first_tokens, report, [(each, each.ttft_s) for each in succeeded], report.limits.ttft_ms
    )
    gaps.set(title=f"Each request's p{GAP_PERCENTILE} gap between tokens")
    tail_gaps = [(each, gap) for each in succeeded if (gap := each.tail_gap_s) is not None]
    _requests(gaps, report, tail_gaps, report.limits.gap_ms)
    _token_flow(flow, report, succeeded)
    _gap_tail(all_gaps, succeeded)
    figure.legend(
        *first_tokens.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
    )
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def save_plot(report: BenchReport, path: Path) -> None:
    draw(report).savefig(path, dpi=120)


def _requests(
    axes: Axes, report: BenchReport, seconds: list[tuple[RequestTiming, float]], limit_ms: float
) -> None:
    started_at = report.timelines[0].sent_at
    for is_good, colour, marker, label in (
        (True, _GOOD, "o", "within both limits"),
        (False, _SLOW, "^", "over a limit"),
    ):
        chosen = [(each, value) for each, value in seconds if report.limits.met_by(each) == is_good]
        sent = [each.sent_at - started_at for each, _ in chosen]
        values_ms = [value * 1000 for _, value in chosen]
        axes.scatter(
            sent,
            values_ms,
            s=18,
            color=colour,
            marker=marker,
            alpha=0.8,
            label=f"{label} ({len(chosen)})",
        )
    top = 1.12 * max([limit_ms, *(value * 1000 for _, value in seconds)])
    failed = [each.sent_at - started_at for each in report.timelines if each.failure]
    axes.scatter(
        failed,
        [0.97 * top] * len(failed),
        color=_FAILED,
        marker="x",
        label=f"failed ({len(failed)})",
    )
    axes.axhline(limit_ms, color="grey", linestyle="--", label="limit")
    axes.set(xlabel="sent at, s", ylabel="ms", ylim=(0, top))


def _token_flow(axes: Axes, report: BenchReport, succeeded: list[RequestTiming]) -> None:
    times = (
        np.concatenate([[], *(each.token_times for each in succeeded)])
        - report.timelines[0].sent_at
    )
    tokens_a_chunk = [each.output_tokens / len(each.token_times) for each in succeeded]
    weights = np.repeat(tokens_a_chunk, [len(each.token_times) for each in succeeded])
    bins = min(_MAX_BINS, 1 + len(times) // _TOKENS_A_BIN)
    tokens, edges = np.histogram(times, bins, range=(0, report.summary.duration_s), weights=weights)
    axes.stairs(tokens / np.diff(edges), edges, fill=True, color=_GOOD, alpha=0.7)
    axes.set(title="Output throughput", xlabel="time, s", ylabel="tokens/s")


def _gap_tail(axes: Axes, succeeded: list[RequestTiming]) -> None:
    axes.set(
        title="All gaps between tokens", xlabel="gap, ms", ylabel="share of gaps at least this long"
    )
    gaps_ms = np.sort(np.concatenate([[], *(each.gaps_s for each in succeeded)])) * 1000
    if len(gaps_ms):
        axes.step(gaps_ms, 1 - np.arange(len(gaps_ms)) / len(gaps_ms), color=_GOOD)
        axes.set(yscale="log", xlim=(0, None))
        axes.yaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
        axes.tick_params(axis="y", which="minor", labelleft=False)
