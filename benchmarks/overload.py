"""Offers a cluster many times the rate that it can sustain: does it keep its throughput, and refuse quickly?"""

import argparse
import asyncio
import math
from collections.abc import Sequence
from http import HTTPStatus
from statistics import median, quantiles

from benchmarks.contenders import add_repeats, positive, seeds_from
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import WARM_UP, require_exact_work, send_together
from benchmarks.server import BATON_COMMAND, running
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape, with_poisson_arrivals

SHAPE = RequestShape(input_tokens=32, output_tokens=24)
QUEUE_SIZE = 48  # small, so that a trial soon reaches it
CONCURRENCIES = (QUEUE_SIZE // 4, QUEUE_SIZE // 2, QUEUE_SIZE)


async def send(
    url: str, seed: int, count: int, *, streams: int = 0, rate: float = 0.0
) -> list[RequestTiming]:
    async with connect(url) as endpoint:
        sender = LoadGenerator(endpoint, RandomPrompts(seed))
        if streams:
            await sender.send_concurrently([SHAPE] * count, streams)
        else:
            await sender.send_on_schedule(with_poisson_arrivals([SHAPE] * count, rate, seed))
    require_exact_work(url, [each for each in sender.timings if not is_refused(each)])
    return sender.timings


def is_refused(timeline: RequestTiming) -> bool:
    return timeline.failure is not None and timeline.failure.status == HTTPStatus.TOO_MANY_REQUESTS


def completed_per_second(timelines: Sequence[RequestTiming]) -> float:
    completed = [each for each in timelines if not each.failure]
    return len(completed) / (max(each.ended_at for each in completed) - timelines[0].sent_at)


def measure(url: str, factor: int, repeats: int) -> None:
    seeds = seeds_from(0)
    send_together(url, WARM_UP, next(seeds))

    def closed_loop(streams: int, count: int) -> float:
        return completed_per_second(asyncio.run(send(url, next(seeds), count, streams=streams)))

    best_streams = max(CONCURRENCIES, key=lambda streams: closed_loop(streams, 2 * QUEUE_SIZE))
    peaks = []
    overloaded = []
    refusals_ms = []
    for _ in range(repeats):
        # Both complete about three queues' worth, so that filling and emptying the cluster weighs the same in each.
        peaks.append(closed_loop(best_streams, 3 * QUEUE_SIZE))
        timelines = asyncio.run(
            send(url, next(seeds), 2 * QUEUE_SIZE * factor, rate=factor * peaks[-1])
        )
        overloaded.append(completed_per_second(timelines))
        refusals_ms += [
            (each.ended_at - each.sent_at) * 1e3 for each in timelines if is_refused(each)
        ]
    if len(refusals_ms) < 2:
        raise BenchmarkError("the cluster was not overloaded: it refused next to nothing")
    ratios = [under_load / peak for under_load, peak in zip(overloaded, peaks, strict=True)]
    print_header("Measure", "Figure")
    print_row(
        f"Completed a second at the peak, with {best_streams} open",
        median_and_range(peaks, digits=2),
    )
    print_row(
        f"Completed a second at {factor} times that rate", median_and_range(overloaded, digits=2)
    )
    print_row("Ratio", median_and_range(ratios, digits=2))
    times = median(refusals_ms), quantiles(refusals_ms, n=100)[-1], max(refusals_ms)
    print_row(
        f"{len(refusals_ms):,} refusals: median, p99, longest",
        ", ".join(f"{math.ceil(t)} ms" for t in times),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument(
        "--command", default=BATON_COMMAND, help="starts the cluster; `--port N` is appended"
    )
    parser.add_argument(
        "--factor",
        type=positive,
        default=10,
        metavar="N",
        help="of the peak (default: %(default)s)",
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    with clean_exit(), running(f"{arguments.command} --set max_queue_size={QUEUE_SIZE}") as server:
        measure(server.url, arguments.factor, arguments.repeats)


if __name__ == "__main__":
    main()
