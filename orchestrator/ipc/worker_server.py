"""A worker's end of its connection to the orchestrator: commands come in and reports go out."""

import socket
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from baton.messages import WorkerCommand
from orchestrator.ipc import codec
from worker_process.authenticated_listener import AuthenticatedListener
from worker_process.base_loop import Publish
from worker_process.settings import HEARTBEAT_S

_READ_BYTES = 1 << 16


class ServingWorker(Protocol):
    """What WorkerServer needs of a started worker. Worker and WorkerLoop both have it."""

    def submit(self, commands: list[WorkerCommand]) -> None: ...

    def report_to(self, publish: Publish) -> None: ...

    def fail(self, error: Exception) -> None: ...


class WorkerServer:
    """A server for one caller: the first that sends the secret in `address`."""

    def __init__(self, host: str) -> None:
        self._listener = AuthenticatedListener(host)
        self.address = self._listener.address
        self._unsent: deque[memoryview] = deque()
        self._send_lock = threading.Lock()
        self._has_loaded = threading.Event()
        self._connected: Future[None] = Future()
        threading.Thread(
            target=self._accept_and_send_heartbeats, name="heartbeat", daemon=True
        ).start()

    def serve(self, worker: ServingWorker) -> None:
        """Passes commands to the worker and sends its reports.

        It never returns. It raises once the worker has failed or the orchestrator has gone.
        """
        self._has_loaded.set()
        self._connected.result()
        reader = threading.Thread(
            target=self._read_commands, args=(worker,), name="commands", daemon=True
        )
        with self._socket:
            reader.start()
            try:
                worker.report_to(lambda report: self._send(codec.encode_report(report)))
            finally:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def _accept_and_send_heartbeats(self) -> None:
        """Waits for the orchestrator, and sends it heartbeats until the worker serves.

        They let it tell a worker that is loading from one that has frozen.
        """
        try:
            [self._socket] = self._listener.accept(1)
        except OSError as error:
            self._connected.set_exception(error)
            return
        while not self._has_loaded.wait(HEARTBEAT_S):
            self._send(codec.STILL_LOADING)
        self._connected.set_result(None)

    def _read_commands(self, worker: ServingWorker) -> None:
        frame_reader = codec.FrameReader()
        try:
            while data := self._socket.recv(_READ_BYTES):
                for frame in frame_reader.feed(data):
                    worker.submit(codec.decode_commands(frame))
            raise ConnectionError("the orchestrator closed the connection")
        except Exception as error:
            worker.fail(error)

    def _send(self, message: bytes) -> None:
        """Sends a message without blocking. What the socket cannot take now is left to a thread."""
        data = memoryview(codec.frame(message))
        with self._send_lock:
            if not self._unsent:
                # The socket may be full. If it is broken, `_read_commands` notices.
                with suppress(OSError):
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                if not data:
                    return
                threading.Thread(target=self._send_backlog, name="reports", daemon=True).start()
            self._unsent.append(data)

    def _send_backlog(self) -> None:
        """Sends the queued messages in order, and ends when there are none.

        A message stays in the queue while it is being sent, so that `_send` cannot overtake it.
        """
        with self._send_lock:
            data = self._unsent[0]
        with suppress(OSError):
            while True:
                self._socket.sendall(data)
                with self._send_lock:
                    self._unsent.popleft()
                    if not self._unsent:
                        return
                    data = self._unsent[0]
