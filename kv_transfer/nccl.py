"""The GPU transport: NCCL through cupy, with the deadlines and the safe abort that both lack.

`NcclChannel.send` and `receive` are where KV reaches ncclSend and ncclRecv. The order of operations
and locks in this file keeps these rules:

- Only one thread at a time launches on a device (`_Launcher`). The one exception is a channel's
  first launch, if its peer is late (`_launch_first`).
- Only one call at a time is made on a communicator, and none after its abort (`_exclusive_call`).
- A wait for the device is a poll against a deadline, and any failure aborts the channel.
- A communicator is aborted and never destroyed, because destroying it can wait for a dead peer.

This file has run only against the stand-in library in benchmarks/standin_gpu, never on a real GPU.
"""

import ctypes
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from kv_transfer.nccl_config import build_link_config
from kv_transfer.nccl_group import NcclGroup
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, TransportError

logger = logging.getLogger(__name__)

ABORT_TIMEOUT_S = 30.0
_MIN_POLL_INTERVAL_S = 50e-6
_MAX_POLL_INTERVAL_S = 2e-3


def unavailable_reason() -> str | None:
    """Returns why NCCL cannot be used in this process, or None if it can."""
    try:
        _load_binding()
    except TransportError as error:
        return str(error)
    return None if torch.cuda.is_available() else "torch sees no CUDA device"


def share_gpu_with_peers(rank_name: str) -> None:
    """Lets two ranks use one GPU, through sockets. Call it before any use of NCCL.

    NCCL refuses two ranks on the same GPU of the same host, so each process poses as a host of its
    own.
    """
    os.environ.update(NCCL_HOSTID=f"{rank_name}@{socket.gethostname()}", NCCL_NET="Socket")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _load_binding() -> Any:
    """Imports and returns cupy's NCCL module, or raises TransportError."""
    # torch is imported by now, so cupy binds to the libnccl that torch brought.
    try:
        from cupy.cuda import nccl
    except Exception as error:  # A cupy built for another CUDA fails with more than ImportError.
        raise TransportError(
            f"cupy cannot be imported (install the cuda12 or cuda13 extra): {error}"
        ) from error
    if not nccl.available:
        raise TransportError("cupy cannot load libnccl.so.2")
    return nccl


class ChannelStream(Protocol):
    """A CUDA stream, as far as a channel needs one. Tests implement it without a GPU."""

    handle: int  # the cudaStream_t

    def current(self) -> AbstractContextManager[object]:
        """Makes this stream and its device the calling thread's current ones."""

    def is_idle(self) -> bool:
        """Says whether all the work on the stream has ended. It does not wait."""


class CudaStream:
    """The ChannelStream on a GPU: a non-blocking stream from outside torch's pool."""

    def __init__(self, device: torch.device) -> None:
        from cupy.cuda import runtime

        self._device_index = device.index or 0
        torch.cuda.set_device(self._device_index)
        # torch reuses its own streams from a pool of 32, so two channels could end up sharing one.
        # This stream is never destroyed, because torch's allocators may still refer to it.
        self.handle: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._stream = torch.cuda.ExternalStream(self.handle, self._device_index)

    def current(self) -> AbstractContextManager[object]:
        torch.cuda.set_device(self._device_index)
        return torch.cuda.stream(self._stream)

    def is_idle(self) -> bool:
        return self._stream.query()


def _current_stream_handle(device: torch.device) -> int:
    torch.cuda.set_device(device.index or 0)
    return torch.cuda.current_stream().cuda_stream


class _Launcher:
    """The one thread that launches a device's sends and receives, and the device's launch lock.

    NCCL forbids launching from several threads at once. The lock cannot give every GPU the same
    order of launches, since links and steps are not synchronised with each other. Instead, kernels
    of different communicators must be able to run side by side: each has its own stream, and a
    link's kernel takes few SMs. If they still block each other, as behind a device-wide sync, a
    link's deadline ends the wait. So neither a deadline nor an abort may need the launch lock.
    """

    _by_device_index: ClassVar[dict[int, "_Launcher"]] = {}
    _creation_lock = threading.Lock()

    @classmethod
    def for_device(cls, device: torch.device) -> "_Launcher":
        """Returns the process's one launcher for a device, and starts it at the first call."""
        index = device.index or 0
        with cls._creation_lock:
            if index not in cls._by_device_index:
                cls._by_device_index[index] = cls()
            return cls._by_device_index[index]

    def __init__(self) -> None:
        self.launch_lock = threading.Lock()  # The engine's thread takes it too, for a collective.
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        # This is not an executor, because the interpreter would wait for an executor's thread at
        # exit.
        threading.Thread(target=self._run, name="nccl-launcher", daemon=True).start()

    def submit(self, launch: Callable[[], None]) -> Future[None]:
        """Queues a launch. The future ends when it is issued, not when the device has finished."""
        launched: Future[None] = Future()
        self._queue.put((launch, launched))
        return launched

    @contextmanager
    def paused(self, max_pause_s: float, timeout_s: float) -> Iterator[None]:
        """Keeps other launches out while the caller makes its own, for at most `max_pause_s`.

        It queues a wait in place of a launch, and the launcher's thread holds the launch lock
        during that wait.
        """
        has_paused = threading.Event()
        may_resume = threading.Event()

        def pause() -> None:
            has_paused.set()
            may_resume.wait(max_pause_s)

        self.submit(pause)
        try:
            if not has_paused.wait(timeout_s):
                raise TransportError(f"the launch timed out after {timeout_s:g} s")
            yield
        finally:
            may_resume.set()

    def _run(self) -> None:
        while True:
            launch, launched = self._queue.get()
            try:
                with self.launch_lock:
                    launch()
                launched.set_result(None)
            except Exception as error:
                launched.set_exception(error)


@dataclass(frozen=True)
class _ChannelLimits:
    """The settings that a transport hands to its channels. NcclTransport describes them."""

    first_launch_pause_s: float
    abort_timeout_s: float
    on_stuck: Callable[[], None]


def _end_process() -> None:
    logger.critical("An NCCL abort is stuck and may hold the GPU for ever, so this process ends")
    os._exit(1)


class NcclTransport:
    """The Transport for one GPU. An address is an NCCL unique ID.

    A channel's first launch holds up all other launches for at most `first_launch_pause_s`.
    `on_stuck` is called, on a thread of its own, when an abort has not ended after
    `abort_timeout_s`. Tests replace `new_stream` and `current_stream` to run without a GPU.
    """

    num_staging_buffers = 2

    def __init__(
        self,
        device: torch.device,
        *,
        first_launch_pause_s: float = 2.0,
        abort_timeout_s: float = ABORT_TIMEOUT_S,
        on_stuck: Callable[[], None] = _end_process,
        new_stream: Callable[[torch.device], ChannelStream] = CudaStream,
        current_stream: Callable[[torch.device], int] = _current_stream_handle,
    ) -> None:
        self.device = device
        self._nccl = _load_binding()
        self._link_config = build_link_config(self._nccl)
        self._launcher = _Launcher.for_device(device)
        self._limits = _ChannelLimits(first_launch_pause_s, abort_timeout_s, on_stuck)
        self._new_stream = new_stream
        self._current_stream = current_stream
        # All links share one copy stream. That is safe because no copy waits for a peer, and it
        # saves memory because torch caches it for each stream separately.
        self._copy_stream = self._make_stream()

    def open(self) -> bytes:
        try:
            return self._nccl.get_unique_id()
        except RuntimeError as error:
            raise TransportError(f"NCCL could not listen for a peer: {error}") from error

    def connect(self, address: bytes, rank: int) -> "NcclChannel":
        stream = self._make_stream()
        return NcclChannel(
            self._nccl,
            address,
            rank,
            config=self._link_config,
            stream=stream,
            copy_stream=self._copy_stream,
            launcher=self._launcher,
            limits=self._limits,
        )

    def forget(self, address: bytes) -> None:
        """Does nothing, because NCCL has no way to close the listener behind a unique ID."""

    def join_group(self, address: bytes, rank: int, size: int) -> NcclGroup:
        communicator = _new_leaked_communicator(self._nccl)
        try:
            # This also sets the thread's current device, which the communicator binds to.
            with self._copy_stream.current():
                communicator.__init__(size, address, rank)
        except RuntimeError as error:
            raise TransportError(
                f"NCCL could not join the worker's other ranks: {error}"
            ) from error
        return NcclGroup(
            self._nccl,
            communicator,
            launch_lock=self._launcher.launch_lock,
            get_stream_handle=partial(self._current_stream, self.device),
        )

    def _make_stream(self) -> ChannelStream:
        try:
            return self._new_stream(self.device)
        except RuntimeError as error:
            raise TransportError(f"no stream could be made on {self.device}: {error}") from error


def _new_leaked_communicator(nccl: Any) -> Any:
    """Returns a cupy communicator that is never garbage-collected. The caller runs its `__init__`.

    cupy's finaliser calls destroy(), which can wait for a dead peer, even after a failed init or at
    exit. A leaked reference prevents that, and costs only an empty wrapper after the abort.
    """
    communicator = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))
    return communicator


class NcclChannel:
    """The Channel for GPUs: one end of a two-rank NCCL communicator, with a stream of its own.

    Only `abort` frees the communicator, and any failure aborts. When a send or receive fails, the
    device may keep using its tensor until the abort has ended. The channel keeps the tensor alive
    that long, and the caller must not put it to another use.
    """

    def __init__(
        self,
        nccl: Any,
        address: bytes,
        rank: int,
        config: Any,
        stream: ChannelStream,
        copy_stream: ChannelStream,
        launcher: _Launcher,
        limits: _ChannelLimits,
    ) -> None:
        self._byte_type = nccl.NCCL_UINT8
        self._stream = stream
        self._copy_stream = copy_stream
        self._launcher = launcher
        self._limits = limits
        self._is_warm = False  # whether the first send or receive has been launched
        self._in_flight: Tensor | None = None  # kept alive while the device may use it
        self._call_lock = threading.Lock()  # held during any call on the communicator but the abort
        self._copy_lock = threading.Lock()  # held while a copy is being issued
        self._first_failure = ""
        self._abort_claim = threading.Lock()  # taken for good by the first call of `abort`
        self._aborted = threading.Event()  # set as soon as an abort is asked for
        self._abort_settled = threading.Event()  # set once it has ended, or `on_stuck` has returned
        self._communicator = _new_leaked_communicator(nccl)
        with self._abort_on_failure(), self._exclusive_call():
            self._communicator.__init__(2, address, rank, config)

    def send(self, data: Tensor, timeout_s: float) -> None:
        self._launch_and_wait(self._communicator.send, data, RECEIVER_RANK, timeout_s)

    def receive(self, data: Tensor, timeout_s: float) -> None:
        self._launch_and_wait(self._communicator.recv, data, SENDER_RANK, timeout_s)

    def copy(self, operation: Callable[[], None], timeout_s: float) -> None:
        """Issues a gather or a scatter on the copy stream, and polls until that stream is idle."""
        is_issued = False
        try:
            with self._abort_on_failure(), self._copy_stream.current():
                with self._copy_lock:
                    self._raise_if_aborted()
                    is_issued = True
                    operation()
                _poll(self._copy_stream.is_idle, timeout_s)
        except TransportError:
            # The caller frees the blocks next, so a scatter must have stopped writing to them.
            if is_issued:
                self._abort_settled.wait()
            raise

    def abort(self) -> None:
        """Fails all further calls at once, and aborts the communicator in the background."""
        self._aborted.set()
        if self._abort_claim.acquire(blocking=False):
            threading.Thread(
                target=self._supervise_abort, name="nccl-abort-watch", daemon=True
            ).start()

    def _launch_and_wait(
        self, nccl_call: Callable[..., None], data: Tensor, peer: int, timeout_s: float
    ) -> None:
        """Launches an ncclSend or ncclRecv, and polls until the device has finished it."""

        def launch() -> None:
            with self._exclusive_call():
                self._in_flight = data
                nccl_call(data.data_ptr(), data.nbytes, self._byte_type, peer, self._stream.handle)

        started = time.monotonic()
        with self._abort_on_failure(), self._stream.current():
            if self._is_warm:
                launched = self._launcher.submit(launch)
            else:
                launched = self._launch_first(launch, timeout_s)
            _poll(lambda: self._has_finished(launched), timeout_s, started)
        self._in_flight = None

    def _launch_first(self, launch: Callable[[], None], timeout_s: float) -> Future[None]:
        """Launches the channel's first send or receive, from the caller's own thread.

        That is because NCCL's first one blocks the host until the peer comes. Other launches wait
        for it, but only briefly: otherwise a frozen peer would stop every link and step, and two
        workers' ranks could deadlock on each other's launch locks. Nothing may interrupt the call,
        so if the peer never comes, the abort is stuck behind it.
        """
        watchdog = threading.Timer(timeout_s, self.abort)
        watchdog.daemon = True
        watchdog.start()
        try:
            with self._launcher.paused(self._limits.first_launch_pause_s, timeout_s):
                launch()
        finally:
            watchdog.cancel()
        self._is_warm = True
        launched: Future[None] = Future()
        launched.set_result(None)
        return launched

    def _has_finished(self, launched: Future[None]) -> bool:
        """Says whether the device has finished a send or receive. Raises if that has failed."""
        if not launched.done():
            self._raise_if_aborted()
            return False
        launched.result()
        # A failure or an abort also empties the stream, so look for those afterwards.
        is_idle = self._stream.is_idle()
        with self._exclusive_call():
            self._communicator.check_async_error()
        return is_idle

    def _raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            raise TransportError(self._first_failure or "the channel was aborted")

    @contextmanager
    def _exclusive_call(self) -> Iterator[None]:
        """Guards a call on the communicator: it runs alone, on its device, and before any abort."""
        with self._call_lock, self._stream.current():
            self._raise_if_aborted()
            yield

    @contextmanager
    def _abort_on_failure(self) -> Iterator[None]:
        """Aborts the channel on any exception, and turns a RuntimeError into a TransportError."""
        try:
            yield
        except BaseException as error:
            # A copy's failure also ends the transfer beside it, which should report the cause.
            if not self._aborted.is_set():
                self._first_failure = f"the channel was aborted: {error}"
            self.abort()
            if isinstance(error, RuntimeError):  # It is the base of cupy's errors and torch's.
                raise TransportError(f"NCCL channel failed: {error}") from error
            raise

    def _supervise_abort(self) -> None:
        """Runs the abort on yet another thread, and calls `on_stuck` if it does not end in time."""
        released = threading.Event()
        threading.Thread(
            target=self._abort_and_drain, args=(released,), name="nccl-abort", daemon=True
        ).start()
        try:
            if not released.wait(self._limits.abort_timeout_s):
                self._limits.on_stuck()
        finally:
            self._abort_settled.set()

    def _abort_and_drain(self, released: threading.Event) -> None:
        """Aborts the communicator, and sets `released` once both streams are idle."""
        # Wait for the call in progress; no other can start. The lock is not kept, because a stuck
        # abort would then block the launcher.
        with self._call_lock:
            pass
        with self._stream.current():
            self._communicator.abort()
            _poll(self._stream.is_idle, float("inf"))
            with self._copy_lock:  # Wait likewise for a copy that is being issued.
                pass
            _poll(self._copy_stream.is_idle, float("inf"))
        self._in_flight = None
        released.set()


def _poll(is_done: Callable[[], bool], timeout_s: float, started: float | None = None) -> None:
    """Waits until `is_done()`. Raises TransportError `timeout_s` after `started`, or after now."""
    started = time.monotonic() if started is None else started
    while not is_done():
        waited_s = time.monotonic() - started
        if waited_s > timeout_s:
            raise TransportError(f"the operation timed out after {timeout_s:g} s")
        # The interval grows with the wait: a short transfer is noticed soon, and a long one costs
        # little CPU.
        time.sleep(min(max(waited_s / 8, _MIN_POLL_INTERVAL_S), _MAX_POLL_INTERVAL_S))
