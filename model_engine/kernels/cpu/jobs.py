"""A kernel call is cut into jobs, and a program is a list of kernel calls in the form that native code reads."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
import torch
from numba import types

from model_engine.kernels.cpu.dtypes import STORED_AS
from model_engine.kernels.cpu.jit import FloatPtr, compile_cfunc, jit_helper, struct_type
from model_engine.kernels.cpu.pointers import compare_and_swap

# A job's states. While a thread writes the results, the state is WRITING plus that thread's number.
FREE, TAKEN, TAKEN_TWICE, DONE, WRITING = range(5)

StatePtr = Annotated[Any, types.int32]


class Job(NamedTuple):
    """Two threads may run the same job. It must not write outside `scratch` until it has won `claim`.

    Until then, later jobs may be overwriting the activations that it reads.
    """

    number: int
    previous: int  # the job of this call that last used `scratch`, or -1
    scratch: FloatPtr
    state: StatePtr
    writing: int


@jit_helper
def claim(job: Job) -> bool:
    return compare_and_swap(job.state, TAKEN, job.writing) or compare_and_swap(
        job.state, TAKEN_TWICE, job.writing
    )


class KernelCall(NamedTuple):
    kernel: Callable[[Any, Job], None]  # takes a pointer to `arguments`
    arguments: tuple[Any, ...]  # a NamedTuple
    num_jobs: int
    scratch_floats: int = 0
    stored: torch.dtype | None = None  # what its `StoredPtr` arguments point to


class NativeCall(NamedTuple):
    kernel: int
    arguments: int
    num_jobs: int


class Program:
    """It holds addresses only. Whoever runs it keeps the memory behind them alive."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        packed = [_as_bytes(call.arguments) for call in calls]
        self._arguments = np.frombuffer(b"".join(packed), np.int64)
        address = self._arguments.ctypes.data
        native_calls = []
        for call, arguments in zip(calls, packed, strict=True):
            kernel = compile_kernel(call.kernel, type(call.arguments), call.stored)
            native_calls.append(NativeCall(kernel.address, address, call.num_jobs))
            address += len(arguments)
        self.calls = np.array(native_calls, np.int64)
        self.num_jobs = sum(call.num_jobs for call in calls)
        self.scratch_floats = max(call.scratch_floats for call in calls)


@cache
def compile_kernel(
    kernel: Callable[[Any, Job], None], arguments: type, stored: torch.dtype | None
) -> Any:
    return compile_cfunc(
        kernel,
        types.CPointer(struct_type(arguments, stored and STORED_AS[stored])),
        struct_type(Job),
    )


def _as_bytes(arguments: tuple[Any, ...]) -> bytes:
    if isinstance(arguments[0], tuple):  # a kernel's arguments may begin with another's
        return _as_bytes(arguments[0]) + _layout(type(arguments)).pack(*arguments[1:])
    return _layout(type(arguments)).pack(*arguments)


@cache
def _layout(arguments: type) -> struct.Struct:
    hints = [hint for hint in get_type_hints(arguments).values() if not hasattr(hint, "_fields")]
    return struct.Struct("".join("d" if hint is float else "q" for hint in hints))
