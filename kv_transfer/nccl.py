"""The GPU transport: NCCL through cupy, with the deadlines and the safe abort that neither provides."""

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

from kv_transfer.nccl_config import link_config
from kv_transfer.nccl_group import NcclGroup
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, TransportError

logger = logging.getLogger(__name__)

ABORT_TIMEOUT_S = 30.0
_SHORTEST_PAUSE_S = 50e-6
_LONGEST_PAUSE_S = 2e-3


def unavailable_reason() -> str | None:
    """Why NCCL cannot be used in this process, or None if it can."""
    try:
        _load_binding()
    except TransportError as error:
        return str(error)
    return None if torch.cuda.is_available() else "torch sees no CUDA device"


def share_gpu_with_peers(rank_name: str) -> None:
    """Lets two ranks use one GPU, through sockets. Call it before any use of NCCL.

    NCCL refuses two ranks on the same GPU of the same host, so each process poses as a host of its own.
    """
    os.environ.update(NCCL_HOSTID=f"{rank_name}@{socket.gethostname()}", NCCL_NET="Socket")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _load_binding() -> Any:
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


class Stream(Protocol):
    """All that a channel needs from CUDA."""

    handle: int

    def current(self) -> AbstractContextManager[object]:
        """Makes this stream and its device the calling thread's current ones."""

    def is_idle(self) -> bool: ...


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        from cupy.cuda import runtime

        self._device_index = device.index or 0
        torch.cuda.set_device(self._device_index)
        # torch's own streams come round again from a pool of 32, so two channels could end up on one.
        # This one is never destroyed, because torch's allocators may go on referring to it.
        self.handle: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._stream = torch.cuda.ExternalStream(self.handle, self._device_index)

    def current(self) -> AbstractContextManager[object]:
        torch.cuda.set_device(self._device_index)
        return torch.cuda.stream(self._stream)

    def is_idle(self) -> bool:
        return self._stream.query()


def _current_stream(device: torch.device) -> int:
    torch.cuda.set_device(device.index or 0)
    return torch.cuda.current_stream().cuda_stream


class _Launcher:
    """The one thread that issues a device's transfers: NCCL forbids launching from several at once.

    The lock cannot give every GPU the same order of launches, since links and steps keep their own
    time. Instead, kernels of different communicators must be able to run side by side: each has its
    own stream, and a link's takes few SMs. If they still block each other, as behind a device-wide
    sync, a link's deadline ends the wait. So neither a deadline nor an abort may need this lock.
    """

    _by_device_index: ClassVar[dict[int, "_Launcher"]] = {}
    _creation_lock = threading.Lock()

    @classmethod
    def of(cls, device: torch.device) -> "_Launcher":
        index = device.index or 0
        with cls._creation_lock:
            if index not in cls._by_device_index:
                cls._by_device_index[index] = cls()
            return cls._by_device_index[index]

    def __init__(self) -> None:
        self.launching = threading.Lock()  # the engine's thread takes it too, for a collective
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        # Not an executor, whose thread the interpreter would wait for at exit.
        threading.Thread(target=self._run, name="nccl-launcher", daemon=True).start()

    def submit(self, launch: Callable[[], None]) -> Future[None]:
        launched: Future[None] = Future()
        self._queue.put((launch, launched))
        return launched

    @contextmanager
    def paused(self, longest_pause_s: float, timeout_s: float) -> Iterator[None]:
        """Keeps all other launches out while the caller makes its own, but only for `longest_pause_s`.

        It queues a wait in place of a launch, and the launcher's thread holds `launching` during that.
        """
        has_paused = threading.Event()
        may_resume = threading.Event()

        def pause() -> None:
            has_paused.set()
            may_resume.wait(longest_pause_s)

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
                with self.launching:
                    launch()
                launched.set_result(None)
            except Exception as error:
                launched.set_exception(error)


@dataclass(frozen=True)
class _Limits:
    first_launch_pause_s: float
    abort_timeout_s: float
    on_stuck: Callable[[], None]


def _end_process() -> None:
    logger.critical("An NCCL abort is stuck and may hold the GPU for ever, so this process ends")
    os._exit(1)


class NcclTransport:
    """Makes the links' channels and the ranks' groups on one GPU.

    A channel's first launch holds up all others for at most `first_launch_pause_s`.
    `on_stuck` is called, on a thread of its own, when an abort has not ended after `abort_timeout_s`.
    """

    num_staging_buffers = 2

    def __init__(
        self,
        device: torch.device,
        *,
        first_launch_pause_s: float = 2.0,
        abort_timeout_s: float = ABORT_TIMEOUT_S,
        on_stuck: Callable[[], None] = _end_process,
        new_stream: Callable[[torch.device], Stream] = CudaStream,
        current_stream: Callable[[torch.device], int] = _current_stream,
    ) -> None:
        self.device = device
        self._nccl = _load_binding()
        self._link_config = link_config(self._nccl)
        self._launcher = _Launcher.of(device)
        self._limits = _Limits(first_launch_pause_s, abort_timeout_s, on_stuck)
        self._new_stream = new_stream
        self._current_stream = current_stream
        # One for all links: no copy waits for a peer, and torch caches memory for each stream apart.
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
            self._link_config,
            stream,
            self._copy_stream,
            self._launcher,
            self._limits,
        )

    def forget(self, address: bytes) -> None:
        """NCCL has no way to close the listener behind it."""

    def join_group(self, address: bytes, rank: int, size: int) -> NcclGroup:
        communicator = _lasting_communicator(self._nccl)
        try:
            with self._copy_stream.current():  # for the device, which the communicator binds to
                communicator.__init__(size, address, rank)
        except RuntimeError as error:
            raise TransportError(
                f"NCCL could not join the worker's other ranks: {error}"
            ) from error
        return NcclGroup(
            self._nccl,
            communicator,
            self._launcher.launching,
            partial(self._current_stream, self.device),
        )

    def _make_stream(self) -> Stream:
        try:
            return self._new_stream(self.device)
        except RuntimeError as error:
            raise TransportError(f"no stream could be made on {self.device}: {error}") from error


def _lasting_communicator(nccl: Any) -> Any:
    """cupy's finaliser calls destroy(), which can wait for a dead peer, even after a failed init or at exit.

    A reference that is never dropped prevents that, at the cost of an empty wrapper once aborted.
    """
    communicator = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))
    return communicator


class NcclChannel:
    """Only `abort` frees the communicator.

    When a send or receive fails, the device may go on using its tensor until the abort has ended. The channel keeps
    the tensor alive that long, and the caller must not put it to another use.
    """

    def __init__(
        self,
        nccl: Any,
        address: bytes,
        rank: int,
        config: Any,
        stream: Stream,
        copy_stream: Stream,
        launcher: _Launcher,
        limits: _Limits,
    ) -> None:
        self._byte_type = nccl.NCCL_UINT8
        self._stream = stream
        self._copy_stream = copy_stream
        self._launcher = launcher
        self._limits = limits
        self._is_warm = False
        self._in_flight: Tensor | None = None
        self._call_lock = threading.Lock()
        self._copy_lock = threading.Lock()
        self._first_failure = ""
        self._abort_claim = threading.Lock()
        self._aborted = threading.Event()
        self._abort_settled = threading.Event()
        self._communicator = _lasting_communicator(nccl)
        with self._aborting_on_failure(), self._sole_call():
            self._communicator.__init__(2, address, rank, config)

    def send(self, data: Tensor, timeout_s: float) -> None:
        self._transfer(self._communicator.send, data, RECEIVER_RANK, timeout_s)

    def receive(self, data: Tensor, timeout_s: float) -> None:
        self._transfer(self._communicator.recv, data, SENDER_RANK, timeout_s)

    def copy(self, operation: Callable[[], None], timeout_s: float) -> None:
        is_issued = False
        try:
            with self._aborting_on_failure(), self._copy_stream.current():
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
        self._aborted.set()
        if self._abort_claim.acquire(blocking=False):
            threading.Thread(
                target=self._supervise_abort, name="nccl-abort-watch", daemon=True
            ).start()

    def _transfer(
        self, post: Callable[..., None], data: Tensor, peer: int, timeout_s: float
    ) -> None:
        def launch() -> None:
            with self._sole_call():
                self._in_flight = data
                post(data.data_ptr(), data.nbytes, self._byte_type, peer, self._stream.handle)

        started = time.monotonic()
        with self._aborting_on_failure(), self._stream.current():
            launched = (
                self._launcher.submit(launch)
                if self._is_warm
                else self._launch_first(launch, timeout_s)
            )
            _poll(lambda: self._has_finished(launched), timeout_s, started)
        self._in_flight = None

    def _launch_first(self, launch: Callable[[], None], timeout_s: float) -> Future[None]:
        """Launches from the caller's thread, because NCCL's first send or receive waits for the peer.

        Other launches wait for it, but only briefly: a frozen peer would stop every link and step,
        and two workers' ranks could wait in a circle for each other's launch locks.
        Nothing may interrupt the call, so if the peer never comes the abort sticks behind it.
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
        if not launched.done():
            self._raise_if_aborted()
            return False
        launched.result()
        # A failure or an abort also empties the stream, so look for those afterwards.
        is_idle = self._stream.is_idle()
        with self._sole_call():
            self._communicator.check_async_error()
        return is_idle

    def _raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            raise TransportError(self._first_failure or "the channel was aborted")

    @contextmanager
    def _sole_call(self) -> Iterator[None]:
        with self._call_lock, self._stream.current():
            self._raise_if_aborted()
            yield

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A copy's failure also ends the transfer beside it, which should report the cause.
            if not self._aborted.is_set():
                self._first_failure = f"the channel was aborted: {error}"
            self.abort()
            if isinstance(error, RuntimeError):  # The base of both cupy's errors and torch's.
                raise TransportError(f"NCCL channel failed: {error}") from error
            raise

    def _supervise_abort(self) -> None:
        released = threading.Event()
        threading.Thread(
            target=self._release, args=(released,), name="nccl-abort", daemon=True
        ).start()
        try:
            if not released.wait(self._limits.abort_timeout_s):
                self._limits.on_stuck()
        finally:
            self._abort_settled.set()

    def _release(self, released: threading.Event) -> None:
        # Wait out the call in progress; no other can start. Holding on would let a stuck abort block the launcher.
        with self._call_lock:
            pass
        with self._stream.current():
            self._communicator.abort()
            _poll(self._stream.is_idle, float("inf"))
            with self._copy_lock:  # likewise for a copy that is being issued
                pass
            _poll(self._copy_stream.is_idle, float("inf"))
        self._in_flight = None
        released.set()


def _poll(is_done: Callable[[], bool], timeout_s: float, started: float | None = None) -> None:
    started = time.monotonic() if started is None else started
    while not is_done():
        waited_s = time.monotonic() - started
        if waited_s > timeout_s:
            raise TransportError(f"the operation timed out after {timeout_s:g} s")
        # Pauses grow with the wait: a short transfer is noticed promptly and a long one costs little.
        time.sleep(min(max(waited_s / 8, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
