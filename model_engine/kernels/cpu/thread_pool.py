"""Threads that run a whole program in native code, taking its jobs from one list.

A worker shares its cores with the threads that deliver its tokens. So when a thread loses its core in the middle of a
job, another one computes that job too, and whichever finishes first writes the results. A step can still wait
for a thread that loses its core while it writes.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, compile_cfunc, jit_helper
from model_engine.kernels.cpu.jobs import (
    DONE,
    FREE,
    TAKEN,
    TAKEN_TWICE,
    WRITING,
    Job,
    NativeCall,
    Program,
    StatePtr,
)
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.memory import aligned_floats
from model_engine.kernels.cpu.operands import ceil_div
from model_engine.kernels.cpu.pointers import (
    INT32,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    emit_call,
    make_pointer_cast,
)

# with another thread's job, on top of twice the time that one's own jobs took each
_PATIENCE_NS = 20_000
# for the next run. A sleeping helper is slow to wake, and may wake on the caller's core.
_LINGER_NS = 2_000_000

_yield_core = types.ExternalFunction("sched_yield", types.int32())


class ProgramRun(NamedTuple):
    calls: Annotated[Any, NativeCall]
    num_calls: int
    num_threads: int
    states: StatePtr  # of each call's jobs, end to end
    helpers_inside: StatePtr
    latest_run: IntPtr
    number: int
    scratch: FloatPtr
    scratch_floats: int  # for each thread


_as_run = make_pointer_cast(ProgramRun)


class ThreadPool:
    """The thread that calls `run`, and its helpers."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1), "kernels")
        self._scratch = aligned_floats(0)
        self._latest_run = np.zeros(1, np.int64)
        self._lock = threading.Lock()

    def run(self, program: Program) -> None:
        work = _compile_run_program().ctypes
        scratch_floats = ceil_div(program.scratch_floats, LANES) * LANES
        with self._lock:
            if len(self._scratch) < self._threads * scratch_floats:
                self._scratch = aligned_floats(self._threads * scratch_floats)
            counters = np.zeros(1 + program.num_jobs, np.int32)
            first_counter = counters.ctypes.data
            fields = ProgramRun(
                calls=program.calls.ctypes.data,
                num_calls=len(program.calls),
                num_threads=self._threads,
                states=first_counter + counters.itemsize,
                helpers_inside=first_counter,
                latest_run=self._latest_run.ctypes.data,
                number=self._latest_run[0] + 1,
                scratch=self._scratch.ctypes.data,
                scratch_floats=scratch_floats,
            )
            run = np.array(fields, np.int64)

            def take_part(
                thread: int, kept_alive: Any = (program, counters, self._latest_run)
            ) -> None:
                """A helper that wakes after the run has ended still reads the jobs' states."""
                work(run.ctypes.data, thread)

            for thread in range(1, self._threads):
                self._helpers.submit(take_part, thread)
            take_part(0)


@cache
def _compile_run_program() -> Any:
    return compile_cfunc(_run_program, types.voidptr, types.int64)


def _run_program(address: Any, thread: int) -> None:
    run = _as_run(address)[0]
    if thread == 0:
        atomic_store(run.latest_run, run.number)
    else:
        atomic_add(run.helpers_inside, 1)
    states = run.states
    scratch = run.scratch + thread * run.scratch_floats
    for index in range(run.num_calls):
        _finish_call(run.calls[index], states, scratch, thread, run.num_threads)
        states = states + run.calls[index].num_jobs
    if thread == 0:
        # one that lost a race still reads memory that the caller may now free
        while atomic_load(run.helpers_inside):
            _yield_core()
    else:
        atomic_add(run.helpers_inside, -1)
        deadline = _now_ns() + _LINGER_NS
        while atomic_load(run.latest_run) <= run.number and _now_ns() < deadline:
            _yield_core()


@jit_helper
def _finish_call(
    call: NativeCall, states: StatePtr, scratch: FloatPtr, thread: int, num_threads: int
) -> None:
    # Each thread starts in its own part of the jobs, so that it reads consecutive weights.
    number = thread * call.num_jobs // num_threads
    previous = -1
    jobs_run = 0
    began = _now_ns()
    for _ in range(call.num_jobs):
        if atomic_load(states + number) == FREE and compare_and_swap(states + number, FREE, TAKEN):
            _run_job(call, Job(number, previous, scratch, states + number, WRITING + thread))
            previous = number
            jobs_run = jobs_run + 1
        number = number + 1 if number + 1 < call.num_jobs else 0

    ended = _now_ns()
    deadline = ended + _PATIENCE_NS + 2 * (ended - began) // max(jobs_run, 1)
    for number in range(call.num_jobs):
        while atomic_load(states + number) != DONE:
            if _now_ns() < deadline:
                continue
            if compare_and_swap(states + number, TAKEN, TAKEN_TWICE):
                _run_job(call, Job(number, -1, scratch, states + number, WRITING + thread))
            else:
                _yield_core()


@jit_helper
def _run_job(call: NativeCall, job: Job) -> None:
    _call_kernel(call.kernel, call.arguments, job)
    if atomic_load(job.state) == job.writing:
        atomic_store(job.state, DONE)


@intrinsic
def _call_kernel(typing_context: Any, kernel: Any, arguments: Any, job: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        kernel_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, values[2].type])
        function = builder.inttoptr(values[0], kernel_type.as_pointer())
        builder.call(function, [builder.inttoptr(values[1], cgutils.voidptr_t), values[2]])

    return types.void(kernel, arguments, job), emit


@intrinsic
def _now_ns(typing_context: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]
    ) -> ir.Value:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(cgutils.intp_t, 2))
        emit_call(builder, "clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, seconds.type(10**9)), nanoseconds)

    return types.int64(), emit
