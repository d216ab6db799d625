"""What the CPU kernels' thread pool does when one of its threads stalls or sleeps."""

import threading
import time
from typing import NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import IntPtr
from model_engine.kernels.cpu.jobs import KernelCall, Program, claim
from model_engine.kernels.cpu.pointers import atomic_add, atomic_load
from model_engine.kernels.cpu.thread_pool import ThreadPool


class StallArgs(NamedTuple):
    started: IntPtr
    written: IntPtr
    awaited: IntPtr


def stall_on_the_first_attempt(args_ptr, job):
    started, written, awaited = args_ptr[0]
    if atomic_add(started, 1) == 0:
        while not atomic_load(awaited):
            pass
    if claim(job):
        atomic_add(written, 1)


def test_a_stalled_job_is_done_by_another_thread_and_written_once():
    """The stalled thread continues only once the call after its own has been written."""
    started = np.array([[0], [1]])
    written = np.zeros((2, 1), np.int64)
    calls = []
    for index in range(2):
        args = StallArgs(
            started=started[index].ctypes.data,
            written=written[index].ctypes.data,
            awaited=written[1].ctypes.data,
        )
        calls.append(KernelCall(stall_on_the_first_attempt, args, num_jobs=1))
    running = threading.Thread(target=ThreadPool(threads=2).run, args=[Program(calls)])
    running.start()
    running.join(timeout=120)
    was_stuck = running.is_alive()
    written[1] += was_stuck  # a thread in native code cannot be interrupted
    running.join()
    assert not was_stuck
    assert started[0] == 2
    assert written.tolist() == [[1], [1]]


def meet_the_other_job(args_ptr, job):
    """Waits until two threads have come, which takes a background thread."""
    started, written, _ = args_ptr[0]
    atomic_add(started, 1)
    while atomic_load(started) < 2:
        pass
    if claim(job):
        atomic_add(written, 1)


def test_a_background_thread_joins_every_run_whether_it_was_spinning_or_asleep():
    pool = ThreadPool(threads=2)
    counters = np.zeros(2, np.int64)
    args = StallArgs(counters.ctypes.data, counters[1:].ctypes.data, awaited=0)
    program = Program([KernelCall(meet_the_other_job, args, num_jobs=2)])

    def run_with_pauses():
        # The pauses are on both sides of the time after which a thread goes to sleep.
        for pause_s in np.linspace(0, 0.004, 60):
            counters[0] = 0
            pool.run(program)
            time.sleep(pause_s)

    running = threading.Thread(target=run_with_pauses)
    running.start()
    running.join(timeout=120)
    was_stuck = running.is_alive()
    while running.is_alive():
        counters[0] = 2
    assert not was_stuck
    assert counters[1] == 2 * 60
