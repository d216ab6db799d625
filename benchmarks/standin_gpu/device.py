"""The stand-in's streams, events and graphs, and the rules that it holds code to.

It raises `StandinError` for:

- a wait for the device, under `torch.cuda.set_sync_debug_mode("error")`;
- a kernel's first load, under `forbid_kernel_loads()`;
- in a graph capture: either of those, an allocation of pinned memory, or a garbage collector that is enabled.

A result that is read too early is not an error, but it is spoilt: that of a captured kernel before the graph is
replayed, that of a graph after another in its pool is replayed, and a copy to the host before its stream is waited for.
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

from benchmarks.standin_gpu.memory import as_host_memory, spoil

Work = Callable[[], object]


class StandinError(Exception):
    """A rule was broken. Not a RuntimeError, which the engine would take for the device's and might recover from."""


class Stream:
    def __init__(self, device: object = None, handle: int | None = None) -> None:
        self._handle = handle
        self.capturing: CUDAGraph | None = None
        self.num_copies_issued = 0
        self._copies_to_host: deque[Work] = deque()

    @cached_property
    def cuda_stream(self) -> int:
        return self._handle or new_stream_handle()

    def run(self, work: Work) -> None:
        if self.capturing:
            self.capturing.nodes.append(work)
        else:
            work()

    def copy_when_waited_for(self, copy: Work) -> None:
        self._copies_to_host.append(copy)
        self.num_copies_issued += 1

    def finish_copies(self, up_to: int) -> None:
        with as_host_memory():
            while self.num_copies_issued - len(self._copies_to_host) < up_to:
                self._copies_to_host.popleft()()

    def query(self) -> bool:
        self.finish_copies(self.num_copies_issued)
        return _nccl().standin_unfinished_operations(self.cuda_stream) == 0

    def synchronize(self) -> None:
        note_wait("Stream.synchronize")
        while not self.query():
            time.sleep(1e-4)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_stream(self, other: "Stream") -> None:
        """The other's work is done already."""

    def wait_event(self, event: "Event") -> None:
        """Its work is done already."""


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._stream: Stream | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or current_stream()
        self._num_copies = self._stream.num_copies_issued
        self._time = time.perf_counter()

    def query(self) -> bool:
        if self._stream:
            self._stream.finish_copies(self._num_copies)
        return True

    def synchronize(self) -> None:
        _refuse_wait("Event.synchronize")
        self.query()

    def elapsed_time(self, end: "Event") -> float:
        return (end._time - self._time) * 1000


@dataclass
class GraphPool:
    last_replayed: "CUDAGraph | None" = None


class CUDAGraph:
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
        # a captured collective calls the stand-in libnccl again, which a real replay would not
        set_device(0)
        with as_host_memory():
            if self._pool.last_replayed:
                for tensor in self._pool.last_replayed.allocations:
                    spoil(tensor)
            self._pool.last_replayed = self
            for node in self.nodes:
                node()


class _ThreadState(threading.local):
    stream: Stream | None = None
    forbids_waits = False


@cache
def _nccl() -> ctypes.CDLL:
    """The stand-in libnccl, which is preloaded. It keeps count of each stream's unfinished sends and receives."""
    library = ctypes.CDLL(None)
    library.standin_new_stream.restype = ctypes.c_void_p
    library.standin_unfinished_operations.argtypes = [ctypes.c_void_p]
    return library


def new_stream_handle() -> int:
    return _nccl().standin_new_stream()


_thread = _ThreadState()
_default_stream = Stream()
_loaded_kernels: set[Hashable] = set()
_loads_are_forbidden = threading.Event()


def set_device(device: object) -> None:
    _nccl().standin_set_device()


def current_stream(device: object = None) -> Stream:
    return _thread.stream or _default_stream


@contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    before = _thread.stream
    _thread.stream = stream or before
    try:
        yield
    finally:
        _thread.stream = before


def set_sync_debug_mode(mode: str) -> None:
    """Unlike torch's, it holds for the calling thread alone, and covers a wait for an event too."""
    _thread.forbids_waits = mode == "error"


@contextmanager
def forbid_kernel_loads() -> Iterator[None]:
    _loads_are_forbidden.set()
    try:
        yield
    finally:
        _loads_are_forbidden.clear()


def forget_kernel_loads() -> None:
    """As if in a new process."""
    _loaded_kernels.clear()


def note_wait(cause: str) -> None:
    """The host waits for all the work on the current stream."""
    _refuse_wait(cause)
    stream = current_stream()
    stream.finish_copies(stream.num_copies_issued)


def note_launch(kernel: Hashable) -> None:
    """Checks and records a launch.

    `kernel` tells one binary from another, as far as that can be known without a card.
    """
    is_capturing = current_stream().capturing is not None
    if is_capturing and gc.isenabled():
        raise StandinError(
            "the garbage collector could free a graph or an event during this capture"
        )
    if kernel not in _loaded_kernels:
        if is_capturing or _loads_are_forbidden.is_set():
            raise StandinError(
                f"{kernel} is first loaded {'during a capture' if is_capturing else 'after warm-up'}"
            )
        _loaded_kernels.add(kernel)


def refuse_in_capture(what: str) -> None:
    if current_stream().capturing:
        raise StandinError(f"{what} during a capture")


def _refuse_wait(cause: str) -> None:
    refuse_in_capture(f"{cause} waits for the device")
    if _thread.forbids_waits:
        raise StandinError(f"{cause} waits for the device")
