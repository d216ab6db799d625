"""Measures each server's goodput: the highest rate at which 90% of requests meet latency limits.

The requests have the lengths of a trace, and Poisson arrivals. The limits are on the time to the
first token and on the gaps between tokens.
"""

import asyncio
import math
import random
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contenders import (
    SIDES,
    Contender,
    build_comparison_parser,
    filter_by_side,
    positive,
    seeds_from,
    start_contenders,
)
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import HANG_UP_SECONDS, require_exact_work
from benchmarks.rate_search import MAX_RATES, RateSearch
from benchmarks.tables import print_header, print_row
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import UNFINISHED, LatencyLimits, RequestTiming
from orchestrator.cli.bench.traces import read_trace
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape, with_poisson_arrivals

LIMITS = LatencyLimits(ttft_ms=3000, gap_ms=100)
PERCENT_WITHIN_LIMITS = 90
# A shorter trial would end before a backlog reaches the limit, and so favour high rates.
MIN_TRIAL_SECONDS = 60


def sample_trace(trace: Sequence[RequestShape], num_requests: int, seed: int) -> list[RequestShape]:
    """Returns the middle request of each of `num_requests` equal slices of the trace, shuffled.

    The slices are by prompt length, so that a few requests have the whole trace's mix.
    """
    rng = random.Random(seed)
    by_length = sorted(trace, key=lambda shape: (shape.input_tokens, shape.output_tokens))
    middles = [
        by_length[(2 * index + 1) * len(trace) // (2 * num_requests)]
        for index in range(num_requests)
    ]
    return [
        RequestShape(shape.input_tokens, shape.output_tokens)
        for shape in rng.sample(middles, num_requests)
    ]


def allowed_misses(num_requests: int) -> int:
    return num_requests * (100 - PERCENT_WITHIN_LIMITS) // 100


async def run_trial(url: str, shapes: Sequence[RequestShape], seed: int) -> list[RequestTiming]:
    """Sends the requests on their schedule, and returns the timings of those that ended.

    It stops as soon as too many have missed a limit or failed. An idle server's state does not
    change, so the time in which it would be idle is cut out of the arrivals.
    """
    num_misses = 0

    def count_miss(timing: RequestTiming) -> None:
        nonlocal num_misses
        num_misses += not LIMITS.met_by(timing)
        if num_misses > allowed_misses(len(shapes)):
            sending.cancel()

    async with connect(url) as endpoint:
        generator = LoadGenerator(endpoint, RandomPrompts(seed), count_miss)
        sending = asyncio.create_task(generator.send_on_schedule(shapes, skip_idle=True))
        await asyncio.wait([sending])
    if sending.cancelled():
        await asyncio.sleep(HANG_UP_SECONDS)
    else:
        sending.result()
    require_exact_work(url, [timing for timing in generator.timings if timing.failure is None])
    return [timing for timing in generator.timings if timing.failure is not UNFINISHED]


def describe_trial(ended: Sequence[RequestTiming]) -> str:
    """Returns a line of progress that says how many requests missed the limits, and why."""
    missed = [timing for timing in ended if not LIMITS.met_by(timing)]
    failures = [timing.failure for timing in missed if timing.failure]
    num_late = sum(
        not timing.failure and timing.ttft_s * 1000 > LIMITS.ttft_ms for timing in missed
    )
    num_gaps_only = len(missed) - num_late - len(failures)
    causes = f"{num_late} by the first token, {num_gaps_only} by gaps alone"
    if failures:
        causes += f", {len(failures)} failed ({failures[0]})"
    succeeded = [timing for timing in ended if not timing.failure]
    num_tokens = sum(timing.output_tokens for timing in succeeded)
    # A token with no chunk of its own, such as part of a character, makes one gap of two steps.
    num_shared = num_tokens - sum(len(timing.token_times) for timing in succeeded)
    return (
        f"{len(missed)} of {len(ended)} missed: {causes}; "
        f"{num_shared} of {num_tokens} tokens shared a chunk"
    )


def run_searches(
    searches: dict[Contender, RateSearch],
    trace: Sequence[RequestShape],
    min_requests: int,
    seed: int,
) -> None:
    """Runs trials until every search is done, with the servers taking turns.

    Repeat N of a rate has the same requests and the same arrivals for every server.
    """
    prompt_seeds = seeds_from(seed)
    next(prompt_seeds)  # the warm-up has used this seed
    while not all(search.is_done for search in searches.values()):
        prompt_seed = next(prompt_seeds)
        for contender, search in searches.items():
            if search.is_done:
                continue
            trial_seed = (seed << 32) + search.repeat
            num_requests = max(min_requests, math.ceil(MIN_TRIAL_SECONDS * search.rate))
            shapes = with_poisson_arrivals(
                sample_trace(trace, num_requests, trial_seed), search.rate, trial_seed
            )
            with contender.turn() as url:
                ended = asyncio.run(run_trial(url, shapes, prompt_seed))
            passed = sum(map(LIMITS.met_by, ended)) >= num_requests - allowed_misses(num_requests)
            verdict = "passes" if passed else "fails"
            print(
                f"{contender.name} at {search.rate:.2f}/s {verdict}; {describe_trial(ended)}",
                file=sys.stderr,
            )
            search.record(passed)


def print_results(searches: dict[Contender, RateSearch]) -> None:
    """Prints each server's goodput, and its ratio to the best peer's.

    A search only brackets the goodput. "Ratio at least" is a lower bound: it divides by a rate at
    which every peer fails.
    """
    peers = [searches[peer] for peer in filter_by_side(list(searches), "peer")]
    peer_goodput = max((search.highest_passed or 0 for search in peers), default=0)
    peers_fail_at = max((search.lowest_failed or math.inf for search in peers), default=math.inf)
    print_header(
        "Server", "Goodput, requests/s", "Fails at", "Ratio to the best peer", "Ratio at least"
    )
    for contender, search in searches.items():
        goodput = search.highest_passed
        rates = [f"{rate:.2f}" if rate else "not found" for rate in (goodput, search.lowest_failed)]
        ratio = f"{goodput / peer_goodput:.2f}" if goodput and peer_goodput else ""
        min_ratio = ""
        if goodput and contender.side == "baton" and peers_fail_at < math.inf:
            min_ratio = f"{goodput / peers_fail_at:.2f}"
        print_row(contender.name, *rates, ratio, min_ratio)


def _starting_rates(arguments: Namespace, side: str) -> dict[tuple[str, str], float]:
    """Returns the rate at which each candidate's search starts, by (side, flags)."""
    candidates = getattr(arguments, side) or [""]
    rates = getattr(arguments, f"{side}_rate")
    if len(rates) not in (1, len(candidates)) or not all(0 < rate < math.inf for rate in rates):
        raise BenchmarkError(f"--{side}-rate takes one rate above 0, or one for each --{side}")
    return {(side, flags): rates[index % len(rates)] for index, flags in enumerate(candidates)}


def main() -> None:
    parser = build_comparison_parser("goodput", __doc__)
    parser.add_argument(
        "--trace", type=Path, required=True, metavar="FILE", help="gives the requests' lengths"
    )
    parser.add_argument(
        "--shrink",
        type=positive,
        default=4,
        metavar="N",
        help="divides the lengths (default: %(default)s)",
    )
    parser.add_argument(
        "--requests",
        type=positive,
        default=40,
        metavar="N",
        help="the fewest requests in a trial (default: %(default)s)",
    )
    parser.add_argument(
        "--step",
        type=float,
        default=1.25,
        metavar="X",
        help="the factor between rates (default: %(default)s)",
    )
    max_rates_help = "the most rates that are tried for one candidate (default: %(default)s)"
    parser.add_argument(
        "--max-rates", type=positive, default=MAX_RATES, metavar="N", help=max_rates_help
    )
    for side in SIDES:
        rate_help = "the rate to start from: one, or one for each candidate (default: 0.5)"
        parser.add_argument(
            f"--{side}-rate", type=float, nargs="+", default=[0.5], metavar="R", help=rate_help
        )
    arguments = parser.parse_args()
    if not arguments.step > 1:
        parser.error("--step must be above 1")
    with clean_exit():
        rates = _starting_rates(arguments, "baton") | _starting_rates(arguments, "peer")
        trace = [
            shape.shrink(arguments.shrink) for shape in read_trace(arguments.trace, timed=False)
        ]
        with start_contenders(arguments, next(seeds_from(arguments.seed))) as contenders:
            searches = {
                contender: RateSearch(
                    start=rates[contender.side, contender.flags],
                    step=arguments.step,
                    repeats=arguments.repeats,
                    max_rates=arguments.max_rates,
                )
                for contender in contenders
            }
            run_searches(searches, trace, arguments.requests, arguments.seed)
            print_results(searches)


if __name__ == "__main__":
    main()
