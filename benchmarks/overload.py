"""Measures a cluster's throughput, and how fast it refuses, at many times its peak rate."""

import argparse
import asyncio
import math
from collections.abc import Sequence
from http import HTTPStatus
from statistics import median, quantiles

from benchmarks.contenders import add_repeats, positive, seeds_from
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import WARM_UP, require_exact_work, send_together
from benchmarks.server import BATON_COMMAND, running_server
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape, with_poisson_arrivals

SHAPE = RequestShape(input_tokens=32, output_tokens=24)
QUEUE_SIZE = 48  # small, so that a trial soon reaches it
CONCURRENCIES = (QUEUE_SIZE // 4, QUEUE_SIZE // 2, QUEUE_SIZE)


async def send(
    url: str, seed: int, num_requests: int, *, concurrency: int = 0, rate: float = 0.0
) -> list[RequestTiming]:
    """Sends the requests, `concurrency` at a time if that is given, and else at a Poisson `rate`.

    Returns all their timings. A refusal is allowed, but any other failure raises.
    """
    async with connect(url) as endpoint:
        generator = LoadGenerator(endpoint, RandomPrompts(seed))
        if concurrency:
            await generator.send_concurrently([SHAPE] * num_requests, concurrency)
        else:
            await generator.send_on_schedule(
                with_poisson_arrivals([SHAPE] * num_requests, rate, seed)
            )
    require_exact_work(url, [timing for timing in generator.timings if not is_refused(timing)])
    return generator.timings


def is_refused(timing: RequestTiming) -> bool:
    return timing.failure is not None and timing.failure.status == HTTPStatus.TOO_MANY_REQUESTS


def completed_per_second(timings: Sequence[RequestTiming]) -> float:
    completed = [timing for timing in timings if not timing.failure]
    return len(completed) / (max(timing.ended_at for timing in completed) - timings[0].sent_at)


def measure(url: str, factor: int, repeats: int) -> None:
    """Finds the peak rate in a closed loop, offers `factor` times that, and prints both results."""
    seeds = seeds_from(0)
    send_together(url, WARM_UP, next(seeds))

    def closed_loop(concurrency: int, num_requests: int) -> float:
        return completed_per_second(
            asyncio.run(send(url, next(seeds), num_requests, concurrency=concurrency))
        )

    best_concurrency = max(
        CONCURRENCIES, key=lambda concurrency: closed_loop(concurrency, 2 * QUEUE_SIZE)
    )
    peaks = []
    overloaded = []
    refusals_ms = []
    for _ in range(repeats):
        # Both trials complete about three queues' worth of requests, so that filling and emptying
        # the cluster weighs the same in each.
        peaks.append(closed_loop(best_concurrency, 3 * QUEUE_SIZE))
        timings = asyncio.run(
            send(url, next(seeds), 2 * QUEUE_SIZE * factor, rate=factor * peaks[-1])
        )
        overloaded.append(completed_per_second(timings))
        refusals_ms += [
            (timing.ended_at - timing.sent_at) * 1e3 for timing in timings if is_refused(timing)
        ]
    if len(refusals_ms) < 2:
        raise BenchmarkError("the cluster was not overloaded: it refused next to nothing")
    ratios = [under_load / peak for under_load, peak in zip(overloaded, peaks, strict=True)]
    print_header("Measure", "Figure")
    print_row(
        f"Completed a second at the peak, with {best_concurrency} open",
        median_and_range(peaks, digits=2),
    )
    print_row(
        f"Completed a second at {factor} times that rate", median_and_range(overloaded, digits=2)
    )
    print_row("Ratio", median_and_range(ratios, digits=2))
    times = median(refusals_ms), quantiles(refusals_ms, n=100)[-1], max(refusals_ms)
    print_row(
        f"{len(refusals_ms):,} refusals: median, p99, longest",
        ", ".join(f"{math.ceil(ms)} ms" for ms in times),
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
        help="times the peak rate (default: %(default)s)",
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    with (
        clean_exit(),
        running_server(f"{arguments.command} --set max_queue_size={QUEUE_SIZE}") as server,
    ):
        measure(server.url, arguments.factor, arguments.repeats)


if __name__ == "__main__":
    main()
