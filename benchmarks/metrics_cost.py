"""Measures what metrics cost, in throughput while /metrics is scraped and in CPU time a step.

The CPU time is the less noisy of the two.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

from baton import Request, load_config
from baton.messages import TokenizedRequest
from benchmarks.contenders import Contender, add_repeats, turn_order
from benchmarks.errors import clean_exit
from benchmarks.exact import WARM_UP, send_together
from benchmarks.server import BATON_COMMAND, get_bytes, running_server
from benchmarks.speed import WORKLOADS, SpeedWorkload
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
NUM_STEPS = 500


@contextmanager
def scraping(url: str) -> Iterator[None]:
    """Reads /metrics from a thread every SCRAPE_INTERVAL_S, for the length of the block."""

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


def measure_throughputs(
    workload: SpeedWorkload, sides: list[Contender], repeats: int, seeds: Iterator[int]
) -> list[list[float]]:
    """Returns each side's throughput in each repeat. The first side has metrics, and is scraped."""
    figures: dict[Contender, list[float]] = {side: [] for side in sides}
    for repeat, seed in zip(range(repeats), seeds, strict=False):
        for side in turn_order(sides, repeat):
            with side.turn() as url, ExitStack() as stack:
                if side is sides[0]:
                    stack.enter_context(scraping(url))
                timings = send_together(url, [workload.shape] * workload.num_streams, seed)
                figures[side].append(workload.compute_rate(timings))
    return list(figures.values())


def time_empty_step_us(num_streams: int, has_metrics: bool) -> float:
    """Returns the CPU microseconds of a step that computes nothing.

    The step goes through a worker's core, the encoding of its report, and the dispatcher.
    """
    config = load_config({"mixed_servers": {"num_instances": 1}, "enable_metrics": has_metrics})
    [(name, role, _)] = config.workers()
    cache = KvCacheManager(num_blocks=num_streams * NUM_STEPS, tokens_per_block=16)
    scheduler = Scheduler(cache, max_batch_size=num_streams, max_num_tokens=256)
    core = WorkerCore(
        name,
        scheduler,
        time.monotonic,
        lease_s=60,
        transfer_timeout_s=60,
        enable_metrics=has_metrics,
    )
    dispatcher = Dispatcher(
        config, [WorkerRecord(name, role)], count(1), time.monotonic, Recorder(config)
    )
    dispatcher.submit(
        [
            build_new_request(Request(streaming=True), TokenizedRequest([seed], NUM_STEPS))
            for seed in range(num_streams)
        ]
    )
    began = time.process_time()
    for command in dispatcher.take_decisions().commands[name]:
        core.handle(command)
    while plan := core.schedule():
        core.apply([1] * len(plan.chunks))
        dispatcher.on_report(name, codec.decode_report(codec.encode_report(core.take_report())))
        dispatcher.take_decisions()
    return 1e6 * (time.process_time() - began) / NUM_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.metrics_cost", description=__doc__)
    add_repeats(parser)
    arguments = parser.parse_args()
    seeds = count(1)
    with clean_exit(), ExitStack() as stack:
        sides = []
        for flags in ("", "--set enable_metrics=false"):
            server = stack.enter_context(running_server(f"{BATON_COMMAND} {flags}"))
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
            with_metrics, without_metrics = measure_throughputs(
                workload, sides, arguments.repeats, seeds
            )
            ratios = [on / off for on, off in zip(with_metrics, without_metrics, strict=True)]
            num_streams = workload.num_streams
            cost_us = statistics.median(
                time_empty_step_us(num_streams, has_metrics=True)
                - time_empty_step_us(num_streams, has_metrics=False)
                for _ in range(15)
            )
            step_us = 1e6 * num_streams / statistics.median(without_metrics)
            share = cost_us / step_us
            figures = (
                median_and_range(with_metrics),
                median_and_range(without_metrics),
                median_and_range(ratios, digits=3),
            )
            print_row(workload.name, *figures, f"{cost_us:.0f}", f"{share:.2%}")


if __name__ == "__main__":
    main()
