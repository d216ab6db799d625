"""Kernel calls, the jobs that they are split into, and programs of several calls.

A *job* is one thread's unit of work, like a thread block of a CUDA launch. A kernel is a function
`kernel(args_ptr, job)` that computes one job. A *program* is a list of kernel calls, in the form
that the thread pool's native code reads.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from numba import types

from model_engine.kernels.cpu.dtypes import STORED_AS
from model_engine.kernels.cpu.jit import FloatPtr, compile_cfunc, jit_helper, struct_type
from model_engine.kernels.cpu.pointers import compare_and_swap

# These are a job's states. TAKEN_TWICE means that a second thread is computing it too, because the
# first was slow. While a thread writes the results, the state is WRITING plus that thread's index.
FREE, TAKEN, TAKEN_TWICE, DONE, WRITING = range(5)

StatePtr = Annotated[Any, types.int32]


class Job(NamedTuple):
    """What a kernel is told about the job that it is to compute.

    Two threads may run the same job, so a kernel must not write outside `scratch` until `claim` has
    returned True. Until then, later jobs may be overwriting the activations that it reads.
    """

    number: int  # the job's index within its call
    previous: int  # the job of this call that last used `scratch`, or -1
    scratch: FloatPtr  # the thread's own working memory
    state: StatePtr
    writing_state: int  # WRITING plus the thread's index


@jit_helper
def claim(job: Job) -> bool:
    """Tries to take the sole right to write the job's results, and returns whether it did.

    Every job must call this, even one with nothing to write, or it never counts as done.
    """
    state = job.state
    writing = job.writing_state
    return compare_and_swap(state, TAKEN, writing) or compare_and_swap(state, TAKEN_TWICE, writing)


class KernelCall(NamedTuple):
    """One launch of a kernel: its arguments, and how many jobs it is split into."""

    kernel: Callable[[Any, Job], None]  # takes a pointer to `args`
    args: tuple[Any, ...]  # one of the `...Args` NamedTuples
    num_jobs: int
    scratch_floats: int = 0  # the size of the scratch memory that one job needs
    stored_dtype: torch.dtype | None = None  # what the `StoredPtr` fields of `args` point to


class NativeCall(NamedTuple):
    """A `KernelCall` as native code reads it, with the addresses of its code and arguments."""

    kernel: int
    args: int
    num_jobs: int


class Program:
    """A list of kernel calls, compiled and packed for `ThreadPool.run`.

    It holds only the addresses of tensors. Whoever runs it must keep their memory alive.
    """

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        # These are arrays of 8-byte words. NumPy's would take several times as long to make.
        self.args = array("q")  # all the calls', end to end
        starts = []
        for call in calls:
            starts.append(len(self.args))
            self.args.frombytes(pack_struct(call.args))
        self._calls = array("q")
        self.num_jobs = 0
        self.scratch_floats = 0
        for call, start in zip(calls, starts, strict=True):
            kernel = compile_kernel(call.kernel, type(call.args), call.stored_dtype)
            self._calls.extend(
                NativeCall(kernel.address, word_address(self.args, start), call.num_jobs)
            )
            self.num_jobs += call.num_jobs
            self.scratch_floats = max(self.scratch_floats, call.scratch_floats)
        self.native_fields = word_address(self._calls), len(calls), self.num_jobs


def word_address(words: "array[int]", index: int = 0) -> int:
    return words.buffer_info()[0] + index * words.itemsize


@cache
def compile_kernel(
    kernel: Callable[[Any, Job], None], args_class: type, stored_dtype: torch.dtype | None
) -> Any:
    """Returns the kernel as a C function, specialised for one dtype of weights or KV."""
    args_type = struct_type(args_class, stored_dtype and STORED_AS[stored_dtype])
    return compile_cfunc(kernel, types.CPointer(args_type), struct_type(Job))


def pack_struct(args: tuple[Any, ...]) -> bytes:
    """Returns a NamedTuple as a C struct. Its first field may be another NamedTuple."""
    if isinstance(args[0], tuple):
        return pack_struct(args[0]) + _struct_layout(type(args)).pack(*args[1:])
    return _struct_layout(type(args)).pack(*args)


@cache
def _struct_layout(args_class: type) -> struct.Struct:
    """Returns the layout of the class's fields, leaving out any nested NamedTuple."""
    hints = [hint for hint in get_type_hints(args_class).values() if not hasattr(hint, "_fields")]
    return struct.Struct("".join("d" if hint is float else "q" for hint in hints))
