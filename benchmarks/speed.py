"""Compares Baton's speed with a peer's. Both get the same prompts and take turns, since timings drift."""

import argparse
import random
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.load import Completion, Load, complete_all
from benchmarks.server import running

SIDES = ("baton", "peer")
REPEATS = 3
WARM_UP_DIVISOR = 4  # a full-length warm-up would take a quarter of the run


def decode_rate(completions: list[Completion]) -> float:
    [only] = completions
    if only.last_chunk_at == only.first_chunk_at or only.first_chunk_tokens >= only.output_tokens:
        raise BenchmarkError("the whole answer came in one chunk, so its decoding cannot be timed")
    return (only.output_tokens - only.first_chunk_tokens) / (only.last_chunk_at - only.first_chunk_at)


def prefill_rate(completions: list[Completion]) -> float:
    [only] = completions
    return only.prompt_tokens / (only.first_chunk_at - only.sent_at)


def output_rate(completions: list[Completion]) -> float:
    seconds = max(each.last_chunk_at for each in completions) - min(each.sent_at for each in completions)
    return sum(each.output_tokens for each in completions) / seconds


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    figure: Callable[[list[Completion]], float]
    load: Load


WORKLOADS = [
    Workload(
        "One stream", "tokens/s after the first", decode_rate, Load(streams=1, prompt_tokens=32, output_tokens=128)
    ),
    Workload("Prefill 512", "prompt tokens/s", prefill_rate, Load(streams=1, prompt_tokens=512, output_tokens=1)),
    Workload("Prefill 2,048", "prompt tokens/s", prefill_rate, Load(streams=1, prompt_tokens=2048, output_tokens=1)),
    Workload("16 streams", "output tokens/s", output_rate, Load(streams=16, prompt_tokens=128, output_tokens=64)),
]


def measure(workload: Workload, urls: dict[str, str], rng: random.Random) -> dict[str, list[float]]:
    """Each side's figure in each repeat."""
    load = workload.load
    warm_up = replace(load, prompt_tokens=max(1, load.prompt_tokens // WARM_UP_DIVISOR)).prompts(rng)
    for url in urls.values():
        complete_all(url, warm_up, max(1, load.output_tokens // WARM_UP_DIVISOR))

    figures: dict[str, list[float]] = {side: [] for side in urls}
    for _ in range(REPEATS):
        prompts = load.prompts(rng)
        for side, url in urls.items():
            figures[side].append(workload.figure(complete_all(url, prompts, load.output_tokens)))
    return figures


def table_row(workload: Workload, figures: dict[str, list[float]]) -> str:
    medians = {side: statistics.median(figures[side]) for side in SIDES}
    cells = [f"{medians[side]:.1f} ({min(figures[side]):.1f} to {max(figures[side]):.1f})" for side in SIDES]
    return f"| {workload.name} | {workload.unit} | {' | '.join(cells)} | {medians['baton'] / medians['peer']:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    for side in SIDES:
        source = parser.add_mutually_exclusive_group(required=True)
        source.add_argument(f"--{side}-command", metavar="CMD", help="starts the server; `--port N` is appended")
        source.add_argument(f"--{side}-url", metavar="URL", help="a running server, such as http://127.0.0.1:8000")
    parser.add_argument("--seed", type=int, default=0, help="of the prompts; a server that has seen them needs another")
    options = vars(parser.parse_args())

    rng = random.Random(options["seed"])
    with clean_exit(), ExitStack() as servers:
        urls = {}
        for side in SIDES:
            if command := options[f"{side}_command"]:
                print(f"Starting {command}", file=sys.stderr)
                urls[side] = servers.enter_context(running(command)).url
            else:
                urls[side] = options[f"{side}_url"].rstrip("/").removesuffix("/v1")
        print(f"Median of {REPEATS}, with the range.\n")
        print("| Workload | Figure | Baton | Peer | Ratio |\n|---|---|---|---|---|", flush=True)
        for workload in WORKLOADS:
            print(table_row(workload, measure(workload, urls, rng)), flush=True)


if __name__ == "__main__":
    main()
