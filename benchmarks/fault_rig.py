"""Helpers for benchmarks that inject faults: start a server, poll its workers, and signal them."""

import asyncio
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from baton import AsyncClient, Request
from benchmarks.errors import BenchmarkError
from benchmarks.server import BATON_COMMAND, Server, free_port, running_server

FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
WAIT_LIMIT_SECONDS = 300
POLL_SECONDS = 0.1

WorkerStatuses = list[dict[str, Any]]


@dataclass
class RecordedStream:
    """One streamed request's output and the times of its responses, filled in while it runs."""

    sent_at: float = field(default_factory=time.monotonic)
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    times: list[float] = field(default_factory=list)

    async def run(self, client: AsyncClient, request: Request) -> "RecordedStream":
        """Sends the request, records it to its end, and returns this stream."""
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
def serve_with_grpc(model: str, flags: str) -> Iterator[tuple[Server, str]]:
    """Runs `baton serve`, and yields the server and its gRPC address."""
    port = free_port()
    with running_server(
        f"{BATON_COMMAND} {shlex.quote(model)} --grpc-port {port} {flags}"
    ) as server:
        yield server, f"127.0.0.1:{port}"


async def wait_for_workers(
    client: AsyncClient, condition: Callable[[WorkerStatuses], bool], description: str
) -> WorkerStatuses:
    """Polls the workers' statuses until `condition` holds, and returns them.

    `description` states the condition, for the error after WAIT_LIMIT_SECONDS.
    """
    deadline = time.monotonic() + WAIT_LIMIT_SECONDS
    while not condition(workers := (await client.status())["workers"]):
        if time.monotonic() > deadline:
            raise BenchmarkError(
                f"after {WAIT_LIMIT_SECONDS} s, it is still not true that {description}: {workers}"
            )
        await asyncio.sleep(POLL_SECONDS)
    return workers


async def wait_until_idle(client: AsyncClient) -> WorkerStatuses:
    """Waits until every worker is ready with no KV block in use, and returns their statuses."""

    def is_idle(workers: WorkerStatuses) -> bool:
        return all(
            worker["state"] == "ready" and worker["kv_blocks"]["in_use"] == 0 for worker in workers
        )

    return await wait_for_workers(client, is_idle, "every worker is ready with no block in use")


def inject_fault(worker: dict[str, Any], fault: str) -> None:
    """Kills or freezes a worker's process, which must be on this machine."""
    if worker["pid"] <= 0:  # os.kill would signal this process's whole group
        raise BenchmarkError(f"{worker['name']} has no process")
    os.kill(worker["pid"], FAULTS[fault])
