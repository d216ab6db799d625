"""Lets the CPU ranks on one machine use each other's cores while those are idle.

Each rank has a row in a table in shared memory, which says how many cores it brings and whether it
is busy. Nothing is handed over: every busy rank works out from the table how many threads it may
run, several times a millisecond. So a lender takes its cores back by marking itself busy, and
waits for nobody. The number of threads changes no result.
"""

import mmap
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil

from model_engine.kernels.cpu.jit import IntPtr, jit_helper
from model_engine.kernels.cpu.pointers import atomic_load
from model_engine.kernels.cpu.shared_memory import CORE_TABLE_BYTES, SharedMemory
from model_engine.kernels.interface import CoreShare

# These are the columns of a rank's row, which is one cache line. A free row's pid is 0.
_PID, _MILLICORES, _THREADS, _BUSY_UNTIL_NS = range(4)
_NUM_COLUMNS = 8
# These are the columns of the first row, which is about the whole table.
_NUM_ROWS, _NUM_CORES = range(2)

_FOR_EVER_NS = 1 << 62
# A rank stays busy this long after a step, so that it keeps its cores from one step to the next.
_GRACE_NS = 3_000_000
_SWEEP_INTERVAL_NS = 1_000_000_000


class TableView(NamedTuple):
    """A rank's place in the table, as native code reads it. Row 0 means that it has none."""

    table: IntPtr = 0
    row: int = 0


class CoreLender:
    """One rank's row in the table. A rank that finds the table full neither lends nor borrows."""

    def __init__(self, memory: SharedMemory, threads: int, share: CoreShare) -> None:
        self.max_threads = max(threads, min(share.node_cores, len(os.sched_getaffinity(0))))
        self._memory = memory
        mapping = mmap.mmap(memory.descriptor, CORE_TABLE_BYTES)
        self._table = np.frombuffer(mapping, np.int64).reshape(-1, _NUM_COLUMNS)
        self._row = np.zeros(_NUM_COLUMNS, np.int64)
        self._depth = 0  # of nested `keep_cores`
        self.view = TableView()
        with memory.locked():
            self._sweep()
            self._take_row(threads, share)
            self._sweep()

    @contextmanager
    def keep_cores(self) -> Iterator[None]:
        """Marks this rank as busy. Only one thread at a time may use it, but that may nest it."""
        self._depth += 1
        self._row[_BUSY_UNTIL_NS] = _FOR_EVER_NS
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                now = time.monotonic_ns()
                self._row[_BUSY_UNTIL_NS] = now + _GRACE_NS
                if now > self._next_sweep_ns:
                    with self._memory.locked(wait=False) as has_lock:
                        if has_lock:
                            self._sweep()

    def _take_row(self, threads: int, share: CoreShare) -> None:
        free_rows = 1 + np.flatnonzero(self._table[1:, _PID] == 0)
        if not len(free_rows):
            return
        index = int(free_rows[0])
        self._row = self._table[index]
        self._row[:_BUSY_UNTIL_NS] = os.getpid(), round(1000 * share.cores), threads
        self._table[0, _NUM_ROWS] = max(self._table[0, _NUM_ROWS], index + 1)
        self.view = TableView(self._table.ctypes.data, index)
        weakref.finalize(self, self._row.fill, 0).atexit = False

    def _sweep(self) -> None:
        """Frees the rows of dead ranks, and counts the cores that the others bring."""
        rows = self._table[1 : self._table[0, _NUM_ROWS]]
        for row in rows:
            if row[_PID] and not psutil.pid_exists(int(row[_PID])):
                row.fill(0)
        self._table[0, _NUM_CORES] = round(rows[:, _MILLICORES].sum() / 1000)
        self._next_sweep_ns = time.monotonic_ns() + _SWEEP_INTERVAL_NS


@jit_helper
def count_threads(view: TableView, max_threads: int, now_ns: int) -> int:
    """Returns how many threads a busy rank may run: its own, and an even part of the idle cores."""
    num_idle = min(atomic_load(view.table + _NUM_CORES), max_threads)
    num_busy = 0
    num_busy_after = 0
    for index in range(1, atomic_load(view.table + _NUM_ROWS)):
        row = view.table + index * _NUM_COLUMNS
        if index == view.row or atomic_load(row + _BUSY_UNTIL_NS) > now_ns:
            num_idle -= row[_THREADS]
            num_busy += 1
            num_busy_after += index > view.row
    # If the idle cores do not divide evenly, the first rows get one more.
    borrowed = (max(num_idle, 0) + num_busy_after) // num_busy
    return view.table[view.row * _NUM_COLUMNS + _THREADS] + borrowed
