"""Finds each server's goodput: the highest Poisson rate at which 90% of a trace's requests meet the limits."""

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
    comparison_parser,
    of_side,
    positive,
    seeds_from,
    started,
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
# a short trial ends before a backlog reaches the limit, which would favour high rates
SHORTEST_TRIAL_SECONDS = 60


def sample(trace: Sequence[RequestShape], count: int, seed: int) -> list[RequestShape]:
    """One request from each of `count` equal slices by prompt length, so that a few have the whole trace's mix."""
    rng = random.Random(seed)
    by_length = sorted(trace, key=lambda shape: (shape.input_tokens, shape.output_tokens))
    middles = [by_length[(2 * index + 1) * len(trace) // (2 * count)] for index in range(count)]
    return [
        RequestShape(each.input_tokens, each.output_tokens) for each in rng.sample(middles, count)
    ]


def allowed_misses(requests: int) -> int:
    return requests * (100 - PERCENT_WITHIN_LIMITS) // 100


async def run_trial(url: str, shapes: Sequence[RequestShape], seed: int) -> list[RequestTiming]:
    """The requests that ended. Stops as soon as too many have missed a limit or failed.

    An idle server's state does not change, so the time in which it would be idle is cut out of the arrivals.
    """
    misses = 0

    def count(timeline: RequestTiming) -> None:
        nonlocal misses
        misses += not LIMITS.met_by(timeline)
        if misses > allowed_misses(len(shapes)):
            sending.cancel()

    async with connect(url) as endpoint:
        sender = LoadGenerator(endpoint, RandomPrompts(seed), count)
        sending = asyncio.create_task(sender.send_on_schedule(shapes, skip_idle=True))
        await asyncio.wait([sending])
    if sending.cancelled():
        await asyncio.sleep(HANG_UP_SECONDS)
    else:
        sending.result()
    require_exact_work(url, [each for each in sender.timings if each.failure is None])
    return [each for each in sender.timings if each.failure is not UNFINISHED]


def describe(ended: Sequence[RequestTiming]) -> str:
    missed = [each for each in ended if not LIMITS.met_by(each)]
    failures = [each.failure for each in missed if each.failure]
    late = sum(not each.failure and each.ttft_s * 1000 > LIMITS.ttft_ms for each in missed)
    causes = f"{late} by the first token, {len(missed) - late - len(failures)} by gaps alone"
    failed = f", {len(failures)} failed ({failures[0]})" if failures else ""
    # A token with no chunk of its own, such as part of a character, makes one gap of two steps.
    unseen = sum(each.output_tokens - len(each.token_times) for each in ended if not each.failure)
    tokens = sum(each.output_tokens for each in ended if not each.failure)
    return f"{len(missed)} of {len(ended)} missed: {causes}{failed}; {unseen} of {tokens} tokens shared a chunk"


def search(
    searches: dict[Contender, RateSearch],
    trace: Sequence[RequestShape],
    fewest_requests: int,
    seed: int,
) -> None:
    """Repeat N of a rate has the same requests and the same arrivals for every server."""
    prompt_seeds = seeds_from(seed)
    next(prompt_seeds)  # the warm-up's
    while open_searches := {
        contender: each for contender, each in searches.items() if not each.is_done
    }:
        prompt_seed = next(prompt_seeds)
        for contender, state in open_searches.items():
            pattern = (seed << 32) + state.repeat
            requests = max(fewest_requests, math.ceil(SHORTEST_TRIAL_SECONDS * state.rate))
            shapes = with_poisson_arrivals(sample(trace, requests, pattern), state.rate, pattern)
            with contender.turn() as url:
                ended = asyncio.run(run_trial(url, shapes, prompt_seed))
            passed = sum(map(LIMITS.met_by, ended)) >= requests - allowed_misses(requests)
            verdict = "passes" if passed else "fails"
            print(
                f"{contender.name} at {state.rate:.2f}/s {verdict}; {describe(ended)}",
                file=sys.stderr,
            )
            state.record(passed)


def print_results(searches: dict[Contender, RateSearch]) -> None:
    peers = [searches[each] for each in of_side(list(searches), "peer")]
    peer_holds = max((each.highest_held or 0 for each in peers), default=0)
    peers_fail = max((each.lowest_failed or math.inf for each in peers), default=math.inf)
    print_header(
        "Server", "Goodput, requests/s", "Fails at", "Ratio to the best peer", "Ratio at least"
    )
    for contender, state in searches.items():
        held = state.highest_held
        failed = state.lowest_failed
        rates = [f"{rate:.2f}" if rate else "not found" for rate in (held, failed)]
        ratio = f"{held / peer_holds:.2f}" if held and peer_holds else ""
        at_least = (
            f"{held / peers_fail:.2f}"
            if held and contender.side == "baton" and peers_fail < math.inf
            else ""
        )
        print_row(contender.name, *rates, ratio, at_least)


def _starting_rates(arguments: Namespace, side: str) -> dict[tuple[str, str], float]:
    candidates = getattr(arguments, side) or [""]
    rates = getattr(arguments, f"{side}_rate")
    if len(rates) not in (1, len(candidates)) or not all(0 < rate < math.inf for rate in rates):
        raise BenchmarkError(f"--{side}-rate takes one rate above 0, or one for each --{side}")
    return {(side, flags): rates[index % len(rates)] for index, flags in enumerate(candidates)}


def main() -> None:
    parser = comparison_parser("goodput", __doc__)
    parser.add_argument(
        "--trace", type=Path, required=True, metavar="FILE", help="gives the lengths"
    )
    parser.add_argument(
        "--shrink",
        type=positive,
        default=4,
        metavar="N",
        help="divides them (default: %(default)s)",
    )
    parser.add_argument(
        "--requests",
        type=positive,
        default=40,
        metavar="N",
        help="at least, in a trial (default: %(default)s)",
    )
    parser.add_argument(
        "--step", type=float, default=1.25, metavar="X", help="between rates (default: %(default)s)"
    )
    most_help = "that are tried for one candidate (default: %(default)s)"
    parser.add_argument(
        "--max-rates", type=positive, default=MAX_RATES, metavar="N", help=most_help
    )
    for side in SIDES:
        rate_help = "to start from: one, or one for each candidate (default: 0.5)"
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
        with started(arguments, next(seeds_from(arguments.seed))) as contenders:
            plan = (arguments.step, arguments.repeats, arguments.max_rates)
            searches = {
                each: RateSearch(rates[each.side, each.flags], *plan) for each in contenders
            }
            search(searches, trace, arguments.requests, arguments.seed)
            print_results(searches)


if __name__ == "__main__":
    main()
