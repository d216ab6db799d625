"""The mailboxes of gRPC clients, which outlive connections."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.errors import InvalidRequestError
from kv_transfer.leases import Leases
from orchestrator.requests.mailbox import Mailbox

IDLE_LIMIT_S = 600.0
MAX_TOKEN_LENGTH = 128


class Clients:
    def __init__(self, on_closed: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._on_closed = on_closed
        self._mailboxes: dict[str, Mailbox] = {}
        self._open_calls: Counter[str] = Counter()
        self._idle: Leases[str, str] = Leases(IDLE_LIMIT_S, clock)

    @contextmanager
    def calling(self, token: str) -> Iterator[Mailbox]:
        """A client is not idle while it has a call open."""
        if not 0 < len(token) <= MAX_TOKEN_LENGTH:
            raise InvalidRequestError(f"client_token must have from 1 to {MAX_TOKEN_LENGTH} characters")
        self._idle.take(token)
        self._open_calls[token] += 1
        try:
            yield self._mailboxes.setdefault(token, Mailbox())
        finally:
            self._open_calls[token] -= 1
            if not self._open_calls[token]:
                del self._open_calls[token]
                self._idle.hold(token, token)

    def close(self, token: str) -> None:
        self._on_closed(token)
        self._idle.take(token)
        self._mailboxes.pop(token, None)

    def close_idle(self) -> None:
        for token in self._idle.take_expired():
            self.close(token)
