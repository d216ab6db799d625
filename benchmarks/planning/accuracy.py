"""Measures how well the planner predicts latency and goodput, on real clusters on this machine.

For each workload, it runs the planner's best disaggregated (split) layout and its best mixed one.
"""

import argparse
import asyncio
import os
import shlex
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import yaml

from baton import load_config
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import Contender, add_repeats, positive, seeds_from, turn_order
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import WARM_UP, require_exact_work, send_together
from benchmarks.server import BATON_COMMAND, running_server
from benchmarks.tables import print_header, print_row
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.summary import summarize
from orchestrator.cli.bench.timing import LatencyLimits, RequestTiming
from orchestrator.cli.bench.traces import read_trace
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape
from orchestrator.cli.plan.estimate import TARGET_SHARE
from orchestrator.cli.plan.goodput import GoodputSearch
from orchestrator.cli.plan.layout import ClusterLayout
from orchestrator.cli.plan.planner import make_plan
from orchestrator.cli.plan.profiler import measure_profile
from orchestrator.cli.plan.replay import Replay
from orchestrator.cli.plan.traffic import TrafficModel
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import read_spec

LOAD = 0.7  # latencies are measured at this share of the lower of the two layouts' goodputs
TRIAL_SECONDS = 20  # at one rate, in the search for the measured goodput
RATE_STEP = 1.15
MAX_TRIALS = 6
SEEDS = seeds_from(1)


class LatencySummary(NamedTuple):
    """A run's median latencies, and how many of its requests met the limits."""

    ttft_ms: float
    gap_ms: float
    within_limits: float  # a share of the requests

    @classmethod
    def from_timings(cls, timings: list[RequestTiming], limits: LatencyLimits) -> "LatencySummary":
        summary = summarize(timings, limits)
        assert summary.ttft_ms
        assert summary.gap_ms
        return cls(summary.ttft_ms.p50, summary.gap_ms.p50, summary.goodput_share)


def predict_latency(
    search: GoodputSearch, layout: ClusterLayout, shapes: list[RequestShape]
) -> LatencySummary:
    """Runs the requests through the layout in the simulator."""
    replay = Replay(search.profile, layout, shapes)
    replay.clock.run_until_quiet()
    return LatencySummary.from_timings(replay.timings, search.limits)


def measure_latency(
    contender: Contender, shapes: list[RequestShape], limits: LatencyLimits
) -> LatencySummary:
    """Runs the requests on a real cluster."""

    async def send(url: str) -> list[RequestTiming]:
        async with connect(url) as endpoint:
            generator = LoadGenerator(endpoint, RandomPrompts(next(SEEDS)))
            await generator.send_on_schedule(shapes, skip_idle=True)
            return generator.timings

    with contender.turn() as url:
        timings = asyncio.run(send(url))
        require_exact_work(url, timings)
    return LatencySummary.from_timings(timings, limits)


def measure_goodput(
    contender: Contender, search: GoodputSearch, rate: float, min_requests: int
) -> float:
    """Returns the highest rate that was seen to meet the limits, or 0 if none did.

    It starts from the predicted `rate`, and goes up while the limits are met or down until they
    are.
    """
    best = 0.0
    has_failed = False
    for _ in range(MAX_TRIALS):
        shapes = search.traffic.sample(max(min_requests, round(TRIAL_SECONDS * rate)), rate)
        if measure_latency(contender, shapes, search.limits).within_limits >= TARGET_SHARE:
            best = rate
            rate = rate * RATE_STEP
        else:
            has_failed = True
            rate = rate / RATE_STEP
        if best and has_failed:
            break
    return best


def start_cluster(layout: ClusterLayout, device: str, model: str, cleanup: ExitStack) -> Contender:
    """Starts and warms up a cluster with the layout. `cleanup` stops it."""
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "cluster.yaml"
    path.write_text(yaml.safe_dump(layout.settings(device) | {"model": model}))
    server = cleanup.enter_context(
        running_server(f"{BATON_COMMAND} --config {shlex.quote(str(path))}")
    )
    contender = Contender("baton", layout.describe(device), server.url, server)
    with contender.turn() as url:
        send_together(url, WARM_UP, next(SEEDS))
    return contender


def compare(name: str, search: GoodputSearch, arguments: argparse.Namespace) -> None:
    """Prints a row of predicted and measured figures for the best split and mixed layouts."""
    plan = make_plan(search, arguments.devices)
    limits = search.limits
    split = plan.best(is_split=True)
    mixed = plan.best(is_split=False)
    if not (split and mixed):
        raise BenchmarkError(f"for {name}, only one kind of layout meets the limits")
    results = [split, mixed]
    steady = search.traffic.sample(arguments.requests, LOAD * min(split.goodput, mixed.goodput))
    with ExitStack() as cleanup:
        contenders = [
            start_cluster(result.layout, search.profile.device, arguments.model, cleanup)
            for result in results
        ]
        runs: dict[Contender, list[LatencySummary]] = {contender: [] for contender in contenders}
        for repeat in range(arguments.repeats):
            for contender in turn_order(contenders, repeat):
                runs[contender].append(measure_latency(contender, steady, limits))
        for result, contender in zip(results, contenders, strict=True):
            predicted = predict_latency(search, result.layout, steady)
            ttft_ms = median(run.ttft_ms for run in runs[contender])
            gap_ms = median(run.gap_ms for run in runs[contender])
            cells = [
                _format_pair(predicted.ttft_ms, ttft_ms),
                _format_pair(predicted.gap_ms, gap_ms),
            ]
            goodput = measure_goodput(contender, search, result.goodput, arguments.requests)
            print_row(name, contender.flags, *cells, f"{result.goodput:.2f} / {goodput:.2f}")


def _format_pair(predicted: float, measured: float) -> str:
    return f"{predicted:.0f} / {measured:.0f} ({predicted / measured - 1:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planning.accuracy", description=__doc__
    )
    parser.add_argument(
        "--trace", type=Path, required=True, metavar="FILE", help="its lengths are divided by 8"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--devices", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--requests", type=positive, default=24, metavar="N", help="in a run (default: %(default)s)"
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    with clean_exit():
        traced = [
            replace(shape.shrink(8), prefix_ids=())
            for shape in read_trace(arguments.trace, timed=False)
        ]
        workloads = {
            "The trace": (traced, LatencyLimits(2000, 100)),
            "256 in, 24 out": ([RequestShape(256, 24)], LatencyLimits(2500, 40)),
            "32 in, 64 out": ([RequestShape(32, 64)], LatencyLimits(1000, 60)),
        }
        spec = read_spec(ModelSource(load_config({"model": arguments.model})))
        print("Each pair is predicted / measured.")
        print_header("Workload", "Layout", "First token, ms", "Gap, ms", "Goodput, requests/s")
        for name, (shapes, limits) in workloads.items():
            # Each workload gets a new profile, since a machine's speed drifts.
            profile = measure_profile(arguments.model, spec, arguments.devices)
            compare(name, GoodputSearch(profile, TrafficModel(shapes), limits), arguments)


if __name__ == "__main__":
    main()
