"""Starts a server from a command line, and ends it with everything that it started."""

import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from benchmarks.errors import BenchmarkError
from benchmarks.load import is_healthy

READY_TIMEOUT_SECONDS = 600  # a first start downloads the model and compiles kernels
STOP_TIMEOUT_SECONDS = 20
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def processes(self) -> list[psutil.Process]:
        """The server and its descendants. Those whose parent has died are found by their session."""
        found: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid:
                    found.update([process, *process.children(recursive=True)])
        return _alive(list(found))

    def stop(self, timeout: float = STOP_TIMEOUT_SECONDS) -> list[str]:
        """Sends SIGTERM to the server alone. Kills and names whatever is still there after `timeout`."""
        remaining = self.processes()
        self.process.terminate()
        deadline = time.monotonic() + timeout
        while (remaining := _alive(list({*remaining, *self.processes()}))) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        left_behind = []
        for process in remaining:
            with suppress(psutil.NoSuchProcess):
                left_behind.append(f"{process.name()} ({process.pid})")
                process.kill()
        self.process.wait()
        return left_behind


@contextmanager
def running(command: str) -> Iterator[Server]:
    """Runs `command --port N` on a free port, and yields once /health answers 200."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            arguments = [*shlex.split(command), "--port", str(port)]
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise BenchmarkError(f"cannot run `{command}`: {error}") from error
        server = Server(f"http://127.0.0.1:{port}", process)
        try:
            if problem := _wait_until_ready(server):
                log.seek(0)
                raise BenchmarkError(f"`{command}` {problem}. Its last output:\n{log.read()[-2000:]}")
            yield server
        finally:
            server.stop()


def _wait_until_ready(server: Server) -> str | None:
    """Returns what went wrong, if anything."""
    deadline = time.monotonic() + READY_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if server.process.poll() is not None:
            return f"exited with status {server.process.returncode}"
        if is_healthy(server.url):
            return None
        time.sleep(POLL_SECONDS)
    return f"was not ready after {READY_TIMEOUT_SECONDS} s"


def _alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
