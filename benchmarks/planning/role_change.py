"""Measures how long a worker takes to change role, on a real cluster under load.

It also counts the outputs that differ from those before any change.
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from baton import Client, Request, SamplingConfig
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import positive
from benchmarks.errors import clean_exit
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator import Cluster

MOVED_WORKER = "generation-1"
REQUESTS = [
    Request(
        prompt=f"Story {seed}.",
        max_tokens=48,
        ignore_eos=True,
        sampling=SamplingConfig(temperature=1, seed=seed),
    )
    for seed in range(4)
]
SALTS = count()


def generate_token_ids(client: Client, request: Request) -> object:
    *_, last = client.generate(request)
    return last.result and last.result.output_token_ids


def repeat_request(
    client: Client, request: Request, expected: object, is_over: threading.Event
) -> list[bool]:
    """Sends the request until `is_over` is set, and returns whether each output was as expected."""
    outcomes = []
    while not is_over.is_set():
        outcomes.append(generate_token_ids(client, request) == expected)
    return outcomes


def wait_for_kv_transfer(client: Client, counter: str) -> None:
    """Sends short requests until the moved worker has used a link in its new role.

    `counter` is the field of the worker's status that then grows.
    """

    def moved_bytes() -> int:
        return next(
            worker[counter]
            for worker in client.status()["workers"]
            if worker["name"] == MOVED_WORKER
        )

    before = moved_bytes()
    while moved_bytes() == before:
        client.run(
            [
                Request(prompt="Hi", max_tokens=2, ignore_eos=True, cache_salt=str(next(SALTS)))
                for _ in range(2)
            ]
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planning.role_change", description=__doc__
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--repeats", type=positive, default=5, metavar="N", help="each way (default: %(default)s)"
    )
    arguments = parser.parse_args()
    config = {
        "model": arguments.model,
        "port": 0,
        "grpc_port": 0,
        "generation_servers": {"num_instances": 2},
    }
    # Each change has the number of context workers after it, and the counter that shows a transfer.
    changes = {"To context": (2, "kv_bytes_sent"), "To generation": (1, "kv_bytes_received")}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in changes}
    with (
        clean_exit(),
        Cluster(config) as cluster,
        cluster.client() as client,
        ThreadPoolExecutor(len(REQUESTS)) as pool,
    ):
        is_over = threading.Event()
        references = [generate_token_ids(client, request) for request in REQUESTS]
        streams = [
            pool.submit(repeat_request, client, request, expected, is_over)
            for request, expected in zip(REQUESTS, references, strict=True)
        ]
        try:
            for name, (num_context, counter) in list(changes.items()) * arguments.repeats:
                time.sleep(3)  # for the streams to spread over the workers
                began = time.monotonic()
                client.scale(context=num_context, generation=3 - num_context)
                changed = time.monotonic()
                wait_for_kv_transfer(client, counter)
                times[name].append((changed - began, time.monotonic() - began))
        finally:
            is_over.set()
        outcomes = [outcome for stream in streams for outcome in stream.result()]
    print_header("Change", "With its drain, s", "Until a request has used a new link, s")
    for name, pairs in times.items():
        columns = zip(*pairs, strict=True)
        print_row(name, *(median_and_range(column, digits=2) for column in columns))
    print(f"\n{outcomes.count(False)} of {len(outcomes)} outputs differed")


if __name__ == "__main__":
    main()
