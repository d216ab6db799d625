"""Counts the requests that are lost when nginx moves clients from one cluster to another.

The first cluster is drained and stopped, as for an upgrade. In a second run, its orchestrator is
killed. nginx has the configuration in cluster_configs/proxy.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from baton import Client
from benchmarks.behind_nginx import (
    BODY,
    WAIT_SECONDS,
    add_arguments,
    replace_once,
    running_nginx,
    serve_command,
    stream_through,
)
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.server import Server, fetch_workers, free_port, running_server
from benchmarks.tables import print_header, print_row

SITE = Path(__file__).parents[1] / "cluster_configs/proxy/nginx.conf"
SITE_ADDRESSES = ("10.0.0.10:8000", "10.0.1.10:8000")
SHORT_BODY = BODY | {"max_tokens": 48}
STREAMING_CLIENTS = 6
OTHER_CLIENTS = 2
STEADY_SECONDS = 15  # before the switch, and after it
STAGGER_SECONDS = 0.3  # or all requests would begin and end together


@dataclass(frozen=True)
class RequestOutcome:
    """How one request through nginx ended, and when."""

    is_streamed: bool
    text: str | None  # None if the request failed or was cut off
    sent_at: float
    ended_at: float


def send_request(port: int, is_streamed: bool) -> RequestOutcome:
    sent_at = time.monotonic()
    text = None
    with suppress(OSError, HTTPException):
        text = _streamed_text(port) if is_streamed else _whole_text(port)
    return RequestOutcome(is_streamed, text, sent_at, time.monotonic())


def _streamed_text(port: int) -> str | None:
    stream = stream_through(port, body=SHORT_BODY)
    return "".join(stream.texts) if stream.is_done else None


def _whole_text(port: int) -> str | None:
    with closing(HTTPConnection("127.0.0.1", port, timeout=WAIT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(SHORT_BODY | {"stream": False}))
        reply = connection.getresponse()
        return json.load(reply)["choices"][0]["text"] if reply.status == 200 else None


def switch_under_load(
    port: int, switch: Callable[[], None]
) -> tuple[list[RequestOutcome], float, float]:
    """Calls `switch` while clients send requests. No client retries a request.

    Returns every request's outcome, and the times when `switch` began and returned.
    """
    outcomes: list[RequestOutcome] = []
    stopping = threading.Event()

    def keep_sending(is_streamed: bool) -> None:
        while not stopping.is_set():
            outcomes.append(send_request(port, is_streamed))

    kinds = [True] * STREAMING_CLIENTS + [False] * OTHER_CLIENTS
    with ThreadPoolExecutor(len(kinds)) as pool:
        clients = []
        try:
            for is_streamed in kinds:
                clients.append(pool.submit(keep_sending, is_streamed))
                time.sleep(STAGGER_SECONDS)
            time.sleep(STEADY_SECONDS)
            began = time.monotonic()
            switch()
            ended = time.monotonic()
            time.sleep(STEADY_SECONDS)
        finally:
            stopping.set()
    for client in clients:
        client.result()
    return outcomes, began, ended


def drain_and_stop(server: Server, grpc_port: int) -> None:
    with Client(f"127.0.0.1:{grpc_port}") as client:
        client.drain()
    server.stop()


def count_prefill_tokens(server: Server) -> int:
    return sum(worker["prefill_tokens"] for worker in fetch_workers(server.url))


def measure(nginx_program: str, command: str, second: Server, is_planned: bool) -> None:
    """Starts a first cluster, moves its clients to `second`, and prints a row.

    A planned switch may lose no request. A kill may lose only those that were open at the time.
    """
    grpc_port = free_port()
    with running_server(f"{command} --grpc-port {grpc_port}") as first:
        # At a lower log level, nginx would log each request that it passes to the second cluster.
        site = f"error_log stderr crit;\n{SITE.read_text()}"
        for address, server in zip(SITE_ADDRESSES, (first, second), strict=True):
            site = replace_once(site, address, server.url.removeprefix("http://"))
        with running_nginx(nginx_program, site) as port:
            reference = send_request(port, is_streamed=False).text
            if not reference or not count_prefill_tokens(first):
                raise BenchmarkError("the first cluster did not answer through nginx")
            switch = partial(drain_and_stop, first, grpc_port) if is_planned else first.process.kill
            outcomes, began, ended = switch_under_load(port, switch)
    lost = [outcome for outcome in outcomes if outcome.text != reference]
    was_open = [outcome for outcome in outcomes if outcome.sent_at < began < outcome.ended_at]

    def format_losses(is_streamed: bool) -> str:
        num_lost = sum(outcome.is_streamed == is_streamed for outcome in lost)
        num_sent = sum(outcome.is_streamed == is_streamed for outcome in outcomes)
        return f"{num_lost} of {num_sent}"

    def format_slowest(group: list[RequestOutcome]) -> str:
        return f"{max((outcome.ended_at - outcome.sent_at for outcome in group), default=0):.1f}"

    print_row(
        f"Drained and stopped, in {ended - began:.1f} s" if is_planned else "SIGKILL",
        f"{sum(outcome.is_streamed for outcome in was_open)} of {len(was_open)}",
        format_losses(is_streamed=True),
        format_losses(is_streamed=False),
        format_slowest([outcome for outcome in outcomes if outcome.ended_at <= began]),
        format_slowest([outcome for outcome in outcomes if outcome.ended_at > began]),
    )
    if any(is_planned or outcome not in was_open for outcome in lost):
        raise BenchmarkError("a request was lost that the second cluster should have answered")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.switch", description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    command = serve_command(arguments)
    with clean_exit(), running_server(command) as second:
        print_header(
            "First cluster",
            "Streams among open requests",
            "Streams lost",
            "Other requests lost",
            "Slowest before, s",
            "Slowest after, s",
        )
        for is_planned in (True, False):
            measure(arguments.nginx, command, second, is_planned)


if __name__ == "__main__":
    main()
