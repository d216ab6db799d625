"""Runs commands as a user would, and finds every process that they leave behind."""

import multiprocessing
import os
import secrets
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil

BATON = [sys.executable, "-m", "orchestrator"]
_MARK = "BATON_TEST_MARK"


def baton(*arguments, **options):
    """Runs `baton` in a new process. `commands.baton_here` is quicker."""
    return subprocess.run([*BATON, *map(str, arguments)], capture_output=True, text=True, **options)


@contextmanager
def python_process(environment):
    """Yields an executor whose one new process has these variables and one torch thread."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict("os.environ", environment, OMP_NUM_THREADS="1"):
            process.submit(int).result()
        yield process


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


class Spawned(subprocess.Popen):
    """A process whose descendants can all be found, by a mark in their environment."""

    def __init__(self, command, env=None, **options):
        self._mark = secrets.token_hex(8)
        # Without SPT_NOENV, Ray's processes overwrite their environment with their titles.
        environment = (env or os.environ) | {_MARK: self._mark, "SPT_NOENV": "1"}
        super().__init__(command, env=environment, text=True, start_new_session=True, **options)

    def family(self):
        """Returns this process and all its descendants, orphans included."""
        processes = psutil.process_iter(["environ"])
        return [
            process
            for process in processes
            if (process.info["environ"] or {}).get(_MARK) == self._mark
        ]


@contextmanager
def spawn(command, **options):
    """Starts a command, and at the end kills whatever is left of its family."""
    with Spawned(command, **options) as process:
        try:
            yield process
        finally:
            for member in process.family():
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
