"""A process in which Triton's kernels run in its interpreter, and round as a GPU does."""

from contextlib import contextmanager

import pytest

from benchmarks.standin_gpu.interpreter import patch_interpreter
from tests.support.processes import python_process


@contextmanager
def interpreter_process():
    """Yields a new process, which is needed because Triton reads TRITON_INTERPRET at import."""
    # Older interpreters cannot loop to a run-time bound.
    pytest.importorskip("triton", minversion="3.7")
    with python_process({"TRITON_INTERPRET": "1"}) as process:
        process.submit(patch_interpreter).result()
        yield process
