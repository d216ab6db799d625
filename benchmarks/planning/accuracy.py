"""Holds the planner's predictions against real clusters on this machine, for the best split and mixed layouts."""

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
from benchmarks.contenders import Contender, add_repeats, in_turn, positive, seeds_from
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import WARM_UP, require_exact_work, send_together
from benchmarks.server import BATON_COMMAND, running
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

LOAD = 0.7  # of the lower goodput, for the medians
TRIAL_SECONDS = 20  # at one rate, in the search for the measured goodput
STRIDE = 1.15
MOST_TRIALS = 6
SEEDS = seeds_from(1)


class Figures(NamedTuple):
    ttft_ms: float
    gap_ms: float
    within_limits: float

    @classmethod
    def of(cls, timelines: list[RequestTiming], limits: LatencyLimits) -> "Figures":
        summary = summarize(timelines, limits)
        assert summary.ttft_ms
        assert summary.gap_ms
        return cls(summary.ttft_ms.p50, summary.gap_ms.p50, summary.goodput_share)


def predicted(search: GoodputSearch, layout: ClusterLayout, shapes: list[RequestShape]) -> Figures:
    replay = Replay(search.profile, layout, shapes)
    replay.clock.run_until_quiet()
    return Figures.of(replay.timelines, search.limits)


def measured(contender: Contender, shapes: list[RequestShape], limits: LatencyLimits) -> Figures:
    async def send(url: str) -> list[RequestTiming]:
        async with connect(url) as endpoint:
            sender = LoadGenerator(endpoint, RandomPrompts(next(SEEDS)))
            await sender.send_on_schedule(shapes, skip_idle=True)
            return sender.timings

    with contender.turn() as url:
        require_exact_work(url, timelines := asyncio.run(send(url)))
    return Figures.of(timelines, limits)


def measured_goodput(
    contender: Contender, search: GoodputSearch, rate: float, fewest: int
) -> float:
    """From the predicted rate, up while the limits hold or down until they do."""
    best = 0.0
    has_failed = False
    for _ in range(MOST_TRIALS):
        shapes = search.traffic.sample(max(fewest, round(TRIAL_SECONDS * rate)), rate)
        if measured(contender, shapes, search.limits).within_limits >= TARGET_SHARE:
            best = rate
            rate = rate * STRIDE
        else:
            has_failed = True
            rate = rate / STRIDE
        if best and has_failed:
            break
    return best


def start(layout: ClusterLayout, device: str, model: str, cleanup: ExitStack) -> Contender:
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "cluster.yaml"
    path.write_text(yaml.safe_dump(layout.settings(device) | {"model": model}))
    server = cleanup.enter_context(running(f"{BATON_COMMAND} --config {shlex.quote(str(path))}"))
    contender = Contender("baton", layout.describe(device), server.url, server)
    with contender.turn() as url:
        send_together(url, WARM_UP, next(SEEDS))
    return contender


def compare(name: str, search: GoodputSearch, arguments: argparse.Namespace) -> None:
    plan = make_plan(search, arguments.devices)
    limits = search.limits
    if len(results := list(filter(None, map(plan.best, (True, False))))) < 2:
        raise BenchmarkError(f"for {name}, only one kind of layout meets the limits")
    steady = search.traffic.sample(arguments.requests, LOAD * min(each.goodput for each in results))
    with ExitStack() as cleanup:
        contenders = [
            start(each.layout, search.profile.device, arguments.model, cleanup) for each in results
        ]
        runs: dict[Contender, list[Figures]] = {each: [] for each in contenders}
        for repeat in range(arguments.repeats):
            for contender in in_turn(contenders, repeat):
                runs[contender].append(measured(contender, steady, limits))
        for result, contender in zip(results, contenders, strict=True):
            expected = predicted(search, result.layout, steady)
            seen = map(median, zip(*runs[contender], strict=True))
            cells = [
                f"{one:.0f} / {other:.0f} ({one / other - 1:+.0%})"
                for one, other in zip(expected[:2], seen, strict=False)
            ]
            goodput = measured_goodput(contender, search, result.goodput, arguments.requests)
            print_row(name, contender.flags, *cells, f"{result.goodput:.2f} / {goodput:.2f}")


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
            replace(each.shrink(8), prefix_ids=())
            for each in read_trace(arguments.trace, timed=False)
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
            # anew, since a machine's speed drifts
            profile = measure_profile(arguments.model, spec, arguments.devices)
            compare(name, GoodputSearch(profile, TrafficModel(shapes), limits), arguments)


if __name__ == "__main__":
    main()
