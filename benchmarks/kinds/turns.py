"""Helpers for benchmarks in which a Baton server and a library in this process take turns."""

import argparse
import json
import shlex
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psutil
import torch

from benchmarks.contenders import Contender, add_repeats
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.server import BATON_COMMAND, running_server
from benchmarks.tables import median_and_range, print_header, print_row

T = TypeVar("T")


def build_parser(module: str, description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.kinds.{module}", description=description
    )
    parser.add_argument("--model", default=model, help="default: %(default)s")
    parser.add_argument(
        "--baton", default="--mixed 1", metavar="FLAGS", help="default: %(default)s"
    )
    add_repeats(parser)
    return parser


@contextmanager
def serve_baton(arguments: argparse.Namespace) -> Iterator[Contender]:
    """Starts Baton with the arguments' model and flags, and yields it as a contender."""
    # By default, torch would give the library only one thread of each physical core.
    torch.set_num_threads(psutil.cpu_count() or 1)
    with (
        clean_exit(),
        running_server(
            f"{BATON_COMMAND} {shlex.quote(arguments.model)} {arguments.baton}"
        ) as server,
    ):
        yield Contender("baton", arguments.baton, server.url, server)


def post_json(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)
    except OSError as error:
        raise BenchmarkError(f"a request to {url} failed: {error}") from error


def timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    """Calls `work`, and returns the seconds that it took and its result."""
    began = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - began, result


def print_comparison(unit: str, peer: str, amount: int, seconds: list[tuple[float, float]]) -> None:
    """Prints Baton's rate, the peer's and their ratio, for rounds that each did `amount` of work.

    `seconds` has Baton's time and the peer's for each round. The first round is a warm-up.
    """
    baton_rates = [amount / baton_s for baton_s, _ in seconds[1:]]
    peer_rates = [amount / peer_s for _, peer_s in seconds[1:]]
    print_header(f"Baton, {unit}", f"{peer}, {unit}", "Ratio")
    ratios = [ours / theirs for ours, theirs in zip(baton_rates, peer_rates, strict=True)]
    print_row(
        median_and_range(baton_rates),
        median_and_range(peer_rates),
        median_and_range(ratios, digits=2),
    )
