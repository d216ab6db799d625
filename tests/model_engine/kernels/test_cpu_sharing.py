"""What the CPU ranks on one machine share: packed weights, and idle cores."""

import os
import subprocess
import sys
import threading
import time
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from model_engine.kernels.cpu import core_lending
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.cpu.core_lending import CoreLender
from model_engine.kernels.cpu.jit import IntPtr
from model_engine.kernels.cpu.jobs import WRITING, KernelCall, Program, claim
from model_engine.kernels.cpu.pointers import atomic_add, atomic_load
from model_engine.kernels.cpu.shared_memory import CAN_SHARE_MEMORY, MemoryHandle, SharedMemory
from model_engine.kernels.cpu.shared_weights import SharedWeights
from model_engine.kernels.cpu.thread_pool import ThreadPool
from model_engine.kernels.interface import CoreShare
from tests.support.kernel_checks import assert_same_bits, randn

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_SHARE_MEMORY, reason="needs Linux")]


def join_memories(count):
    memories = [SharedMemory("cluster") for _ in range(count)]
    for memory in memories:
        memory.join([], [other.handle for other in memories])
    return memories


def size_of(memory):
    return os.fstat(memory.descriptor).st_size


def test_a_weight_is_stored_once_and_computes_as_a_private_one_does():
    memories = join_memories(2)
    weight = randn(torch.float32, 70, 96)
    x = randn(torch.float32, 3, 96, seed=1)
    private = CpuKernels(torch.float32, 1)
    expected = private.linear(x, private.pack(weight))
    sizes = []
    for memory in memories:
        kernels = CpuKernels(torch.float32, 1, shared_memory=memory)
        assert_same_bits(kernels.linear(x, kernels.pack(weight)), expected, "shared")
        sizes.append(size_of(memories[0]))
    assert sizes[0] == sizes[1] > size_of(SharedMemory("empty"))


def test_weights_with_the_same_checksum_are_kept_apart(monkeypatch):
    monkeypatch.setattr(zlib, "crc32", lambda data: 1)
    first, second = map(SharedWeights, join_memories(2))
    variants = torch.eye(128, dtype=torch.uint8)
    stored = [first.store(variant) for variant in variants[:64]]
    stored += [second.store(variant) for variant in variants[64:]]
    assert torch.equal(torch.stack(stored), variants)


def test_weights_across_mappings_outlive_their_store_and_their_first_rank():
    first, second = join_memories(2)
    weights = [randn(torch.float32, size, seed=size) for size in (16, 1 << 19, 3 << 19, 32)]
    with mock.patch("model_engine.kernels.cpu.shared_weights._WINDOW_BYTES", 1 << 20):
        stored = list(map(SharedWeights(first).store, weights))
        size = size_of(first)
        del first
        third = SharedMemory("cluster")
        third.join([second.handle], [third.handle])
        stored += map(SharedWeights(third).store, reversed(weights))
    assert size_of(third) == size
    del second, third
    for actual, expected in zip(stored, weights + weights[::-1], strict=True):
        assert torch.equal(actual, expected)
        assert actual.data_ptr() % 64 == 0


def test_a_later_rank_leaves_no_weight_in_the_memory_of_those_that_serve():
    serving, later = SharedMemory("cluster"), SharedMemory("cluster")
    SharedWeights(serving).store(torch.ones(16))
    size = size_of(serving)
    later.join([serving.handle], [later.handle])
    assert torch.equal(SharedWeights(later).store(torch.zeros(16)), torch.zeros(16))
    assert size_of(serving) == size_of(later) == size


def test_only_the_memory_of_the_same_cluster_is_joined(tmp_path):
    other_cluster = SharedMemory("other")
    SharedWeights(other_cluster).store(torch.ones(16))
    memory = SharedMemory("cluster")
    size = size_of(memory)
    with (tmp_path / "file").open("w") as file:
        not_memory = MemoryHandle(os.getpid(), file.fileno())
        memory.join([MemoryHandle(os.getpid(), 99999), not_memory, other_cluster.handle], [])
    assert size_of(memory) == size


class ProbeArgs(NamedTuple):
    jobs_by_thread: IntPtr
    is_over: IntPtr


def count_jobs(args_ptr, job):
    """Takes a fraction of a millisecond, or no time once the test is over."""
    jobs_by_thread, is_over = args_ptr[0]
    atomic_add(jobs_by_thread + (job.writing_state - WRITING), 1)
    for _ in range(200_000):
        if atomic_load(is_over):
            break
    claim(job)


class BusyPool:
    """A pool that is in one long run, until the end of its `with` block."""

    def __init__(self, lender):
        self.pool = ThreadPool(1, lender)
        self._counts = np.zeros(lender.max_threads + 1, np.int64)
        args = ProbeArgs(self._counts.ctypes.data, self._counts[-1:].ctypes.data)
        program = Program([KernelCall(count_jobs, args, num_jobs=2_000_000)])
        self._running = threading.Thread(target=self.pool.run, args=[program])

    def __enter__(self):
        self._running.start()
        return self

    def __exit__(self, *error):
        self._counts[-1] = 1
        self._running.join()

    def wait_for_threads(self, count):
        """Waits until exactly the first `count` threads take jobs, for 300 jobs of thread 0."""
        deadline = time.monotonic() + 60
        while True:
            before = self._counts[:-1].copy()
            while self._counts[0] < before[0] + 300 and time.monotonic() < deadline:
                time.sleep(0.005)
            working = np.flatnonzero(self._counts[:-1] > before).tolist()
            if working == list(range(count)):
                return
            assert time.monotonic() < deadline, working


def make_lenders(memories, node_cores):
    with mock.patch.object(os, "sched_getaffinity", return_value=set(range(8))):
        return [CoreLender(memory, 1, CoreShare(1, node_cores)) for memory in memories]


def test_cores_are_borrowed_and_taken_back_in_the_middle_of_a_run():
    borrower, second, third = make_lenders(join_memories(3), node_cores=8)
    with BusyPool(borrower) as busy:
        busy.wait_for_threads(3)  # the other five cores are not the cluster's
        with second.keep_cores():
            busy.wait_for_threads(2)
            with third.keep_cores():
                busy.wait_for_threads(1)
        busy.wait_for_threads(3)


def test_two_busy_ranks_do_not_borrow_the_same_core():
    first, second, _idle = make_lenders(join_memories(3), node_cores=3)
    with BusyPool(first) as one, BusyPool(second) as other:
        other.wait_for_threads(1)
        one.wait_for_threads(2)
        other.wait_for_threads(1)


def test_ranks_that_overfill_a_machine_borrow_only_its_cores():
    first, second, *_idle = make_lenders(join_memories(4), node_cores=2)
    with BusyPool(first) as busy, second.keep_cores():
        busy.wait_for_threads(1)


def test_a_rank_that_died_while_busy_keeps_no_core_from_its_replacement():
    memories = join_memories(3)
    [borrower] = make_lenders(memories[:1], node_cores=2)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        with mock.patch.object(core_lending.os, "getpid", return_value=process.pid):
            [doomed] = make_lenders(memories[1:2], node_cores=2)
        with BusyPool(borrower) as busy:
            still_busy = doomed.keep_cores()
            still_busy.__enter__()
            busy.wait_for_threads(1)
            process.communicate(b"\n")
            _replacement = make_lenders(memories[2:], node_cores=2)
            busy.wait_for_threads(2)
