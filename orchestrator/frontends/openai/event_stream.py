"""Server-sent events on one HTTP response."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from aiohttp import web

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def event(body: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


class EventStream:
    """The headers wait for the first write, so that a failure before it still gets its own status."""

    def __init__(self, http: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._http = http
        self._written_at = time.monotonic()

    async def flush(self, events: list[bytes]) -> None:
        """Writes the events, and empties the list."""
        data = b"".join(events)
        events.clear()
        await self._write(data)

    async def _write(self, data: bytes) -> None:
        self._written_at = time.monotonic()
        if not self.response.prepared:
            await self.response.prepare(self._http)
        await self.response.write(data)

    @contextmanager
    def kept_alive(self, quiet_s: float) -> Iterator[None]:
        """Writes a comment after each quiet spell. A task does that, because a timeout for each token is costly."""
        commenting = asyncio.create_task(self._comment_when_quiet(quiet_s))
        try:
            yield
        finally:
            commenting.cancel()

    async def _comment_when_quiet(self, quiet_s: float) -> None:
        with suppress(ConnectionError):
            while True:
                if (due_in_s := self._written_at + quiet_s - time.monotonic()) <= 0:
                    await self._write(b": keep-alive\n\n")
                await asyncio.sleep(due_in_s)
