"""Where responses wait for the caller that they belong to."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from baton.response import Response
from orchestrator.requests.dispatcher import Ticket

Wanted = Callable[[Ticket], bool]

_MAX_TOKENS_TAKEN = 200_000  # keeps a reply, with its text, under gRPC's default limit of 4 MiB
_MAX_RESPONSES_TAKEN = 4096


class Mailbox:
    def __init__(self) -> None:
        self.running: dict[int, Ticket] = {}
        self._ready: list[tuple[Ticket, Response]] = []
        self._changed = asyncio.Event()

    def put(self, response: Response) -> None:
        self._ready.append((self.running[response.global_id], response))
        if response.is_final:
            del self.running[response.global_id]
        self._changed.set()

    def count(self, wanted: Wanted) -> int:
        return sum(wanted(ticket) for ticket, _ in self._ready)

    async def take_all(self) -> list[Response]:
        """Waits for a response while a request is running. This is each streamed token's way, so it filters nothing."""
        while self.running and not self._ready:
            self._changed.clear()
            await self._changed.wait()
        ready, self._ready = self._ready, []
        return [response for _, response in ready]

    async def take(self, wanted: Wanted, timeout_s: float | None = None) -> list[Response]:
        """Waits for a wanted response. With no timeout, it waits only while a wanted request is running."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self.count(wanted) and (timeout_s is not None or any(map(wanted, self.running.values()))):
                    self._changed.clear()
                    await self._changed.wait()
        taken: list[Response] = []
        kept, tokens = [], 0
        for ticket, response in self._ready:
            if tokens < _MAX_TOKENS_TAKEN and len(taken) < _MAX_RESPONSES_TAKEN and wanted(ticket):
                taken.append(response)
                tokens += sum(map(len, response.result.output_token_ids)) if response.result else 0
            else:
                kept.append((ticket, response))
        self._ready = kept
        return taken
