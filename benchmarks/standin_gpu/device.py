"""The stand-in GPU's CUDA streams, events and graphs, and the rules that it enforces.

It raises `StandinError` for:

- a wait for the device, under `torch.cuda.set_sync_debug_mode("error")`;
- a kernel's first load, under `forbid_kernel_loads()`;
- in a graph capture: either of those, an allocation of pinned memory, or a garbage collector that
  is enabled.

Reading a result while a GPU would leave it undefined is not an error, but gives NaN or -1. That
applies to:

- a captured kernel's output, before the graph is replayed;
- a graph's output, after another graph in its pool is replayed;
- a copy to the host, before its stream is waited for.
"""

import ctypes
import gc
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

from torch import Tensor

from benchmarks.standin_gpu.memory import as_host_memory, fill_with_garbage

Work = Callable[[], object]


class StandinError(Exception):
    """A breach of one of the stand-in's rules.

    It is not a RuntimeError, which the engine would take for the device's and might recover from.
    """


class StandinStream:
    """Replaces `torch.cuda.Stream`. Work runs at once, except asynchronous copies to the host."""

    def __init__(self, device: object = None, handle: int | None = None) -> None:
        self._handle = handle
        self.capturing: StandinGraph | None = None
        self.num_copies_issued = 0
        self._copies_to_host: deque[Work] = deque()

    @cached_property
    def cuda_stream(self) -> int:
        return self._handle or new_stream_handle()

    def run(self, work: Work) -> None:
        """Runs `work` now, or adds it to the graph that is being captured."""
        if self.capturing:
            self.capturing.nodes.append(work)
        else:
            work()

    def defer_copy_to_host(self, copy: Work) -> None:
        """Puts off a copy to the host until the stream, or a later event on it, is checked."""
        self._copies_to_host.append(copy)
        self.num_copies_issued += 1

    def finish_copies(self, up_to: int) -> None:
        """Runs deferred copies, in order, until the stream's first `up_to` have been run."""
        with as_host_memory():
            while self.num_copies_issued - len(self._copies_to_host) < up_to:
                self._copies_to_host.popleft()()

    def query(self) -> bool:
        self.finish_copies(self.num_copies_issued)
        return _nccl().standin_unfinished_operations(self.cuda_stream) == 0

    def synchronize(self) -> None:
        wait_for_device("Stream.synchronize")
        while not self.query():
            time.sleep(1e-4)

    def record_event(self, event: "StandinEvent | None" = None) -> "StandinEvent":
        event = event or StandinEvent()
        event.record(self)
        return event

    def wait_stream(self, other: "StandinStream") -> None:
        """Does nothing, because the other stream's work is done already."""

    def wait_event(self, event: "StandinEvent") -> None:
        """Does nothing, because the work before the event is done already."""


class StandinEvent:
    """Replaces `torch.cuda.Event`. A query runs the copies to the host that came before it."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._stream: StandinStream | None = None

    def record(self, stream: StandinStream | None = None) -> None:
        self._stream = stream or current_stream()
        self._num_copies = self._stream.num_copies_issued
        self._time = time.perf_counter()

    def query(self) -> bool:
        if self._stream:
            self._stream.finish_copies(self._num_copies)
        return True

    def synchronize(self) -> None:
        _check_wait_is_allowed("Event.synchronize")
        self.query()

    def elapsed_time(self, end: "StandinEvent") -> float:
        return (end._time - self._time) * 1000


@dataclass
class GraphPool:
    """A memory pool that CUDA graphs share, in which one replay overwrites the last one's."""

    last_replayed: "StandinGraph | None" = None


class StandinGraph:
    """Replaces `torch.cuda.CUDAGraph`. It records work as Python calls, which a replay repeats."""

    def __init__(self) -> None:
        self.nodes: list[Work] = []
        self.allocations: list[Tensor] = []

    def capture_begin(
        self, pool: GraphPool | None = None, capture_error_mode: str = "global"
    ) -> None:
        if current_stream() is _default_stream:
            raise StandinError("a graph cannot be captured on the default stream")
        self._pool = pool or GraphPool()
        current_stream().capturing = self

    def capture_end(self) -> None:
        current_stream().capturing = None

    def replay(self) -> None:
        # Unlike in a real replay, a captured collective calls libnccl again, and the stand-in
        # libnccl requires the thread to have a current device.
        set_device(0)
        with as_host_memory():
            if self._pool.last_replayed:
                for tensor in self._pool.last_replayed.allocations:
                    fill_with_garbage(tensor)
            self._pool.last_replayed = self
            for node in self.nodes:
                node()


class _ThreadState(threading.local):
    """A thread's current stream and sync debug mode."""

    stream: StandinStream | None = None
    forbids_waits = False


@cache
def _nccl() -> ctypes.CDLL:
    """Returns the preloaded stand-in libnccl, which counts each stream's unfinished operations."""
    library = ctypes.CDLL(None)
    library.standin_new_stream.restype = ctypes.c_void_p
    library.standin_unfinished_operations.argtypes = [ctypes.c_void_p]
    return library


def new_stream_handle() -> int:
    return _nccl().standin_new_stream()


_thread = _ThreadState()
_default_stream = StandinStream()
_loaded_kernels: set[Hashable] = set()
_loads_are_forbidden = threading.Event()


def set_device(device: object) -> None:
    _nccl().standin_set_device()


def current_stream(device: object = None) -> StandinStream:
    return _thread.stream or _default_stream


@contextmanager
def use_stream(stream: StandinStream | None) -> Iterator[None]:
    previous = _thread.stream
    _thread.stream = stream or previous
    try:
        yield
    finally:
        _thread.stream = previous


def set_sync_debug_mode(mode: str) -> None:
    """Makes any wait for the device raise, if `mode` is "error".

    Unlike torch's function, it applies to the calling thread alone, and covers events too.
    """
    _thread.forbids_waits = mode == "error"


@contextmanager
def forbid_kernel_loads() -> Iterator[None]:
    """Makes the launch of a kernel that has not run before raise, on any thread."""
    _loads_are_forbidden.set()
    try:
        yield
    finally:
        _loads_are_forbidden.clear()


def forget_kernel_loads() -> None:
    """Marks every kernel as not yet loaded, as in a new process."""
    _loaded_kernels.clear()


def wait_for_device(cause: str) -> None:
    """Waits for all the work on the current stream, or raises if a wait is forbidden now."""
    _check_wait_is_allowed(cause)
    stream = current_stream()
    stream.finish_copies(stream.num_copies_issued)


def check_launch(kernel: Hashable) -> None:
    """Records that a kernel is loaded, or raises if its launch breaks a rule.

    `kernel` tells one binary from another, as far as that can be known without a GPU.
    """
    is_capturing = current_stream().capturing is not None
    if is_capturing and gc.isenabled():
        raise StandinError(
            "the garbage collector could free a graph or an event during this capture"
        )
    if kernel not in _loaded_kernels:
        if is_capturing or _loads_are_forbidden.is_set():
            when = "during a capture" if is_capturing else "after warm-up"
            raise StandinError(f"{kernel} is first loaded {when}")
        _loaded_kernels.add(kernel)


def refuse_in_capture(what: str) -> None:
    if current_stream().capturing:
        raise StandinError(f"{what} during a capture")


def _check_wait_is_allowed(cause: str) -> None:
    refuse_in_capture(f"{cause} waits for the device")
    if _thread.forbids_waits:
        raise StandinError(f"{cause} waits for the device")
