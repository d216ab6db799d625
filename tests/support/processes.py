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
    return subprocess.run([*BATON, *map(str, arguments)], capture_output=True, text=True, **options)


@contextmanager
def python_process(environment):
    """An executor with one new Python process, which starts with these variables and one torch thread."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict("os.environ", environment, OMP_NUM_THREADS="1"):
            process.submit(int).result()
        yield process


def free_ports(number):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(number)
        ]


class Spawned(subprocess.Popen):
    def __init__(self, command, env=None, **options):
        self._mark = secrets.token_hex(8)
        # Ray's processes overwrite their environment with their titles, unless they are told not to.
        environment = (env or os.environ) | {_MARK: self._mark, "SPT_NOENV": "1"}
        super().__init__(command, env=environment, text=True, start_new_session=True, **options)

    def family(self):
        """This process and all that came from it, orphans included."""
        processes = psutil.process_iter(["environ"])
        return [each for each in processes if (each.info["environ"] or {}).get(_MARK) == self._mark]


@contextmanager
def spawn(command, **options):
    with Spawned(command, **options) as process:
        try:
            yield process
        finally:
            for member in process.family():
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
