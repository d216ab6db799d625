"""The thread pool that runs a program of kernel calls in native code, without the GIL.

The threads share out a call's jobs, and start the next call once all of those are done.

A worker shares its cores with the threads that deliver its tokens, so the OS may deschedule a
thread in the middle of a job. Another thread then computes that job too, and whichever finishes
first writes the results. A step can still wait for a thread that is descheduled while it writes.

A pool that borrows cores (see `core_lending.py`) has a thread for each core of the machine. Thread
0 decides how many may run, and the others stop or start between two jobs.
"""

import platform
import struct
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from model_engine.kernels.cpu.core_lending import CoreLender, TableView, count_threads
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
    pack_struct,
    word_address,
)
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.memory import aligned_floats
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
_RECOUNT_INTERVAL_NS = 100_000  # thread 0 looks for idle cores this often
_PARK_NS = 50_000_000  # a thread that has no core looks this often whether the pool is still in use

# These are from Linux's futex.h and its tables of system calls.
_SYS_FUTEX = 202 if platform.machine() == "x86_64" else 98
_FUTEX_WAIT_PRIVATE = 128
_FUTEX_WAKE_PRIVATE = 129

_sched_yield = types.ExternalFunction("sched_yield", types.int32())


class PoolState(NamedTuple):
    """What a pool's threads share. It outlives the runs, so a thread may read it at any time."""

    cores: TableView
    max_threads: int
    num_threads: IntPtr  # how many threads may run now
    next_recount_ns: IntPtr
    is_busy: IntPtr  # 1 from just before a run until just after it
    open_run: IntPtr  # the number of the run that background threads may join, or 0
    num_active: IntPtr  # how many background threads are in a run, or about to look for one
    is_awake: IntPtr  # for each thread


class ProgramRun(NamedTuple):
    """One run of a program. A background thread may read it only while it is open."""

    number: int
    calls: Annotated[Any, NativeCall]
    num_calls: int
    num_jobs: int
    job_states: StatePtr  # of each call's jobs, end to end
    scratch: FloatPtr
    scratch_floats: int  # for each thread


_RUN_LAYOUT = struct.Struct("q" * len(ProgramRun._fields))
_as_state = make_pointer_cast(PoolState)
_as_run = make_pointer_cast(ProgramRun)


class ThreadPool:
    """The threads that run kernels: the caller of `run` as thread 0, and background threads.

    A background thread stays in native code between runs that follow closely, so that it does not
    take the GIL from a caller that launches kernels one by one.
    """

    def __init__(self, threads: int, lender: CoreLender | None = None) -> None:
        self._max_threads = lender.max_threads if lender else threads
        self._keep_cores = lender.keep_cores if lender else nullcontext
        self._executors = {
            thread: ThreadPoolExecutor(1, "kernels") for thread in range(1, self._max_threads)
        }
        self._lock = threading.Lock()
        self._num_runs = 0
        self._scratch_floats = 0
        self._job_states = np.zeros(0, np.int32)
        self._reserve(scratch_floats=0, num_jobs=0)
        self._is_busy = array("q", [0])
        self._is_awake = array("q", [1] + [0] * (self._max_threads - 1))
        self._counters = array("q", [0, 0])
        self._lending = array("q", [threads, 0])
        state = PoolState(
            max_threads=self._max_threads,
            cores=lender.view if lender else TableView(),
            num_threads=word_address(self._lending, 0),
            next_recount_ns=word_address(self._lending, 1),
            is_busy=word_address(self._is_busy),
            open_run=word_address(self._counters, 0),
            num_active=word_address(self._counters, 1),
            is_awake=word_address(self._is_awake),
        )
        self._state = array("q", pack_struct(state))
        self._run = array("q", [0] * len(ProgramRun._fields))
        self._addresses = word_address(self._state), word_address(self._run)

    def run(self, program: Program) -> None:
        """Runs the program's calls in order, and returns once the last is done."""
        run_thread = _compile_run_thread().ctypes
        scratch_floats = program.scratch_floats + -program.scratch_floats % LANES
        with self._lock, self._keep_cores():
            self._is_busy[0] = 1  # no thread that is awake now will go to sleep
            try:
                if scratch_floats > self._scratch_floats or program.num_jobs > len(
                    self._job_states
                ):
                    self._reserve(scratch_floats, program.num_jobs)
                self._num_runs += 1
                fields = self._num_runs, *program.native_fields, *self._buffers, scratch_floats
                _RUN_LAYOUT.pack_into(self._run, 0, *fields)
                if 0 in self._is_awake:
                    self._wake_threads()
                run_thread(*self._addresses, 0)
            finally:
                self._is_busy[0] = 0

    def _wake_threads(self) -> None:
        for thread, executor in self._executors.items():
            if not self._is_awake[thread]:
                self._is_awake[thread] = 1
                executor.submit(self._serve, thread)

    def _serve(self, thread: int) -> None:
        """Runs a background thread until it sleeps. As a method, it keeps the pool alive."""
        _compile_run_thread().ctypes(*self._addresses, thread)

    def _reserve(self, scratch_floats: int, num_jobs: int) -> None:
        """Grows each thread's scratch memory, and the jobs' states, to at least these sizes."""
        self._scratch_floats = max(self._scratch_floats, scratch_floats)
        self._scratch = aligned_floats(self._max_threads * self._scratch_floats)
        self._job_states = np.zeros(max(len(self._job_states), num_jobs), np.int32)
        self._buffers = self._job_states.ctypes.data, self._scratch.ctypes.data


@cache
def _compile_run_thread() -> Any:
    return compile_cfunc(_run_thread, types.voidptr, types.voidptr, types.int64)


def _run_thread(state_address: Any, run_address: Any, thread: int) -> None:
    """As thread 0, does one run. As another, joins each run until none has come for a while."""
    pool = _as_state(state_address)[0]
    if thread == 0:
        run = _as_run(run_address)[0]
        for job in range(run.num_jobs):
            run.job_states[job] = FREE
        atomic_add(pool.open_run, run.number)
        _do_share(pool, run, thread)
        atomic_add(pool.open_run, -run.number)
        # A thread that lost the race for a job may still be reading memory that the caller could
        # free once this returns.
        while atomic_add(pool.num_active, 0):
            _sched_yield()
        return

    last_run = 0
    deadline = _now_ns() + _IDLE_SPIN_NS
    while _stays_awake(pool, thread, deadline):
        num_threads = atomic_load(pool.num_threads)
        if thread >= num_threads:
            _futex(pool.num_threads, _FUTEX_WAIT_PRIVATE, num_threads, _PARK_NS)
            deadline = _now_ns() + _IDLE_SPIN_NS if atomic_load(pool.is_busy) else 0
            continue
        if atomic_load(pool.open_run) <= last_run:
            _sched_yield()
            continue
        atomic_add(pool.num_active, 1)
        # The run may have closed meanwhile. If it is open now, thread 0 waits for this one.
        open_run = atomic_add(pool.open_run, 0)
        if open_run and _do_share(pool, _as_run(run_address)[0], thread):
            last_run = open_run
        atomic_add(pool.num_active, -1)
        deadline = _now_ns() + _IDLE_SPIN_NS


@jit_helper
def _stays_awake(pool: PoolState, thread: int, deadline: int) -> bool:
    """Returns whether a background thread should go on looking for runs, and publishes that."""
    if _now_ns() >= deadline and not atomic_load(pool.is_busy):
        # A caller sets `is_busy` and then reads `is_awake`. This does the reverse, so that one of
        # the two sees the other.
        compare_and_swap(pool.is_awake + thread, 1, 0)
        if not atomic_add(pool.is_busy, 0):
            return False
        atomic_store(pool.is_awake + thread, 1)
    return True


@jit_helper
def _do_share(pool: PoolState, run: ProgramRun, thread: int) -> bool:
    """Takes part in each call of a run. Returns False if the thread had to give its core back."""
    states = run.job_states
    scratch = run.scratch + thread * run.scratch_floats
    for index in range(run.num_calls):
        if not _run_call(pool, run.calls[index], states, scratch, thread):
            return False
        states = states + run.calls[index].num_jobs
    return True


@jit_helper
def _has_core(pool: PoolState, thread: int) -> bool:
    """Returns whether the thread may take another job. Thread 0 also decides that for the rest."""
    if thread == 0 and pool.cores.row:
        now = _now_ns()
        if now >= pool.next_recount_ns[0]:
            pool.next_recount_ns[0] = now + _RECOUNT_INTERVAL_NS
            before = pool.num_threads[0]
            after = count_threads(pool.cores, pool.max_threads, now)
            atomic_store(pool.num_threads, after)
            if after > before:
                _futex(pool.num_threads, _FUTEX_WAKE_PRIVATE, pool.max_threads, 0)
    return thread == 0 or thread < atomic_load(pool.num_threads)


@jit_helper
def _run_call(
    pool: PoolState, call: NativeCall, states: StatePtr, scratch: FloatPtr, thread: int
) -> bool:
    """Runs any of the call's jobs that are free, and then waits until all of them are done.

    It returns False, and does not wait, as soon as the thread has no core.
    """
    # Each thread starts in its own part of the jobs, so that it reads consecutive weights.
    number = thread * call.num_jobs // max(atomic_load(pool.num_threads), thread + 1)
    previous = -1
    num_jobs_run = 0
    start_ns = _now_ns()
    for _ in range(call.num_jobs):
        if atomic_load(states + number) == FREE and compare_and_swap(states + number, FREE, TAKEN):
            _run_job(call, Job(number, previous, scratch, states + number, WRITING + thread))
            previous = number
            num_jobs_run = num_jobs_run + 1
            if not _has_core(pool, thread):
                return False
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
    return _has_core(pool, thread)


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
def _futex(typing_context: Any, word: Any, operation: Any, value: Any, timeout_ns: Any) -> Any:
    """Sleeps while `word` is `value`, for under a second, or wakes `value` threads that do.

    Linux reads the low 32 bits of `word`. Only a pool that borrows cores calls this.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        *arguments, nanoseconds = values
        timespec = cgutils.pack_array(builder, [cgutils.intp_t(0), nanoseconds])
        timeout = cgutils.alloca_once_value(builder, timespec)
        function_type = ir.FunctionType(cgutils.intp_t, [cgutils.intp_t], var_arg=True)
        syscall = cgutils.get_or_insert_function(builder.module, function_type, "syscall")
        builder.call(syscall, [cgutils.intp_t(_SYS_FUTEX), *arguments, timeout])

    return types.void(word, types.int64, types.int64, types.int64), emit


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
