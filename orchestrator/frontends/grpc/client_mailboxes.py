"""The mailboxes in which gRPC clients' responses wait, and the limits on what they hold.

A client starts requests with Enqueue and collects their responses later with AwaitResponses. It is
identified by its client token, so its mailbox outlives its connections.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.errors import OverloadedError
from kv_transfer.leases import Leases
from orchestrator.service.mailbox import Mailbox

IDLE_LIMIT_S = 600.0  # a client that makes no call for this long is closed
MAX_CLIENTS = 16384
# A client with more uncollected responses than this may not enqueue more requests.
MAX_CLIENT_BYTES = 64 << 20
# Above this for all clients together, the least recently active ones lose their responses.
MAX_TOTAL_BYTES = 512 << 20


class ClientMailboxes:
    """A mailbox for each client token. `on_closed` is given the token of each closed client."""

    def __init__(
        self, on_closed: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_closed = on_closed
        self._mailboxes: OrderedDict[str, Mailbox] = OrderedDict()  # the latest caller is last
        self._num_open_calls: Counter[str] = Counter()
        self._idle: Leases[str, str] = Leases(IDLE_LIMIT_S, clock)  # clients with no open call
        # These clients have been evicted, and will be told so at their next call.
        self._evicted: OrderedDict[str, None] = OrderedDict()

    @property
    def uncollected_bytes(self) -> int:
        return sum(mailbox.num_bytes for mailbox in self._mailboxes.values())

    @contextmanager
    def open_call(self, token: str) -> Iterator[Mailbox]:
        """Yields the client's mailbox for one call, during which the client is not idle.

        The first call after an eviction raises OverloadedError, so that the client learns of it.
        """
        if token in self._evicted:
            del self._evicted[token]
            raise OverloadedError(
                "the server held too many uncollected responses, so it dropped this client's and "
                "cancelled its requests"
            )
        self._idle.take(token)
        self._num_open_calls[token] += 1
        try:
            mailbox = self._mailboxes.setdefault(token, Mailbox())
            self._mailboxes.move_to_end(token)
            yield mailbox
        finally:
            self._num_open_calls[token] -= 1
            if not self._num_open_calls[token]:
                del self._num_open_calls[token]
                if token in self._mailboxes:
                    self._idle.hold(token, token)

    def close(self, token: str) -> None:
        self._on_closed(token)
        self._forget(token)

    def close_idle(self) -> None:
        for token in self._idle.take_expired():
            self.close(token)

    def enforce_limits(self) -> None:
        """Evicts the least recently active clients while there are too many, or too many bytes."""
        if len(self._mailboxes) > MAX_CLIENTS:
            idle = [
                (token, mailbox)
                for token, mailbox in self._mailboxes.items()
                if token not in self._num_open_calls
            ]
            # A client with an empty mailbox loses nothing by being forgotten. Its requests that
            # are between their two phases expire by themselves.
            for token, mailbox in idle:
                if not mailbox.running and not mailbox.num_bytes:
                    self._forget(token)
            for token, mailbox in idle:
                if len(self._mailboxes) > MAX_CLIENTS and mailbox.num_bytes:
                    self._evict(token)
        excess_bytes = self.uncollected_bytes - MAX_TOTAL_BYTES
        if excess_bytes > 0:
            for token, mailbox in list(self._mailboxes.items()):
                if excess_bytes > 0 and mailbox.num_bytes:
                    excess_bytes -= mailbox.num_bytes
                    self._evict(token)

    def _evict(self, token: str) -> None:
        """Closes a client, drops its responses, and remembers to tell it."""
        mailbox = self._mailboxes[token]
        self.close(token)
        mailbox.clear()  # an open call may still refer to the mailbox
        self._evicted[token] = None
        if len(self._evicted) > MAX_CLIENTS:
            self._evicted.popitem(last=False)

    def _forget(self, token: str) -> None:
        self._idle.take(token)
        self._mailboxes.pop(token, None)


def require_mailbox_capacity(mailbox: Mailbox) -> None:
    """Raises OverloadedError if the client must collect responses before it enqueues more."""
    if mailbox.num_bytes > MAX_CLIENT_BYTES:
        raise OverloadedError(
            f"this client has over {MAX_CLIENT_BYTES >> 20} MiB of responses waiting: "
            "collect them, then enqueue more"
        )
