"""Measures a cluster's start-up time, its memory and idle CPU, and its shutdown on SIGTERM.

It exits with status 1 if SIGTERM leaves any process behind.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from benchmarks.contenders import add_repeats
from benchmarks.errors import clean_exit
from benchmarks.exact import send_together
from benchmarks.server import BATON_COMMAND, Server, fetch_workers, running_server
from benchmarks.tables import median_and_range
from orchestrator.cli.bench.workload import RequestShape

FIRST_REQUEST = RequestShape(input_tokens=32, output_tokens=2)
FILLING_LOAD = [RequestShape(input_tokens=256, output_tokens=16)] * 16
MAX_FILLING_ROUNDS = 32
FULL_SHARE = 0.98  # a block that a request only partly filled is not kept
SETTLE_SECONDS = 2
IDLE_SECONDS = 10


@contextmanager
def timed_start(command: str, ready_s: list[float], first_token_s: list[float]) -> Iterator[Server]:
    """Starts the server, appends its two start-up times to the lists, and yields it.

    They are the times until /health gave 200, and until a request sent then had its first token.
    """
    started_at = time.monotonic()  # the clock of asyncio, and so of a RequestTiming
    with running_server(command) as server:
        ready_s.append(time.monotonic() - started_at)
        [timing] = send_together(server.url, [FIRST_REQUEST], seed=0)
        first_token_s.append(timing.token_times[0] - started_at)
        yield server


def fetch_pool_shares(url: str) -> dict[str, float]:
    """Returns the share of each worker's KV pool that is in use or cached."""
    pools = {worker["name"]: worker["kv_blocks"] for worker in fetch_workers(url)}
    return {
        name: (blocks["in_use"] + blocks["cached"]) / blocks["total"]
        for name, blocks in pools.items()
    }


def fill_pools(url: str) -> dict[str, float]:
    """Sends new prompts until each KV pool is full or stops growing, and returns their shares.

    A pool's pages take no memory until they are written.
    """
    shares = fetch_pool_shares(url)
    for seed in range(1, 1 + MAX_FILLING_ROUNDS):
        send_together(url, FILLING_LOAD, seed)
        before = shares
        shares = fetch_pool_shares(url)
        if all(share >= FULL_SHARE or share <= before[name] for name, share in shares.items()):
            break
    return shares


def describe_memory(server: Server) -> str:
    sizes = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            sizes.append(process.memory_full_info().pss)
    return f"{sum(sizes) / 1e9:.2f} GB in {len(sizes)} processes"


def measure_idle_cpu(server: Server) -> dict[str, float]:
    """Returns the share of one core that each worker uses, and that all other processes do."""
    names = {worker["pid"]: worker["name"] for worker in fetch_workers(server.url)}
    time.sleep(SETTLE_SECONDS)
    before = _cpu_seconds(server)
    started_at = time.monotonic()
    time.sleep(IDLE_SECONDS)
    after = _cpu_seconds(server)
    seconds = time.monotonic() - started_at
    shares = {pid: (used - before.get(pid, 0)) / seconds for pid, used in after.items()}
    worker_shares = {name: shares.pop(pid) for pid, name in names.items()}
    return worker_shares | {"the rest": sum(shares.values())}


def _cpu_seconds(server: Server) -> dict[int, float]:
    used = {}
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            used[process.pid] = times.user + times.system
    return used


def _format_percentages(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items())


def _report(label: str, value: str) -> None:
    print(f"{label + ':':<26}{value}", flush=True)


def _report_footprint(server: Server) -> None:
    _report("PSS when ready", describe_memory(server))
    _report("KV pools filled to", _format_percentages(fill_pools(server.url)))
    _report("PSS after that", describe_memory(server))
    _report("Idle CPU, of one core", _format_percentages(measure_idle_cpu(server)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument(
        "--command", default=BATON_COMMAND, help="starts the cluster; `--port N` is appended"
    )
    parser.add_argument(
        "--times-only",
        action="store_true",
        help="leaves out memory and idle CPU, which take minutes",
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    if not (psutil.LINUX or arguments.times_only):
        parser.error("only Linux reports proportional memory use (PSS); use --times-only")

    ready_s: list[float] = []
    first_token_s: list[float] = []
    stopped_s: list[float] = []
    left_behind: list[str] = []
    with clean_exit():
        for start in range(1 + arguments.repeats):  # the first one warms the caches
            with timed_start(arguments.command, ready_s, first_token_s) as server:
                if start == arguments.repeats and not arguments.times_only:
                    _report_footprint(server)
                stopping_at = time.monotonic()
                left_behind += server.stop()
                stopped_s.append(time.monotonic() - stopping_at)
    for label, seconds in (
        ("Ready after", ready_s),
        ("First token after", first_token_s),
        ("Stopped after", stopped_s),
    ):
        _report(label, f"{median_and_range(seconds[1:])} s")
    _report("Left behind by SIGTERM", ", ".join(left_behind) or "nothing")
    sys.exit(1 if left_behind else 0)


if __name__ == "__main__":
    main()
