"""Measures what metrics cost: in throughput while they are scraped, and in CPU time a step, which has less noise."""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

from baton import Request, load_config
from baton.messages import TokenizedRequest
from benchmarks.contenders import Contender, add_repeats, in_turn
from benchmarks.errors import clean_exit
from benchmarks.exact import WARM_UP, send_together
from benchmarks.server import BATON_COMMAND, get_bytes, running
from benchmarks.speed import WORKLOADS, Workload
from benchmarks.tables import median_and_range, print_header, print_row
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.scheduler.scheduler import Scheduler
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.ipc import codec
from orchestrator.monitoring.recorder import Recorder
from orchestrator.outputs.factory import build_new_request
from worker_process.core import WorkerCore

SCRAPE_INTERVAL_S = 1.0
STEPS = 500


@contextmanager
def scraped(url: str) -> Iterator[None]:
    def scrape() -> None:
        while not done.wait(SCRAPE_INTERVAL_S):
            get_bytes(f"{url}/metrics")

    done = threading.Event()
    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        yield
    finally:
        done.set()
        scraper.join()


def throughputs(
    workload: Workload, sides: list[Contender], repeats: int, seeds: Iterator[int]
) -> list[list[float]]:
    """For each side. The first has metrics."""
    figures: dict[Contender, list[float]] = {side: [] for side in sides}
    for repeat, seed in zip(range(repeats), seeds, strict=False):
        for side in in_turn(sides, repeat):
            with side.turn() as url, ExitStack() as stack:
                if side is sides[0]:
                    stack.enter_context(scraped(url))
                figures[side].append(
                    workload.figure(send_together(url, [workload.shape] * workload.streams, seed))
                )
    return list(figures.values())


def bookkeeping_us(streams: int, has_metrics: bool) -> float:
    """Of one step that computes nothing, through a worker's core, the wire and the dispatcher."""
    config = load_config({"mixed_servers": {"num_instances": 1}, "enable_metrics": has_metrics})
    [(name, role, _)] = config.workers()
    scheduler = Scheduler(KvCacheManager(streams * STEPS, 16), streams, 256)
    core = WorkerCore(name, scheduler, time.monotonic, 60, 60, has_metrics)
    dispatcher = Dispatcher(
        config, [WorkerRecord(name, role)], count(1), time.monotonic, Recorder(config)
    )
    dispatcher.submit(
        [
            build_new_request(Request(streaming=True), TokenizedRequest([seed], STEPS))
            for seed in range(streams)
        ]
    )
    began = time.process_time()
    for command in dispatcher.take_decisions().commands[name]:
        core.handle(command)
    while plan := core.schedule():
        core.apply([1] * len(plan.chunks))
        dispatcher.on_report(name, codec.decode_report(codec.encode_report(core.take_report())))
        dispatcher.take_decisions()
    return 1e6 * (time.process_time() - began) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.metrics_cost", description=__doc__)
    add_repeats(parser)
    arguments = parser.parse_args()
    seeds = count(1)
    with clean_exit(), ExitStack() as stack:
        sides = []
        for flags in ("", "--set enable_metrics=false"):
            server = stack.enter_context(running(f"{BATON_COMMAND} {flags}"))
            sides.append(Contender("baton", flags, server.url, server))
            with sides[-1].turn() as url:
                send_together(url, WARM_UP, seed=0)
        print_header(
            "Workload",
            "With metrics",
            "Without",
            "Ratio",
            "CPU for metrics, µs a step",
            "Share of a step",
        )
        for workload in (WORKLOADS["one"], WORKLOADS["16"]):
            with_them, without = throughputs(workload, sides, arguments.repeats, seeds)
            ratios = [on / off for on, off in zip(with_them, without, strict=True)]
            streams = workload.streams
            cost_us = statistics.median(
                bookkeeping_us(streams, True) - bookkeeping_us(streams, False) for _ in range(15)
            )
            share = cost_us / (1e6 * streams / statistics.median(without))
            figures = (
                median_and_range(with_them),
                median_and_range(without),
                median_and_range(ratios, digits=3),
            )
            print_row(workload.name, *figures, f"{cost_us:.0f}", f"{share:.2%}")


if __name__ == "__main__":
    main()
