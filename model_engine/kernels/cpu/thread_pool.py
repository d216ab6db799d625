"""The thread pool that runs a program of kernel calls in native code, without the GIL.

The threads share out a call's jobs, and start the next call once all of those are done.

A worker shares its cores with the threads that deliver its tokens, so the OS may deschedule a
thread in the middle of a job. Another thread then computes that job too, and whichever finishes
first writes the results. A step can still wait for a thread that is descheduled while it writes.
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

# A thread waits this long for another thread's job before it computes the job too, on top of twice
# the mean time of its own jobs.
_STRAGGLER_WAIT_NS = 20_000
# A background thread spins this long for the next run. One that sleeps is slow to wake, and may
# wake on the caller's core.
_IDLE_SPIN_NS = 2_000_000

_sched_yield = types.ExternalFunction("sched_yield", types.int32())


class ProgramRun(NamedTuple):
    """The state that all threads share during one run of a program."""

    calls: Annotated[Any, NativeCall]
    num_calls: int
    num_threads: int
    job_states: StatePtr  # of each call's jobs, end to end
    num_active: StatePtr  # how many background threads are working on this run
    latest_run_id: IntPtr  # the pool's counter, which tells a spinning thread of the next run
    run_id: int
    scratch: FloatPtr
    scratch_floats: int  # for each thread


_as_run = make_pointer_cast(ProgramRun)


class ThreadPool:
    """The threads that run kernels: the caller of `run` as thread 0, and background threads."""

    def __init__(self, threads: int) -> None:
        self._num_threads = threads
        self._executor = ThreadPoolExecutor(max(threads - 1, 1), "kernels")
        self._scratch = aligned_floats(0)
        self._latest_run_id = np.zeros(1, np.int64)
        self._lock = threading.Lock()

    def run(self, program: Program) -> None:
        """Runs the program's calls in order, and returns once the last is done."""
        run_program = _compile_run_program().ctypes
        scratch_floats = ceil_div(program.scratch_floats, LANES) * LANES
        with self._lock:
            if len(self._scratch) < self._num_threads * scratch_floats:
                self._scratch = aligned_floats(self._num_threads * scratch_floats)
            counters = np.zeros(1 + program.num_jobs, np.int32)
            first_counter = counters.ctypes.data
            fields = ProgramRun(
                calls=program.calls.ctypes.data,
                num_calls=len(program.calls),
                num_threads=self._num_threads,
                job_states=first_counter + counters.itemsize,
                num_active=first_counter,
                latest_run_id=self._latest_run_id.ctypes.data,
                run_id=self._latest_run_id[0] + 1,
                scratch=self._scratch.ctypes.data,
                scratch_floats=scratch_floats,
            )
            run = np.array(fields, np.int64)

            # A background thread that wakes after the run has ended still reads `keep_alive`.
            def run_thread(
                thread: int, keep_alive: Any = (program, counters, self._latest_run_id)
            ) -> None:
                run_program(run.ctypes.data, thread)

            for thread in range(1, self._num_threads):
                self._executor.submit(run_thread, thread)
            run_thread(0)


@cache
def _compile_run_program() -> Any:
    return compile_cfunc(_run_program, types.voidptr, types.int64)


def _run_program(address: Any, thread: int) -> None:
    """Does one thread's share of the `ProgramRun` at `address`."""
    run = _as_run(address)[0]
    if thread == 0:
        atomic_store(run.latest_run_id, run.run_id)
    else:
        atomic_add(run.num_active, 1)
    states = run.job_states
    scratch = run.scratch + thread * run.scratch_floats
    for index in range(run.num_calls):
        _run_call(run.calls[index], states, scratch, thread, run.num_threads)
        states = states + run.calls[index].num_jobs
    if thread == 0:
        # A thread that lost the race for a job may still be reading memory that the caller could
        # free once this returns.
        while atomic_load(run.num_active):
            _sched_yield()
    else:
        atomic_add(run.num_active, -1)
        deadline = _now_ns() + _IDLE_SPIN_NS
        while atomic_load(run.latest_run_id) <= run.run_id and _now_ns() < deadline:
            _sched_yield()


@jit_helper
def _run_call(
    call: NativeCall, states: StatePtr, scratch: FloatPtr, thread: int, num_threads: int
) -> None:
    """Runs any of the call's jobs that are free, and then waits until all of them are done."""
    # Each thread starts in its own part of the jobs, so that it reads consecutive weights.
    number = thread * call.num_jobs // num_threads
    previous = -1
    num_jobs_run = 0
    start_ns = _now_ns()
    for _ in range(call.num_jobs):
        if atomic_load(states + number) == FREE and compare_and_swap(states + number, FREE, TAKEN):
            _run_job(call, Job(number, previous, scratch, states + number, WRITING + thread))
            previous = number
            num_jobs_run = num_jobs_run + 1
        number = number + 1 if number + 1 < call.num_jobs else 0

    # Past the deadline, this thread also computes any job that another has not finished.
    end_ns = _now_ns()
    deadline = end_ns + _STRAGGLER_WAIT_NS + 2 * (end_ns - start_ns) // max(num_jobs_run, 1)
    for number in range(call.num_jobs):
        while atomic_load(states + number) != DONE:
            if _now_ns() < deadline:
                continue
            if compare_and_swap(states + number, TAKEN, TAKEN_TWICE):
                _run_job(call, Job(number, -1, scratch, states + number, WRITING + thread))
            else:
                _sched_yield()


@jit_helper
def _run_job(call: NativeCall, job: Job) -> None:
    """Runs the kernel, and marks the job as done if this thread won its claim."""
    _call_kernel(call.kernel, call.args, job)
    if atomic_load(job.state) == job.writing_state:
        atomic_store(job.state, DONE)


@intrinsic
def _call_kernel(typing_context: Any, kernel: Any, args: Any, job: Any) -> Any:
    """Calls the compiled kernel at the address `kernel`, with the arguments at `args`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        kernel_address, args_address, job_value = values
        kernel_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, job_value.type])
        function = builder.inttoptr(kernel_address, kernel_type.as_pointer())
        builder.call(function, [builder.inttoptr(args_address, cgutils.voidptr_t), job_value])

    return types.void(kernel, args, job), emit


@intrinsic
def _now_ns(typing_context: Any) -> Any:
    """Returns the monotonic clock's time."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]
    ) -> ir.Value:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(cgutils.intp_t, 2))
        emit_call(builder, "clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, seconds.type(10**9)), nanoseconds)

    return types.int64(), emit
