"""The mailboxes of gRPC clients, which outlive connections, and the limits on what they hold."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.errors import OverloadedError
from kv_transfer.leases import Leases
from orchestrator.service.mailbox import Mailbox

IDLE_LIMIT_S = 600.0
MAX_CLIENTS = 16384
MAX_CLIENT_BYTES = 64 << 20  # of uncollected responses; beyond it, a client may start nothing new
MAX_TOTAL_BYTES = 512 << 20  # beyond it, the clients that called longest ago lose theirs


class ClientMailboxes:
    def __init__(
        self, on_closed: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_closed = on_closed
        self._mailboxes: OrderedDict[str, Mailbox] = OrderedDict()  # the latest caller is last
        self._open_calls: Counter[str] = Counter()
        self._idle: Leases[str, str] = Leases(IDLE_LIMIT_S, clock)
        self._dropped: OrderedDict[str, None] = OrderedDict()  # and not told so yet

    @property
    def uncollected_bytes(self) -> int:
        return sum(mailbox.num_bytes for mailbox in self._mailboxes.values())

    @contextmanager
    def calling(self, token: str) -> Iterator[Mailbox]:
        """A client is not idle while it has a call open."""
        if token in self._dropped:
            del self._dropped[token]
            raise OverloadedError(
                "the server held too many uncollected responses, so it dropped this client's and cancelled its requests"
            )
        self._idle.take(token)
        self._open_calls[token] += 1
        try:
            mailbox = self._mailboxes.setdefault(token, Mailbox())
            self._mailboxes.move_to_end(token)
            yield mailbox
        finally:
            self._open_calls[token] -= 1
            if not self._open_calls[token]:
                del self._open_calls[token]
                if token in self._mailboxes:
                    self._idle.hold(token, token)

    def close(self, token: str) -> None:
        self._on_closed(token)
        self._forget(token)

    def close_idle(self) -> None:
        for token in self._idle.take_expired():
            self.close(token)

    def enforce_limits(self) -> None:
        if len(self._mailboxes) > MAX_CLIENTS:
            idle = [
                (token, mailbox)
                for token, mailbox in self._mailboxes.items()
                if token not in self._open_calls
            ]
            # these lose nothing: a request between its phases expires by itself
            for token, mailbox in idle:
                if not mailbox.running and not mailbox.num_bytes:
                    self._forget(token)
            for token, mailbox in idle:
                if len(self._mailboxes) > MAX_CLIENTS and mailbox.num_bytes:
                    self._drop(token)
        if (excess := self.uncollected_bytes - MAX_TOTAL_BYTES) > 0:
            for token, mailbox in list(self._mailboxes.items()):
                if excess > 0 and mailbox.num_bytes:
                    excess -= mailbox.num_bytes
                    self._drop(token)

    def _drop(self, token: str) -> None:
        mailbox = self._mailboxes[token]
        self.close(token)
        mailbox.clear()  # an open call may still hold it
        self._dropped[token] = None
        if len(self._dropped) > MAX_CLIENTS:
            self._dropped.popitem(last=False)

    def _forget(self, token: str) -> None:
        self._idle.take(token)
        self._mailboxes.pop(token, None)


def require_collected(mailbox: Mailbox) -> None:
    if mailbox.num_bytes > MAX_CLIENT_BYTES:
        raise OverloadedError(
            f"this client has over {MAX_CLIENT_BYTES >> 20} MiB of responses waiting: collect them, then enqueue more"
        )
