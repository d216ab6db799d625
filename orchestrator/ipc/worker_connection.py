"""The orchestrator's end of its connection to a worker: commands go out and reports come in."""

import asyncio
from collections.abc import Callable

from baton.messages import WorkerCommand, WorkerReport
from orchestrator.ipc import codec
from worker_process.authenticated_listener import ListenerAddress

_CONNECT_TIMEOUT_S = 30.0
_READ_BYTES = 1 << 18


class WorkerConnection(asyncio.BufferedProtocol):
    """An asyncio protocol that calls `on_report` as it reads each report, with no task between."""

    def __init__(self, on_report: Callable[[WorkerReport], None] = lambda report: None) -> None:
        self.num_frames = 0  # RayWorker watches this grow, to tell that the worker is alive
        self.on_report = on_report
        self._transport: asyncio.Transport | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._frame_reader = codec.FrameReader()
        self._closed = asyncio.Event()
        self._handler_error: Exception | None = None

    async def connect(self, address: ListenerAddress) -> None:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            loop = asyncio.get_running_loop()
            self._transport, _ = await loop.create_connection(
                lambda: self, address.host, address.port
            )
        self._transport.write(address.secret)

    def send(self, commands: list[WorkerCommand]) -> None:
        """Sends the commands, or drops them if the connection is not open."""
        if self._transport and not self._transport.is_closing():
            self._transport.write(codec.frame(codec.encode_commands(commands)))

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    async def wait_closed(self) -> None:
        """Waits until the connection closes. If handling a report closed it, raises that error."""
        await self._closed.wait()
        if self._handler_error:
            raise self._handler_error

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            for frame in self._frame_reader.feed(self._buffer[:nbytes]):
                self.num_frames += 1
                if frame != codec.STILL_LOADING:
                    self.on_report(codec.decode_report(frame))
        except Exception as error:
            self._handler_error = error
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
