"""The orchestrator's end of its connection to a worker."""

import asyncio
from collections.abc import Callable
from typing import Self, cast

from baton.messages import Command, Report
from orchestrator.supervision import wire

_CONNECT_TIMEOUT_S = 30.0
_READ_BYTES = 1 << 18


class OrchestratorEnd(asyncio.BufferedProtocol):
    """Reports are handled as they are read, with no task in between."""

    def __init__(self, on_report: Callable[[Report], None], secret: bytes) -> None:
        self.num_reports = 0
        self._on_report, self._secret = on_report, secret
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._frames = wire.FrameReader()
        self._closed = asyncio.Event()
        self._handler_error: Exception | None = None

    @classmethod
    async def connect(cls, invitation: wire.Invitation, on_report: Callable[[Report], None]) -> Self:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, end = await asyncio.get_running_loop().create_connection(
                lambda: cls(on_report, invitation.secret), invitation.host, invitation.port
            )
        return end

    def send(self, commands: list[Command]) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(wire.encode_commands(commands)))

    def close(self) -> None:
        self._transport.abort()

    async def wait_closed(self) -> None:
        """Raises the error, if it was closed because a report could not be handled."""
        await self._closed.wait()
        if self._handler_error:
            raise self._handler_error

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._secret)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            for frame in self._frames.feed(self._buffer[:nbytes]):
                self.num_reports += 1
                self._on_report(wire.decode_report(frame))
        except Exception as error:
            self._handler_error = error
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
