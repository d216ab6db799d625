"""Measures how much the prefill of long prompts delays other streams' tokens.

Four steady streams decode, while a 1,024-token prompt arrives every 8 s for 40 s.
"""

import asyncio
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import numpy as np

from benchmarks.contenders import (
    Contender,
    build_comparison_parser,
    filter_by_side,
    seeds_from,
    start_contenders,
    turn_order,
)
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import HANG_UP_SECONDS, require_exact_work
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import UNFINISHED, RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape

STEADY_STREAMS = 4
# A steady stream is meant to outlast a trial. One that ends sooner is replaced.
STEADY_SHAPE = RequestShape(input_tokens=32, output_tokens=3000)
LONG_PROMPTS = 5
LONG_PROMPT_TOKENS = 1024
LONG_OUTPUT_TOKENS = 4  # more than one, or a split cluster would have no KV to move
PERIOD_SECONDS = 8.0
POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class InterferenceTrial:
    """One trial's figures. The gaps are the steady streams', during long prompts' prefills."""

    p99_gap_ms: float
    max_gap_ms: float
    ttft_ms: float  # the median of the long prompts
    keeps_up: bool  # each long prompt had its first token before the next was due

    def __str__(self) -> str:
        return (
            f"p99 gap {self.p99_gap_ms:.0f} ms, longest {self.max_gap_ms:.0f} ms, "
            f"first token {self.ttft_ms:.0f} ms"
        )


def summarize_trial(
    steady: Sequence[RequestTiming], long: Sequence[RequestTiming]
) -> InterferenceTrial:
    """Computes a trial's figures from the gaps that overlap a long prompt's prefill."""
    prefills = [(timing.sent_at, timing.token_times[0]) for timing in long]
    gaps = [
        after - before
        for stream in steady
        for before, after in pairwise(stream.token_times)
        if any(before < end and after > start for start, end in prefills)
    ]
    if not gaps:
        raise BenchmarkError("no steady stream was running during a long prompt")
    return InterferenceTrial(
        p99_gap_ms=1000 * float(np.percentile(gaps, 99)),
        max_gap_ms=1000 * max(gaps),
        ttft_ms=1000 * statistics.median(timing.ttft_s for timing in long),
        keeps_up=all(timing.ttft_s < PERIOD_SECONDS for timing in long),
    )


async def run_trial(url: str, seeds: tuple[int, int]) -> InterferenceTrial:
    """Starts the steady streams, and sends the long prompts once all of them are decoding.

    `seeds` has the seed of the steady streams' prompts, and then that of the long prompts.
    """
    async with connect(url) as endpoint:
        steady, long = (
            LoadGenerator(
                endpoint, RandomPrompts(seed), lambda ended: require_exact_work(url, [ended])
            )
            for seed in seeds
        )
        async with asyncio.TaskGroup() as tasks:
            streams = tasks.create_task(
                steady.send_concurrently(repeat(STEADY_SHAPE), STEADY_STREAMS)
            )
            while sum(len(timing.token_times) > 1 for timing in steady.timings) < STEADY_STREAMS:
                await asyncio.sleep(POLL_SECONDS)
            await long.send_on_schedule(_long_prompts(long.timings))
            await _wait_for_next_tokens(
                [timing for timing in steady.timings if timing.failure is UNFINISHED]
            )
            streams.cancel()
    await asyncio.sleep(HANG_UP_SECONDS)
    return summarize_trial(steady.timings, long.timings)


def _long_prompts(sent: Sequence[RequestTiming]) -> Iterator[RequestShape]:
    """Yields the long prompts' shapes, and stops early once the server is seen not to keep up."""
    for index in range(LONG_PROMPTS):
        if any(timing.token_times and timing.ttft_s >= PERIOD_SECONDS for timing in sent):
            return
        yield RequestShape(LONG_PROMPT_TOKENS, LONG_OUTPUT_TOKENS, arrival_s=index * PERIOD_SECONDS)


async def _wait_for_next_tokens(streams: Sequence[RequestTiming]) -> None:
    """Waits until each stream has another token or has ended.

    A gap that is still open when the last long prompt ends must be counted too.
    """
    chunk_counts = [len(stream.token_times) for stream in streams]
    for stream, num_chunks in zip(streams, chunk_counts, strict=True):
        while stream.failure is UNFINISHED and len(stream.token_times) == num_chunks:
            await asyncio.sleep(POLL_SECONDS)


def mostly_keeps_up(trials: Sequence[InterferenceTrial]) -> bool:
    """Returns whether the server kept up in more than half of its trials."""
    return 2 * sum(trial.keeps_up for trial in trials) > len(trials)


def _median(trials: Sequence[InterferenceTrial], figure: str) -> float:
    return statistics.median(getattr(trial, figure) for trial in trials)


def choose_baseline(results: dict[Contender, list[InterferenceTrial]]) -> Contender | None:
    """Returns the peer with the shortest gaps, of those that keep up.

    In practice, that is the one with the smallest batch.
    """
    peers = [
        peer for peer in filter_by_side(list(results), "peer") if mostly_keeps_up(results[peer])
    ]
    return min(peers, key=lambda peer: _median(results[peer], "p99_gap_ms"), default=None)


def print_results(results: dict[Contender, list[InterferenceTrial]]) -> None:
    peer = choose_baseline(results)
    peer_name = peer.name if peer else "no peer that keeps up"
    print(f"Gaps that overlap a long prompt's prefill. Ratios are to: {peer_name}")
    print_header(
        "Server",
        "p99 gap, ms",
        "Longest gap, ms",
        "First token, ms",
        "Keeps up",
        "p99 ratio",
        "TTFT ratio",
    )
    for contender, trials in results.items():
        figures = ("p99_gap_ms", "max_gap_ms", "ttft_ms")
        cells = [
            median_and_range([getattr(trial, figure) for trial in trials], digits=0)
            for figure in figures
        ]
        ratios = [
            f"{_median(trials, figure) / _median(results[peer], figure):.2f}" if peer else ""
            for figure in ("p99_gap_ms", "ttft_ms")
        ]
        print_row(contender.name, *cells, "yes" if mostly_keeps_up(trials) else "no", *ratios)


def main() -> None:
    arguments = build_comparison_parser("interference", __doc__).parse_args()
    seeds = seeds_from(arguments.seed)
    with clean_exit(), start_contenders(arguments, next(seeds)) as contenders:
        results: dict[Contender, list[InterferenceTrial]] = {
            contender: [] for contender in contenders
        }
        for turn in range(arguments.repeats):
            shared_seeds = (next(seeds), next(seeds))
            for contender in turn_order(contenders, turn):
                with contender.turn() as url:
                    results[contender].append(asyncio.run(run_trial(url, shared_seeds)))
                print(f"{contender.name}: {results[contender][-1]}", file=sys.stderr)
        print_results(results)


if __name__ == "__main__":
    main()
