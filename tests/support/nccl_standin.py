"""Runs the NCCL transport and the real cupy binding on host memory, over the stand-in libnccl.

This checks how Baton calls NCCL. It says nothing about NCCL itself.
"""

import ctypes
import functools
import importlib.util
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from benchmarks.standin_gpu.environment import (
    NCCL_LIBRARY,
    NCCL_VERSION,
    NCCL_VIOLATIONS_VARIABLE,
    nccl_environment,
)
from kv_transfer.nccl import NcclTransport


def build_standin(folder: Path) -> dict[str, str]:
    """Builds the library, and returns the variables that a process must be started with.

    It skips the test where the stand-in cannot run.
    """
    if reason := _skip_reason():
        pytest.skip(reason)
    violations = folder / "nccl-violations.txt"
    violations.write_text("")
    return nccl_environment(violations)


def take_violations(environment: dict[str, str]) -> list[str]:
    """Returns the rules broken since the last call, by any process started with `environment`."""
    path = Path(environment[NCCL_VIOLATIONS_VARIABLE])
    violations = path.read_text().splitlines()
    path.write_text("")
    return violations


def standin_transport(**options) -> NcclTransport:
    """Makes an NcclTransport over the stand-in, with any further options of NcclTransport.

    The process must have been started with the variables from `build_standin`.
    """
    from cupy.cuda import nccl

    if not nccl.available or nccl.get_version() != NCCL_VERSION:
        raise RuntimeError(
            "the stand-in is not loaded: start this process with the variables from build_standin"
        )
    compute_stream = HostStream(torch.device("cpu"))

    def current_stream(device: torch.device) -> int:
        with compute_stream.current():  # This sets the thread's device, as on a GPU.
            return compute_stream.handle

    defaults = {"new_stream": HostStream, "current_stream": current_stream}
    return NcclTransport(torch.device("cpu"), **defaults | options)


@functools.cache
def standin_library() -> ctypes.CDLL:
    library = ctypes.CDLL(NCCL_LIBRARY)
    library.standin_new_stream.restype = ctypes.c_void_p
    library.standin_unfinished_operations.argtypes = [ctypes.c_void_p]
    return library


class HostStream:
    """The ChannelStream of the stand-in libnccl, which counts its unfinished operations."""

    def __init__(self, device: torch.device) -> None:
        self.handle = standin_library().standin_new_stream()

    def current(self) -> nullcontext[None]:
        standin_library().standin_set_device()
        return nullcontext()

    def is_idle(self) -> bool:
        return standin_library().standin_unfinished_operations(self.handle) == 0


def _skip_reason() -> str | None:
    if sys.platform != "linux":
        return "the NCCL stand-in needs Linux"
    if shutil.which("cc") is None:
        return "the NCCL stand-in needs a C compiler"
    if importlib.util.find_spec("cupy") is None:
        return "the NCCL stand-in needs cupy (the cuda12 or cuda13 extra)"
    return None
