"""A worker's end of its connection to the orchestrator."""

import socket
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from baton.messages import WorkerCommand
from orchestrator.ipc import codec
from worker_process.authenticated_listener import AuthenticatedListener
from worker_process.loop import Publish
from worker_process.settings import HEARTBEAT_S

_READ_BYTES = 1 << 16


class ServingWorker(Protocol):
    def submit(self, commands: list[WorkerCommand]) -> None: ...

    def report_to(self, publish: Publish) -> None: ...

    def fail(self, error: Exception) -> None: ...


class WorkerServer:
    """Listens until one caller has shown the secret in `invitation`, and then serves that caller alone."""

    def __init__(self, host: str) -> None:
        self._listener = AuthenticatedListener(host)
        self.invitation = self._listener.invitation
        self._unsent: deque[memoryview] = deque()
        self._sending = threading.Lock()
        self._has_loaded = threading.Event()
        self._greeted: Future[None] = Future()
        threading.Thread(target=self._greet, name="greeter", daemon=True).start()

    def serve(self, worker: ServingWorker) -> None:
        """Raises once the worker has failed or the orchestrator has gone."""
        self._has_loaded.set()
        self._greeted.result()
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

    def _greet(self) -> None:
        """Sends heartbeats until the worker serves, so that one that is loading can be told from one that froze."""
        try:
            [self._socket] = self._listener.admit(1)
        except OSError as error:
            self._greeted.set_exception(error)
            return
        while not self._has_loaded.wait(HEARTBEAT_S):
            self._send(codec.STILL_LOADING)
        self._greeted.set_result(None)

    def _read_commands(self, worker: ServingWorker) -> None:
        frames = codec.FrameReader()
        try:
            while data := self._socket.recv(_READ_BYTES):
                for frame in frames.feed(data):
                    worker.submit(codec.decode_commands(frame))
            raise ConnectionError("the orchestrator closed the connection")
        except Exception as error:
            worker.fail(error)

    def _send(self, message: bytes) -> None:
        """Never waits. What the socket has no room for is left to a thread."""
        data = memoryview(codec.frame(message))
        with self._sending:
            if not self._unsent:
                with suppress(OSError):  # full, or broken, which the reader notices
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                if not data:
                    return
                threading.Thread(target=self._send_backlog, name="reports", daemon=True).start()
            self._unsent.append(data)

    def _send_backlog(self) -> None:
        with self._sending:
            data = self._unsent[0]
        with suppress(OSError):
            while True:
                self._socket.sendall(data)
                with self._sending:
                    self._unsent.popleft()
                    if not self._unsent:
                        return
                    data = self._unsent[0]
