"""Measures how long a stream through nginx pauses when its generation worker is killed or frozen.

nginx has a short idle timeout, so a long pause survives only through Baton's keep-alive comments.
The text must equal that of an undisturbed stream.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from itertools import pairwise
from pathlib import Path

from baton.config import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.server import BATON_COMMAND, POLL_SECONDS, fetch_workers, free_port, running_server
from benchmarks.tables import print_header, print_row

OUTPUT_TOKENS = 400
TOKENS_BEFORE_FAULT = 20
BODY = {
    "prompt": "A relay race is",
    "max_tokens": OUTPUT_TOKENS,
    "ignore_eos": True,
    "stream": True,
}
BODY |= {"temperature": 0.8, "seed": 7, "presence_penalty": 0.5}
WAIT_SECONDS = 120
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_folders}
    {site}
}}
"""
LISTEN = "listen 127.0.0.1:8080;"
SITE = """
server {{
    {listen}
    location / {{ proxy_pass {upstream}; proxy_http_version 1.1; proxy_read_timeout {timeout_s}s; }}
}}
"""


@dataclass
class SseStream:
    """What a client read from one streamed completion: each chunk's text and time of arrival."""

    texts: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    num_comments: int = 0  # SSE comment lines, which are keep-alives
    is_done: bool = False  # whether `data: [DONE]` arrived


@contextmanager
def running_nginx(program: str, site: str) -> Iterator[int]:
    """Runs nginx in a temporary folder, and yields its port once it is listening.

    `site` is the inside of an http block. Its `LISTEN` line is replaced by one with a free port.
    """
    port = free_port()
    site = replace_once(site, LISTEN, f"listen 127.0.0.1:{port};")
    folders = " ".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = NGINX_CONFIG.format(site=site, temporary_folders=folders)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(config)
        try:
            process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        except OSError as error:
            raise BenchmarkError(f"cannot run {program}: {error}") from error
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    raise BenchmarkError(f"{program} exited with status {process.returncode}")
                time.sleep(POLL_SECONDS)
            yield port
        finally:
            process.terminate()
            process.wait()


def replace_once(site: str, old: str, new: str) -> str:
    """Replaces `old` in nginx's configuration, and raises unless it occurs exactly once."""
    if site.count(old) != 1:
        raise BenchmarkError(f"nginx's configuration must have `{old}` once")
    return site.replace(old, new)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stream_through(
    port: int, fault: signal.Signals | None = None, pid: int = 0, body: Mapping[str, object] = BODY
) -> SseStream:
    """Streams one completion through the proxy at `port`, until it ends or is cut off.

    If `fault` is given, that signal is sent to `pid` after TOKENS_BEFORE_FAULT tokens.
    """
    stream = SseStream()
    with (
        closing(HTTPConnection("127.0.0.1", port, timeout=WAIT_SECONDS)) as connection,
        suppress(HTTPException),
    ):
        connection.request("POST", "/v1/completions", json.dumps(body))
        for line in connection.getresponse():
            stream.num_comments += line.startswith(b":")
            stream.is_done |= line.startswith(b"data: [DONE]")
            if not line.startswith(b"data: {"):
                continue
            choices = json.loads(line.removeprefix(b"data: ")).get("choices")
            if choices:
                stream.texts.append(choices[0]["text"])
                stream.times.append(time.monotonic())
                if fault and len(stream.texts) == TOKENS_BEFORE_FAULT:
                    os.kill(pid, fault)
    return stream


def wait_for_generation_worker(url: str, restarts: int) -> int:
    """Returns the generation worker's pid, once it has `restarts` restarts and all are ready."""
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        statuses = fetch_workers(url)
        [generation] = [worker for worker in statuses if worker["role"] == "generation"]
        all_ready = all(worker["state"] == "ready" for worker in statuses)
        if generation["restarts"] == restarts and all_ready:
            return generation["pid"]
        time.sleep(POLL_SECONDS)
    raise BenchmarkError(
        f"the generation worker was not back, with {restarts} restarts, within {WAIT_SECONDS} s"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that this benchmark shares with benchmarks.switch."""
    parser.add_argument("nginx", metavar="NGINX", help="the program's path")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="as for `baton serve`"
    )


def serve_command(arguments: argparse.Namespace) -> str:
    overrides = [f"--set={setting}" for setting in arguments.set]
    return f"{BATON_COMMAND} {shlex.join([arguments.model, *overrides])}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.behind_nginx", description=__doc__)
    add_arguments(parser)
    parser.add_argument(
        "--timeout", type=int, default=3, metavar="S", help="proxy_read_timeout (default: 3)"
    )
    arguments = parser.parse_args()
    with (
        clean_exit(),
        running_server(serve_command(arguments)) as server,
        running_nginx(
            arguments.nginx,
            SITE.format(listen=LISTEN, upstream=server.url, timeout_s=arguments.timeout),
        ) as port,
    ):
        reference = stream_through(port)
        if not reference.is_done or len(reference.texts) != OUTPUT_TOKENS:
            raise BenchmarkError(
                f"the undisturbed stream had {len(reference.texts)} of {OUTPUT_TOKENS} tokens"
            )
        print_header("Fault", "Tokens", "Text", "Longest pause, s", "Keep-alive comments")
        for restarts, fault in enumerate((signal.SIGKILL, signal.SIGSTOP)):
            pid = wait_for_generation_worker(server.url, restarts)
            stream = stream_through(port, fault, pid)
            if not stream.is_done or stream.texts != reference.texts:
                raise BenchmarkError(
                    f"after {fault.name} the stream differed, and had {len(stream.texts)} tokens"
                )
            pause_s = max(later - earlier for earlier, later in pairwise(stream.times))
            print_row(
                fault.name,
                str(len(stream.texts)),
                "the same",
                f"{pause_s:.1f}",
                str(stream.num_comments),
            )


if __name__ == "__main__":
    main()
