"""Measures how much one heavy call slows another caller, and how much memory it leaves behind.

A heavy call is one that costs the orchestrator much to admit or to respond to, such as 1,024
prompts with a large grammar. The other caller repeats two small calls meanwhile.
"""

import argparse
import json
import random
import shlex
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from baton import load_config
from baton.config import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.flood import LARGE_PROMPTS, build_large_bodies, patched_model_folder
from benchmarks.server import BATON_COMMAND, Server, running_server
from benchmarks.tables import print_header, print_row
from orchestrator.hub.model_source import ModelSource

MAX_SLOWDOWN = 2.0
MAX_GROWTH_MB = 200
BASELINE_ROUNDS = 5
# Each heavy call is sent twice: as the other caller starts, and half a second before it does.
HEAD_STARTS_S = (0.0, 0.5)
COMPLETIONS = "/v1/completions"

Body = dict[str, Any]
Round = list[float]  # the seconds that each of OTHER_CALLS took

_call_numbers = count()


class HeavyCall(NamedTuple):
    """One or more expensive HTTP requests, which are a row of the table."""

    name: str
    posts: list[tuple[str, Body]]  # paths and bodies, all sent at once
    timeout_s: float = 10.0  # the client hangs up after this long with no data


class HeavyCallTrial(NamedTuple):
    """The other caller's times during one heavy call, and how that call ended."""

    rounds: list[Round]
    statuses: set[str]  # of the heavy call


def build_heavy_calls() -> list[HeavyCall]:
    rng = random.Random(0)

    def words(num_words: int) -> list[str]:
        return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(num_words)]

    def completion(num_prompts: int, **fields: object) -> list[tuple[str, Body]]:
        return [(COMPLETIONS, {"prompt": ["a"] * num_prompts, **fields})]

    biases = {str(token_id): 1 for token_id in range(49_000)}
    large = [(path, body) for _, path, body in build_large_bodies(rng)]
    return [
        HeavyCall(
            "1,024 prompts, 100 log-probs",
            completion(1024, logprobs=100, max_tokens=8000, ignore_eos=True),
        ),
        HeavyCall(
            "1,024 prompts, 5,000 labels", completion(1024, guided_json={"enum": words(5000)})
        ),
        HeavyCall("100 prompts, 5,000 labels", completion(100, guided_json={"enum": words(5000)})),
        HeavyCall(
            "400 prompts, 1,024 bad words", completion(400, bad_words=words(1024)), timeout_s=1
        ),
        HeavyCall("1,024 prompts, 49,000 biases", completion(1024, logit_bias=biases)),
        HeavyCall(
            f"{LARGE_PROMPTS} prompts of 5 MB",
            large * (LARGE_PROMPTS // len(large)),
            timeout_s=120,
        ),
    ]


def log_probs_call() -> Body:
    """Returns a small call with log-probs. Its prompt is new each time, so it is not cached."""
    prompt = f"{next(_call_numbers)}. A relay race is"
    return {"prompt": prompt, "n": 4, "logprobs": 20, "max_tokens": 16, "ignore_eos": True}


def regex_call() -> Body:
    """Returns a small guided call. Its pattern is new each time, so it has to be compiled."""
    number = next(_call_numbers)
    return {
        "prompt": f"{number}. A relay race is",
        "guided_regex": f"[a-z ]{{500}}{number}",
        "max_tokens": 16,
    }


OTHER_CALLS: list[Callable[[], Body]] = [log_probs_call, regex_call]


def post(server: Server, path: str, data: bytes, timeout_s: float) -> str:
    """Returns the reply's status, or "left" if the client hung up first."""
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=timeout_s)) as connection:
        try:
            connection.request("POST", path, data)
            with connection.getresponse() as response:
                response.read()
                return str(response.status)
        except TimeoutError:
            return "left"


def time_call(server: Server, make_body: Callable[[], Body]) -> float:
    began_at = time.monotonic()
    status = post(server, COMPLETIONS, json.dumps(make_body()).encode(), timeout_s=600)
    if status != "200":
        raise BenchmarkError(f"the other caller's {make_body.__name__} got {status}")
    return time.monotonic() - began_at


def time_round(server: Server) -> Round:
    return [time_call(server, make_body) for make_body in OTHER_CALLS]


def time_idle_rounds(server: Server) -> list[Round]:
    return [time_round(server) for _ in range(BASELINE_ROUNDS)]


def compute_slowdowns(rounds: list[Round], idle_rounds: list[Round]) -> list[float]:
    """Returns each call's time, divided by the median of its kind on the idle server."""
    medians = [statistics.median(times) for times in zip(*idle_rounds, strict=True)]
    return [
        seconds / median
        for round_s in rounds
        for seconds, median in zip(round_s, medians, strict=True)
    ]


def run_trial(server: Server, call: HeavyCall, head_start_s: float) -> HeavyCallTrial:
    """Sends the heavy call, and repeats the other caller's calls until it has ended."""
    encoded = [
        (path, json.dumps(body, separators=(",", ":")).encode()) for path, body in call.posts
    ]
    rounds = []
    with ThreadPoolExecutor(len(encoded)) as pool:
        replies = [pool.submit(post, server, path, data, call.timeout_s) for path, data in encoded]
        time.sleep(head_start_s)
        has_ended = False
        while not has_ended:
            # One more round runs after the heavy call ends, to show any work that it left running.
            has_ended = all(reply.done() for reply in replies)
            rounds.append(time_round(server))
    return HeavyCallTrial(rounds, {reply.result() for reply in replies})


def resident_mb(server: Server) -> dict[psutil.Process, float]:
    """Returns the resident memory of each of the server's processes."""
    sizes = {}
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            sizes[process] = process.memory_info().rss / 1e6
    return sizes


@contextmanager
def serve_command(model: str, context: int | None) -> Iterator[str]:
    """Yields the server's command. With `context`, it serves the real weights at that length."""
    if context is None:
        yield f"{BATON_COMMAND} {shlex.quote(model)}"
        return
    source = ModelSource(load_config({"model": model}))
    source.fetch_weights()
    with patched_model_folder(source.folder, {"max_position_embeddings": context}) as folder:
        yield f"{BATON_COMMAND} {folder} --set max_seq_len={context}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heavy_calls", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--context", type=int, metavar="N", help="a context of N tokens, so that 5 MB might fit"
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="runs the calls whose names contain it"
    )
    arguments = parser.parse_args()
    calls = [call for call in build_heavy_calls() if arguments.only in call.name]
    missed = []
    with (
        clean_exit(),
        serve_command(arguments.model, arguments.context) as command,
        running_server(command) as server,
    ):
        time_idle_rounds(server)  # a warm-up
        columns = [
            "Other calls",
            "Mean slowdown",
            "Worst",
            "Worst when alone",
            "Largest growth, MB",
        ]
        print_header("Heavy call", "Its status", *columns)
        idle_after = time_idle_rounds(server)
        for call in calls:
            idle_before = idle_after
            mb_before = resident_mb(server)
            trials = [run_trial(server, call, head_start_s) for head_start_s in HEAD_STARTS_S]
            growth_mb = max(
                size - mb_before.get(process, 0) for process, size in resident_mb(server).items()
            )
            idle_after = time_idle_rounds(server)
            idle_rounds = idle_before + idle_after
            slowdowns = compute_slowdowns(
                [times for trial in trials for times in trial.rounds], idle_rounds
            )
            statuses = ", ".join(sorted({status for trial in trials for status in trial.statuses}))
            ratios = (
                statistics.mean(slowdowns),
                max(slowdowns),
                max(compute_slowdowns(idle_rounds, idle_rounds)),
            )
            print_row(
                call.name,
                statuses,
                str(len(slowdowns)),
                *(f"{ratio:.2f}" for ratio in ratios),
                f"{growth_mb:.0f}",
            )
            if max(slowdowns) >= MAX_SLOWDOWN or growth_mb > MAX_GROWTH_MB:
                missed.append(call.name)
        if missed:
            raise BenchmarkError(
                f"slower by {MAX_SLOWDOWN:g} times, or over {MAX_GROWTH_MB} MB: {'; '.join(missed)}"
            )


if __name__ == "__main__":
    main()
