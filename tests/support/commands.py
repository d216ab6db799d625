"""Runs a `baton` command in this process, which saves the seconds of a new one's imports."""

import io
import logging
import os
import subprocess
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from unittest import mock

from orchestrator.cli import main

ANY_PORT_FLAGS = ["--port", "0", "--grpc-port", "0", "--set", "device=cpu"]


def baton_here(*arguments):
    """Runs `baton` with the arguments, and returns what `subprocess.run` would.

    Signal handlers, the log and the environment are left as they were.
    """
    stdout = io.StringIO()
    stderr = io.StringIO()
    log = logging.getLogger("baton")
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        stack.enter_context(mock.patch.multiple(log, handlers=[], propagate=log.propagate))
        stack.enter_context(mock.patch("signal.signal"))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        try:
            status = main.main(list(map(str, arguments)))
        except SystemExit as error:  # from argparse
            status = error.code
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def assert_refused(result, cause):
    assert result.returncode == 2, result.stderr
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
