"""Measures how much a cluster's memory grows over many requests, a third of them cancelled."""

import argparse
import asyncio
import random
from collections import Counter

import aiohttp
import psutil

from baton import AsyncClient, Request
from benchmarks.contenders import positive
from benchmarks.errors import clean_exit
from benchmarks.fault_rig import serve_with_grpc, wait_until_idle
from benchmarks.server import Server
from benchmarks.tables import print_header, print_row

TOKEN_IDS = range(10, 290)  # in every vocabulary
STREAMS = 32
WHOLE_TOKENS = 6
CANCELLED_TOKENS = 200  # so that a request does not end before it is cancelled


class SoakTraffic:
    """A load generator that sends each request in one of four ways.

    The ways are over HTTP, streamed over gRPC, enqueued, and one phase at a time.
    """

    def __init__(self, url: str, client: AsyncClient, session: aiohttp.ClientSession) -> None:
        self.counts: Counter[str] = Counter()
        self._url = url
        self._client = client
        self._session = session
        self._rng = random.Random(0)

    async def send(self, numbers: range) -> None:
        """Sends a request for each number, which decides its way and whether it is cancelled."""
        ways = [
            self._send_over_http,
            self._send_streamed,
            self._send_enqueued,
            self._send_in_phases,
        ]
        unsent = iter(numbers)

        async def stream() -> None:
            for number in unsent:
                prompt = self._rng.choices(TOKEN_IDS, k=self._rng.randint(1, 100))
                cancels = number % 3 == 0
                max_tokens = CANCELLED_TOKENS if cancels else WHOLE_TOKENS
                request = Request(
                    input_token_ids=prompt, max_tokens=max_tokens, ignore_eos=True, streaming=True
                )
                await ways[number % len(ways)](request, cancels)
                self.counts["cancelled" if cancels else "whole"] += 1

        await asyncio.gather(*(stream() for _ in range(STREAMS)))

    async def _send_over_http(self, request: Request, cancels: bool) -> None:
        body = {
            "prompt": request.input_token_ids,
            "max_tokens": request.max_tokens,
            "ignore_eos": True,
            "stream": True,
        }
        async with self._session.post(
            f"{self._url}/v1/completions", json=body, raise_for_status=True
        ) as reply:
            if cancels:
                reply.close()
            else:
                await reply.read()

    async def _send_streamed(self, request: Request, cancels: bool) -> None:
        async for _ in self._client.generate(request):
            if cancels:
                break

    async def _send_enqueued(self, request: Request, cancels: bool) -> None:
        [global_id] = await self._client.enqueue([request])
        if cancels:
            await self._client.cancel(global_id)
        await self._collect(global_id)

    async def _send_in_phases(self, request: Request, cancels: bool) -> None:
        [global_id] = await self._client.enqueue_context([request])
        [first] = await self._client.await_responses(global_id)
        assert first.result
        assert first.result.context_phase_params
        if cancels:
            await self._client.cancel(global_id)
        else:
            await self._client.enqueue_generation(
                [request.for_generation(first.result.context_phase_params)]
            )
            await self._collect(global_id)

    async def _collect(self, global_id: int) -> None:
        while not (await self._client.await_responses(global_id))[-1].is_final:
            pass


async def measure_idle_memory(server: Server, client: AsyncClient) -> dict[str, int]:
    """Waits until the cluster is idle, and returns its processes' PSS in bytes, by name."""
    names = {server.process.pid: "orchestrator"}
    names |= {worker["pid"]: worker["name"] for worker in await wait_until_idle(client)}
    sizes = {process.pid: process.memory_full_info().pss for process in server.processes()}
    by_name = {name: sizes[pid] for pid, name in names.items()}
    return by_name | {"all, with Ray": sum(sizes.values())}


async def measure(server: Server, address: str, num_requests: int) -> None:
    """Prints the memory after a tenth of the requests, and after all of them."""
    num_warm_up = num_requests // 10
    async with AsyncClient(address) as client, aiohttp.ClientSession() as session:
        traffic = SoakTraffic(server.url, client, session)
        await traffic.send(range(num_warm_up))
        before = await measure_idle_memory(server, client)
        await traffic.send(range(num_warm_up, num_requests))
        after = await measure_idle_memory(server, client)
    print_header("Process", f"After {num_warm_up:,} requests", f"After {num_requests:,}", "Growth")
    for name, size in after.items():
        print_row(
            name,
            f"{before[name] / 1e6:,.1f} MB",
            f"{size / 1e6:,.1f} MB",
            f"{size / before[name] - 1:+.1%}",
        )
    print(f"\n{traffic.counts['cancelled']:,} were cancelled.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("model", help="a tiny one, or this takes hours")
    parser.add_argument(
        "--requests", type=positive, default=20_000, metavar="N", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    if not psutil.LINUX:
        parser.error("only Linux reports proportional memory use (PSS)")
    with clean_exit(), serve_with_grpc(arguments.model, "") as (server, address):
        asyncio.run(measure(server, address, arguments.requests))


if __name__ == "__main__":
    main()
