"""Measures the latency of /health while thousands of connections arrive at once.

Some connections ask for a short stream, some stay silent, some trickle their request, and twenty
send prompts of 5 MB. It fails if a worker is declared dead, /health is slow, or a complete request
gets no proper response.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import shlex
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from baton import load_config
from baton.config import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.server import BATON_COMMAND, fetch_workers, running_server
from benchmarks.tables import print_header, print_row
from orchestrator.hub.model_source import ModelSource
from orchestrator.utils.open_files import open_file_limit, raise_open_file_limit

HOST = "127.0.0.1"
HEALTH_LIMIT_MS = 200
PROBE_INTERVAL_S = 0.02
LARGE_PROMPTS = 20
LARGE_BYTES = 5_000_000
MIN_FLOOD_SECONDS = 15
COOL_DOWN_SECONDS = 3  # of probing, after the connections have closed
RESPONSE_TIMEOUT_SECONDS = 600
WORDS = [
    "the",
    "runner",
    "hands",
    "a",
    "baton",
    "to",
    "her",
    "teammate",
    "before",
    "every",
    "exchange",
    "zone",
    "ends",
]
TINY_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
TINY_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}


class Caller(NamedTuple):
    """What one connection of the flood sends."""

    kind: str  # its name in the table
    at_once: bytes  # sent on connecting
    trickled: bytes = b""  # sent afterwards, at a byte a second

    @property
    def expects_response(self) -> bool:
        return bool(self.at_once) and not self.trickled


class Probe(NamedTuple):
    """One timed GET that was sent during the flood."""

    sent_at: float
    latency_ms: float
    is_healthy: bool


def encode_post(path: str, body: dict[str, Any]) -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def build_large_bodies(rng: random.Random) -> list[tuple[str, str, dict[str, Any]]]:
    """Returns a name, a path and a body for each way to send a prompt of 5 MB."""
    text = " ".join(rng.choices(WORDS, k=LARGE_BYTES // 4))[:LARGE_BYTES]

    def chat(length: int, stride: int) -> dict[str, Any]:
        turns = [
            {"role": "user", "content": text[start : start + length]}
            for start in range(0, LARGE_BYTES, stride)
        ]
        return {"messages": turns}

    token_ids = rng.choices(range(100, 300), k=LARGE_BYTES // 4)
    return [
        ("5 MB of text", "/v1/completions", {"prompt": text}),
        ("5 MB of token IDs", "/v1/completions", {"prompt": token_ids}),
        ("5 MB in 10,000 messages", "/v1/chat/completions", chat(471, 500)),
        ("5 MB in 156,250 messages", "/v1/chat/completions", chat(3, 32)),
    ]


def build_callers(num_connections: int) -> list[Caller]:
    """Returns `num_connections` small callers and LARGE_PROMPTS large ones, shuffled."""
    rng = random.Random(0)
    large = [Caller(kind, encode_post(path, body)) for kind, path, body in build_large_bodies(rng)]
    padded = encode_post("/v1/completions", {"prompt": " " * 1000})
    short = encode_post(
        "/v1/completions",
        {"prompt": "A relay race", "max_tokens": 4, "ignore_eos": True, "stream": True},
    )
    small = [
        *[Caller("A short stream", short)] * 6,
        Caller("Silent", b""),
        Caller("Trickling headers", b"POST /v1/completions HTTP/1.1\r\nX-Slow: ", b"x" * 1000),
        *[Caller("Trickling a body", padded[:-1000], padded[-1000:])] * 2,
    ]
    callers = [small[index % len(small)] for index in range(num_connections)]
    callers += large * (LARGE_PROMPTS // len(large))
    rng.shuffle(callers)
    return callers


async def send_and_read(
    caller: Caller, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> str:
    """Sends the caller's bytes, and returns the HTTP status or "closed by the server"."""
    writer.write(caller.at_once)
    status_line = asyncio.ensure_future(reader.readline())
    try:
        for byte in caller.trickled:
            done, _ = await asyncio.wait([status_line], timeout=1)
            if done:
                break
            writer.write(bytes([byte]))
        status = (await status_line)[9:12].decode()  # the three digits after "HTTP/1.1 "
    finally:
        status_line.cancel()
    if status == "200":
        await reader.readuntil(b"data: [DONE]")
    return status or "closed by the server"


async def flood(port: int, callers: list[Caller]) -> tuple[Counter[tuple[str, str]], float]:
    """Opens every connection at once, and returns their outcomes and the time when they closed.

    The outcomes are counted by (kind of caller, outcome). All connections stay open until every
    caller that expects a response has one, and for at least MIN_FLOOD_SECONDS.
    """
    outcomes: Counter[tuple[str, str]] = Counter()
    writers = []

    async def call(caller: Caller) -> None:
        outcome = "still open"
        try:
            reader, writer = await asyncio.open_connection(HOST, port)
            writers.append(writer)
            outcome = await send_and_read(caller, reader, writer)
        except (OSError, EOFError) as error:
            outcome = type(error).__name__
        finally:
            outcomes[caller.kind, outcome] += 1

    tasks = [asyncio.create_task(call(caller)) for caller in callers]
    awaited = [task for task, caller in zip(tasks, callers, strict=True) if caller.expects_response]
    await asyncio.gather(
        asyncio.wait(awaited, timeout=RESPONSE_TIMEOUT_SECONDS), asyncio.sleep(MIN_FLOOD_SECONDS)
    )
    left_at = time.monotonic()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for writer in writers:
        writer.transport.abort()
    await asyncio.sleep(COOL_DOWN_SECONDS)
    return outcomes, left_at


def probe_until_stopped(port: int, path: str, pipe: Connection) -> None:
    """Times a GET of `path` again and again, until a message on `pipe` asks for the results."""
    probes = []
    with suppress(KeyboardInterrupt), closing(HTTPConnection(HOST, port, timeout=30)) as connection:
        pipe.send("ready")
        while not pipe.poll(PROBE_INTERVAL_S):
            began_at = time.monotonic()
            is_healthy = False
            with suppress(OSError, HTTPException):
                connection.request("GET", path)
                with connection.getresponse() as response:
                    is_healthy = bool(response.read()) and response.status == 200
            probes.append((began_at, 1000 * (time.monotonic() - began_at), is_healthy))
            if not is_healthy:
                connection.close()
        pipe.send(probes)


@contextmanager
def probing(port: int, path: str) -> Iterator[list[Probe]]:
    """Probes `path` for the length of the block, and yields a list that is filled on leaving.

    The probes come from a process of their own, which the work of sending the flood cannot delay.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=probe_until_stopped, args=(port, path, theirs), daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    probes: list[Probe] = []
    yield probes
    ours.send("stop")
    probes += map(Probe._make, ours.recv())


@contextmanager
def patched_model_folder(source: Path, config_changes: dict[str, int]) -> Iterator[str]:
    """Yields a temporary model folder with links to `source`'s files, and a changed config.json."""
    with tempfile.TemporaryDirectory() as folder:
        for path in source.iterdir():
            if path.name != "config.json":
                Path(folder, path.name).symlink_to(path.resolve())
        config = json.loads((source / "config.json").read_bytes()) | config_changes
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextmanager
def serve_command(model: str, context: int | None) -> Iterator[str]:
    """Yields the server's command. With `context`, it serves tiny random weights at that length."""
    if context is None:
        yield f"{BATON_COMMAND} {shlex.quote(model)}"
        return
    source = ModelSource(load_config({"model": model})).folder
    with patched_model_folder(source, TINY_SHAPE | {"max_position_embeddings": context}) as folder:
        yield f"{BATON_COMMAND} {folder} --set load_format=dummy --set max_seq_len={context}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flood", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--connections", type=int, default=5000, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="serves tiny random weights with the model's tokenizer and a context of N, "
        "so 5 MB get tokenised",
    )
    arguments = parser.parse_args()
    callers = build_callers(arguments.connections)
    with (
        clean_exit(),
        serve_command(arguments.model, arguments.context) as command,
        running_server(command) as server,
    ):
        raise_open_file_limit()  # only now, so that the server has to raise its own
        if open_file_limit() < len(callers) + 100:
            raise BenchmarkError(
                f"the limit on open files is too low for {len(callers)} connections"
            )
        port = urlsplit(server.url).port or 0
        orchestrator = psutil.Process(server.process.pid)
        before_mb = orchestrator.memory_info().rss / 1e6
        with probing(port, "/health") as health, probing(port, "/v1/models") as models:
            began_at = time.monotonic()
            outcomes, left_at = asyncio.run(flood(port, callers))

        print_header("Connection", "Outcome", "Count")
        for (kind, outcome), number in sorted(outcomes.items()):
            print_row(kind, outcome, f"{number:,}")
        print_header("GET", "Probes", "Median, ms", "99th percentile, ms", "Slowest, ms", "at, s")
        for name, probes in (("/health", health), ("/v1/models, on a kept connection", models)):
            times = sorted(probe.latency_ms for probe in probes)
            slowest = max(probes, key=lambda probe: probe.latency_ms)
            figures = (
                statistics.median(times),
                times[len(times) * 99 // 100],
                slowest.latency_ms,
                slowest.sent_at - began_at,
            )
            print_row(name, f"{len(times):,}", *(f"{figure:,.1f}" for figure in figures))
        deaths = [
            worker["last_death"] for worker in fetch_workers(server.url) if worker["last_death"]
        ]
        print(
            f"\nThey all left after {left_at - began_at:.0f} s.",
            f"Workers declared dead: {len(deaths)}.",
            *deaths,
        )
        after_mb = orchestrator.memory_info().rss / 1e6
        print(f"The orchestrator had {before_mb:,.0f} MB before, and {after_mb:,.0f} after.")
        stayed_healthy = all(
            probe.is_healthy and probe.latency_ms <= HEALTH_LIMIT_MS for probe in health
        )
        if deaths or not stayed_healthy:
            raise BenchmarkError(
                f"a worker died, or /health did not say 200 within {HEALTH_LIMIT_MS} ms"
            )
        awaited = {caller.kind for caller in callers if caller.expects_response}
        unanswered = [
            (kind, outcome)
            for kind, outcome in outcomes
            if kind in awaited and outcome not in ("200", "400", "429")
        ]
        if unanswered:
            raise BenchmarkError(f"some requests got no proper response: {unanswered}")


if __name__ == "__main__":
    main()
