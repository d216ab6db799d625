"""Launches Triton kernels on the stand-in GPU: interpreted, or compiled for the stub driver."""

import ctypes
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from triton.runtime import interpreter

from benchmarks.standin_gpu import device
from benchmarks.standin_gpu.device import StandinError
from benchmarks.standin_gpu.interpreter import patch_interpreter
from benchmarks.standin_gpu.memory import MemoryKind, as_host_memory, memory_of

_interpreter_lock = threading.Lock()  # The interpreter keeps a program's index in a global.


def use_interpreter() -> None:
    """Checks each launch of an interpreted kernel, and runs it on the current stand-in stream."""
    interpret = interpreter.InterpretedFunction.run

    def run(kernel: Any, *args: Any, **options: Any) -> None:
        def work() -> None:
            with _interpreter_lock:
                interpret(kernel, *args, **options)

        with as_host_memory():
            _require_device_memory(kernel, [*args, *options.values()])
            device.check_launch(kernel.__name__)
            device.current_stream().run(work)

    interpreter.InterpretedFunction.run = run
    patch_interpreter()


def use_stub_driver() -> None:
    """Checks each launch of a compiled kernel, which goes to libcuda.c and computes nothing."""
    # Once the library is loaded from its path, Triton's launcher finds it by its name alone.
    ctypes.CDLL(str(Path(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1")))
    launch = triton.JITFunction.run

    def run(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        with as_host_memory():
            compiled = launch(kernel, *args, warmup=warmup, **options)
            if not warmup:
                _require_device_memory(kernel, [*args, *options.values()])
                device.check_launch((compiled.name, compiled.hash))
        return compiled

    triton.JITFunction.run = run


def _require_device_memory(kernel: Any, arguments: Sequence[Any]) -> None:
    for argument in arguments:
        if isinstance(argument, tuple):
            _require_device_memory(kernel, argument)
        # A tensor descriptor has its tensor in `base`.
        tensor = argument if isinstance(argument, Tensor) else getattr(argument, "base", None)
        if isinstance(tensor, Tensor) and memory_of(tensor) is not MemoryKind.DEVICE:
            raise StandinError(f"{kernel.__name__} is given a tensor that is on the host")
