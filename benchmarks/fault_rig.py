"""A server whose workers can be watched and struck, and the streams that run on it meanwhile."""

import asyncio
import os
import shlex
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from baton import AsyncClient, Request
from benchmarks.errors import BenchmarkError
from benchmarks.server import BATON_COMMAND, Server, running

FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
WAIT_LIMIT_SECONDS = 300
POLL_SECONDS = 0.1

Workers = list[dict[str, Any]]


@dataclass
class Stream:
    """Filled in while it runs."""

    sent_at: float = field(default_factory=time.monotonic)
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    times: list[float] = field(default_factory=list)

    async def run(self, client: AsyncClient, request: Request) -> "Stream":
        async for response in client.generate(request):
            assert response.result  # `generate` raises errors
            self.token_ids += response.result.output_token_ids[0]
            self.text += response.result.text
            self.times.append(time.monotonic())
        return self

    @property
    def longest_gap_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0.0)


@contextmanager
def serving(model: str, flags: str) -> Iterator[tuple[Server, str]]:
    """Gives the server and its gRPC address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with running(f"{BATON_COMMAND} {shlex.quote(model)} --grpc-port {port} {flags}") as server:
        yield server, f"127.0.0.1:{port}"


async def workers_when(
    client: AsyncClient, condition: Callable[[Workers], bool], what: str
) -> Workers:
    deadline = time.monotonic() + WAIT_LIMIT_SECONDS
    while not condition(workers := (await client.status())["workers"]):
        if time.monotonic() > deadline:
            raise BenchmarkError(
                f"after {WAIT_LIMIT_SECONDS} s, it is still not true that {what}: {workers}"
            )
        await asyncio.sleep(POLL_SECONDS)
    return workers


async def workers_when_clean(client: AsyncClient) -> Workers:
    def is_clean(workers: Workers) -> bool:
        return all(
            each["state"] == "ready" and each["kv_blocks"]["in_use"] == 0 for each in workers
        )

    return await workers_when(client, is_clean, "every worker is ready with no block in use")


def strike(worker: dict[str, Any], fault: str) -> None:
    if worker["pid"] <= 0:  # which would signal this process's whole group
        raise BenchmarkError(f"{worker['name']} has no process")
    os.kill(worker["pid"], FAULTS[fault])
