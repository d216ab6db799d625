"""Runs the NCCL transport and the real cupy binding on host memory, over the library in nccl_standin.c.

This checks how Baton calls NCCL. It says nothing about NCCL itself.
"""

import ctypes
import functools
import importlib.util
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from kv_transfer.nccl import NcclTransport

# A CUDA build of torch needs the real library, so there the stand-in is loaded beside it and overrides its functions.
_LIBRARY_NAME = "libnccl_standin.so" if torch.distributed.is_nccl_available() else "libnccl.so.2"
_VIOLATIONS_VARIABLE = "NCCL_STANDIN_VIOLATIONS"
_STANDIN_VERSION = 29999  # No release has it, so it tells the stand-in from the real library.


def build_standin(folder: Path) -> dict[str, str]:
    """Builds the library and returns the variables that a process must be started with. May skip the test."""
    if reason := _skip_reason():
        pytest.skip(reason)
    library, violations = folder / _LIBRARY_NAME, folder / "nccl-violations.txt"
    flags = ["-shared", "-fPIC", "-pthread", f"-DSTANDIN_VERSION={_STANDIN_VERSION}", f"-Wl,-soname,{_LIBRARY_NAME}"]
    subprocess.run(["cc", *flags, "-o", str(library), str(Path(__file__).with_suffix(".c"))], check=True)
    violations.write_text("")
    # Preloading wins over any other libnccl that cupy would find.
    return {"LD_PRELOAD": str(library), _VIOLATIONS_VARIABLE: str(violations)}


def take_violations(environment: dict[str, str]) -> list[str]:
    """The rules broken since the last call, by any process started with `environment`."""
    path = Path(environment[_VIOLATIONS_VARIABLE])
    violations = path.read_text().splitlines()
    path.write_text("")
    return violations


def standin_transport(**options) -> NcclTransport:
    """For a process started with the variables from `build_standin`. Options go to NcclTransport."""
    from cupy.cuda import nccl

    if not nccl.available or nccl.get_version() != _STANDIN_VERSION:
        raise RuntimeError("the stand-in is not loaded: start this process with the variables from build_standin")
    steps = HostStream(torch.device("cpu"))
    streams = {"new_stream": HostStream, "current_stream": lambda device: steps.current() and steps.handle}
    return NcclTransport(torch.device("cpu"), **streams | options)


@functools.cache
def standin_library() -> ctypes.CDLL:
    library = ctypes.CDLL(_LIBRARY_NAME)
    library.standin_new_stream.restype = ctypes.c_void_p
    library.standin_unfinished_operations.argtypes = [ctypes.c_void_p]
    return library


class HostStream:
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
