"""Measures the orchestrator's CPU time for each token that it streams over HTTP.

The engine computes nothing, and each step gives every stream one token. Steps are paced, because an
engine that ran ahead would let the orchestrator put several tokens into one write. The cost
includes admitting the chat requests, with the model's template and tokenizer.
"""

import argparse
import asyncio
import json
import time
from dataclasses import dataclass
from statistics import median

from baton.config import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.orchestrator_rig import HOST, Rig, running_rig
from benchmarks.tables import print_header, print_row
from orchestrator.utils.open_files import open_file_limit, raise_open_file_limit

PROMPT = "Describe, for a reader who has never seen one, how a relay team passes the baton. " * 6
STREAM_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class StreamingRun:
    """The totals of one run of many streams."""

    num_tokens: int
    num_reads: int  # the clients' socket reads, which are at most the orchestrator's writes
    seconds: float
    cpu_seconds: float


class _RecordingProtocol(asyncio.Protocol):
    """A client connection that only stores what it reads, to leave the cores to the server."""

    def __init__(self, request: bytes) -> None:
        self.reads: list[bytes] = []
        self.closed = asyncio.Event()
        self._request = request

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.reads.append(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


def measure(rig: Rig, num_streams: int, output_tokens: int, offered_rate: float) -> StreamingRun:
    """Runs the streams together, while the engine offers `offered_rate` tokens a second in all."""
    rig.pace(num_streams / offered_rate)
    began_at = time.monotonic()
    cpu_before = _cpu_seconds(rig)
    replies = asyncio.run(_read_streams(rig.port, num_streams, output_tokens))
    seconds = time.monotonic() - began_at
    cpu_seconds = _cpu_seconds(rig) - cpu_before
    for reads in replies:
        reply = b"".join(reads)
        if reply.count(b'"delta":{') != output_tokens or b"data: [DONE]" not in reply:
            raise BenchmarkError(
                f"a stream did not have its {output_tokens} chunks. It ended with {reply[-300:]!r}"
            )
    return StreamingRun(num_streams * output_tokens, sum(map(len, replies)), seconds, cpu_seconds)


async def _read_streams(port: int, num_streams: int, output_tokens: int) -> list[list[bytes]]:
    """Sends the chat requests at once, and returns each connection's raw reads."""

    async def read(index: int) -> list[bytes]:
        messages = [{"role": "user", "content": f"{index}. {PROMPT}"}]
        body = json.dumps(
            {"messages": messages, "max_tokens": output_tokens, "ignore_eos": True, "stream": True}
        )
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}"
        )
        request = f"{head}\r\n\r\n{body}".encode()
        _, stream = await asyncio.get_running_loop().create_connection(
            lambda: _RecordingProtocol(request), HOST, port
        )
        await stream.closed.wait()
        return stream.reads

    async with asyncio.timeout(STREAM_TIMEOUT_SECONDS):
        return await asyncio.gather(*map(read, range(num_streams)))


def _cpu_seconds(rig: Rig) -> float:
    times = rig.orchestrator.cpu_times()
    return times.user + times.system


def _print_table(runs: dict[int, list[StreamingRun]]) -> None:
    costs = {
        num_streams: median(run.cpu_seconds / run.num_tokens for run in repeats)
        for num_streams, repeats in runs.items()
    }
    print_header("Streams", "CPU a token", "Tokens/s a core", "Tokens/s delivered", "Tokens a read")
    for num_streams, repeats in runs.items():
        cost = costs[num_streams]
        delivered = median(run.num_tokens / run.seconds for run in repeats)
        per_read = median(run.num_tokens / run.num_reads for run in repeats)
        print_row(
            f"{num_streams:,}",
            f"{cost * 1e6:.1f} µs",
            f"{1 / cost:,.0f}",
            f"{delivered:,.0f}",
            f"{per_read:.2f}",
        )
    most = max(costs)
    fewest = min(costs)
    if most != fewest:
        ratio = costs[most] / costs[fewest]
        print(f"\nA token costs {ratio:.2f} times as much at {most:,} streams as at {fewest:,}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.orchestrator", description=__doc__)
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="only its tokenizer and settings are read"
    )
    parser.add_argument("--streams", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument(
        "--rate",
        type=float,
        default=12_000,
        help="tokens/s that the engine offers, over all streams",
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if min(*arguments.streams, arguments.output_tokens, arguments.rate, arguments.repeats) <= 0:
        parser.error("every number must be above 0")

    runs: dict[int, list[StreamingRun]] = {num_streams: [] for num_streams in arguments.streams}
    with clean_exit():
        raise_open_file_limit()
        if open_file_limit() < max(runs) + 256:
            raise BenchmarkError(f"the limit on open files is too low for {max(runs)} streams")
        with running_rig(arguments.model) as rig:
            measure(rig, min(runs), arguments.output_tokens, arguments.rate)  # a warm-up
            for _ in range(arguments.repeats):
                for num_streams, repeats in runs.items():
                    repeats.append(
                        measure(rig, num_streams, arguments.output_tokens, arguments.rate)
                    )
        _print_table(runs)


if __name__ == "__main__":
    main()
