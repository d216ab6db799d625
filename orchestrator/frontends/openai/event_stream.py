"""Writes server-sent events (SSE), the format of OpenAI's streamed responses."""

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


def encode_event(body: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


class EventStream:
    """One HTTP response that carries server-sent events.

    The headers are sent with the first write, so that an error before it can still have its own
    HTTP status.
    """

    def __init__(self, http_request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._http_request = http_request
        self._written_at = time.monotonic()

    async def flush(self, events: list[bytes]) -> None:
        """Writes the events, and empties the list."""
        data = b"".join(events)
        events.clear()
        await self._write(data)

    async def _write(self, data: bytes) -> None:
        self._written_at = time.monotonic()
        if not self.response.prepared:
            await self.response.prepare(self._http_request)
        await self.response.write(data)

    @contextmanager
    def keep_alive(self, interval_s: float) -> Iterator[None]:
        """Sends an SSE comment whenever the block has written nothing for `interval_s`.

        A background task does this, because a timeout around the wait for each token is costly.
        """
        task = asyncio.create_task(self._send_keep_alives(interval_s))
        try:
            yield
        finally:
            task.cancel()

    async def _send_keep_alives(self, interval_s: float) -> None:
        with suppress(ConnectionError):
            while True:
                due_in_s = self._written_at + interval_s - time.monotonic()
                if due_in_s <= 0:
                    await self._write(b": keep-alive\n\n")
                await asyncio.sleep(due_in_s)
