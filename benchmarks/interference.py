"""Measures how long prompts hold up other streams: 4 steady streams, and a 1,024-token prompt every 8 s for 40 s."""

import asyncio
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import numpy as np

from benchmarks.contenders import (
    Contender,
    comparison_parser,
    in_turn,
    of_side,
    seeds_from,
    started,
)
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import HANG_UP_SECONDS, require_exact_work
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import UNFINISHED, RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape

STEADY_STREAMS = 4
# meant to outlast a run; one that ends is replaced
STEADY_SHAPE = RequestShape(input_tokens=32, output_tokens=3000)
LONG_PROMPTS = 5
LONG_PROMPT_TOKENS = 1024
LONG_OUTPUT_TOKENS = 4  # more than one, or a split cluster would have no KV to move
PERIOD_SECONDS = 8.0
POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Trial:
    p99_gap_ms: float
    max_gap_ms: float
    ttft_ms: float  # the median of the long prompts
    keeps_up: bool  # each long prompt had its first token before the next was due

    def __str__(self) -> str:
        return f"p99 gap {self.p99_gap_ms:.0f} ms, longest {self.max_gap_ms:.0f} ms, first token {self.ttft_ms:.0f} ms"


def trial_of(steady: Sequence[RequestTiming], long: Sequence[RequestTiming]) -> Trial:
    prefills = [(each.sent_at, each.token_times[0]) for each in long]
    gaps = [
        after - before
        for stream in steady
        for before, after in pairwise(stream.token_times)
        if any(before < end and after > start for start, end in prefills)
    ]
    if not gaps:
        raise BenchmarkError("no steady stream was running during a long prompt")
    return Trial(
        p99_gap_ms=1000 * float(np.percentile(gaps, 99)),
        max_gap_ms=1000 * max(gaps),
        ttft_ms=1000 * statistics.median(each.ttft_s for each in long),
        keeps_up=all(each.ttft_s < PERIOD_SECONDS for each in long),
    )


async def run_trial(url: str, seeds: tuple[int, int]) -> Trial:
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
            while sum(len(each.token_times) > 1 for each in steady.timings) < STEADY_STREAMS:
                await asyncio.sleep(POLL_SECONDS)
            await long.send_on_schedule(_long_prompts(long.timings))
            await _next_token_of_each(
                [each for each in steady.timings if each.failure is UNFINISHED]
            )
            streams.cancel()
    await asyncio.sleep(HANG_UP_SECONDS)
    return trial_of(steady.timings, long.timings)


def _long_prompts(sent: Sequence[RequestTiming]) -> Iterator[RequestShape]:
    """Ends early once the server is seen not to keep up."""
    for index in range(LONG_PROMPTS):
        if any(each.token_times and each.ttft_s >= PERIOD_SECONDS for each in sent):
            return
        yield RequestShape(LONG_PROMPT_TOKENS, LONG_OUTPUT_TOKENS, arrival_s=index * PERIOD_SECONDS)


async def _next_token_of_each(streams: Sequence[RequestTiming]) -> None:
    """A gap that is still open when the last long prompt ends must be counted too."""
    for stream, seen in [(each, len(each.token_times)) for each in streams]:
        while stream.failure is UNFINISHED and len(stream.token_times) == seen:
            await asyncio.sleep(POLL_SECONDS)


def keeps_up(trials: Sequence[Trial]) -> bool:
    return 2 * sum(each.keeps_up for each in trials) > len(trials)


def _median(trials: Sequence[Trial], figure: str) -> float:
    return statistics.median(getattr(each, figure) for each in trials)


def baseline(results: dict[Contender, list[Trial]]) -> Contender | None:
    """The peer with the shortest gaps of those that keep up, which is the one with the smallest batch."""
    able = [each for each in of_side(list(results), "peer") if keeps_up(results[each])]
    return min(able, key=lambda each: _median(results[each], "p99_gap_ms"), default=None)


def print_results(results: dict[Contender, list[Trial]]) -> None:
    peer = baseline(results)
    print(
        f"Gaps that overlap a long prompt's prefill. Ratios are to: {peer.name if peer else 'no peer that keeps up'}"
    )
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
            median_and_range([getattr(each, figure) for each in trials], digits=0)
            for figure in figures
        ]
        ratios = [
            f"{_median(trials, figure) / _median(results[peer], figure):.2f}" if peer else ""
            for figure in ("p99_gap_ms", "ttft_ms")
        ]
        print_row(contender.name, *cells, "yes" if keeps_up(trials) else "no", *ratios)


def main() -> None:
    arguments = comparison_parser("interference", __doc__).parse_args()
    seeds = seeds_from(arguments.seed)
    with clean_exit(), started(arguments, next(seeds)) as contenders:
        results: dict[Contender, list[Trial]] = {contender: [] for contender in contenders}
        for turn in range(arguments.repeats):
            shared_seeds = (next(seeds), next(seeds))
            for contender in in_turn(contenders, turn):
                with contender.turn() as url:
                    results[contender].append(asyncio.run(run_trial(url, shared_seeds)))
                print(f"{contender.name}: {results[contender][-1]}", file=sys.stderr)
        print_results(results)


if __name__ == "__main__":
    main()
