"""Measures a cluster's start-up time, memory and idle CPU, and whether SIGTERM ends all of it. Needs Linux."""

import argparse
import random
import shlex
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.errors import clean_exit
from benchmarks.load import Load, complete_all, get_json
from benchmarks.server import Server, running

DEFAULT_COMMAND = f"{shlex.quote(sys.executable)} -m orchestrator serve --grpc-port 0"
FILLING_LOAD = Load(streams=16, prompt_tokens=256, output_tokens=16)
MAX_FILLING_ROUNDS = 32
FULL_SHARE = 0.98  # a block that a request only partly filled is not kept
SETTLE_SECONDS = 2
IDLE_SECONDS = 10


def workers(url: str) -> list[dict[str, Any]]:
    return get_json(f"{url}/v1/cluster")["workers"]


def pool_shares(url: str) -> dict[str, float]:
    """How much of each worker's pool holds KV."""
    pools = {worker["name"]: worker["kv_blocks"] for worker in workers(url)}
    return {name: (blocks["in_use"] + blocks["cached"]) / blocks["total"] for name, blocks in pools.items()}


def fill_pools(url: str) -> dict[str, float]:
    """A pool's pages take no memory until they are written, so this sends new prompts while any pool still grows."""
    rng = random.Random(0)
    shares = pool_shares(url)
    for _ in range(MAX_FILLING_ROUNDS):
        complete_all(url, FILLING_LOAD.prompts(rng), FILLING_LOAD.output_tokens)
        before, shares = shares, pool_shares(url)
        if all(share >= FULL_SHARE or share <= before[name] for name, share in shares.items()):
            break
    return shares


def memory_summary(server: Server) -> str:
    sizes = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            sizes.append(process.memory_full_info().pss)
    return f"{sum(sizes) / 1e9:.2f} GB in {len(sizes)} processes"


def idle_cpu_shares(server: Server) -> dict[str, float]:
    """The share of one core that each worker uses, and all other processes together."""
    names = {worker["pid"]: worker["name"] for worker in workers(server.url)}
    time.sleep(SETTLE_SECONDS)
    before, started_at = _cpu_seconds(server), time.monotonic()
    time.sleep(IDLE_SECONDS)
    after, seconds = _cpu_seconds(server), time.monotonic() - started_at
    shares = {pid: (used - before.get(pid, 0)) / seconds for pid, used in after.items()}
    of_workers = {name: shares.pop(pid) for pid, name in names.items()}
    return of_workers | {"the rest": sum(shares.values())}


def _cpu_seconds(server: Server) -> dict[int, float]:
    used = {}
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            used[process.pid] = times.user + times.system
    return used


def _percentages(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items())


def _report(label: str, value: str) -> None:
    print(f"{label + ':':<26}{value}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--command", default=DEFAULT_COMMAND, help="starts the cluster; `--port N` is appended")
    command = parser.parse_args().command
    if not psutil.LINUX:
        parser.error("only Linux reports proportional memory use (PSS)")

    started_at = time.monotonic()
    with clean_exit(), running(command) as server:
        _report("Ready after", f"{time.monotonic() - started_at:.1f} s")
        _report("PSS when ready", memory_summary(server))
        _report("KV pools filled to", _percentages(fill_pools(server.url)))
        _report("PSS after that", memory_summary(server))
        _report("Idle CPU, of one core", _percentages(idle_cpu_shares(server)))
        stopping_at = time.monotonic()
        left_behind = server.stop()
        _report("Stopped after", f"{time.monotonic() - stopping_at:.1f} s")
        _report("Left behind by SIGTERM", ", ".join(left_behind) or "nothing")
    sys.exit(1 if left_behind else 0)


if __name__ == "__main__":
    main()
