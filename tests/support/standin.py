"""Runs checks on the stand-in GPU, in a process of its own because it patches torch and Triton."""

import shutil
import sys
from contextlib import contextmanager

import pytest
import torch

from benchmarks.standin_gpu.environment import standin_environment
from tests.support.processes import python_process


@contextmanager
def standin_process(has_data):
    """Yields `run(function, *args)`, which calls a function in a process on the stand-in GPU."""
    # Older interpreters cannot loop to a run-time bound.
    pytest.importorskip("triton", minversion="3.7" if has_data else None)
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in GPU needs Linux and a C compiler")
    with python_process(standin_environment(has_data)) as process:
        yield lambda function, *args, **options: process.submit(function, *args, **options).result()


@contextmanager
def waits_forbidden():
    """Makes any wait for the device an error, on a GPU or the stand-in. It is also a decorator."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def without_waits(runner):
    """Forbids waits during the runner's `launch`."""
    runner.launch = waits_forbidden()(runner.launch)
    return runner
