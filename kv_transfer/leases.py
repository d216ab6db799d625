"""Leases: entries that expire unless they are claimed in time.

A context worker uses them for KV that nobody may ever pull, and the gRPC front end for idle
clients.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Leases(Generic[Key, Value]):
    """A mapping whose entries all expire after the same time. Its owner polls `take_expired`."""

    def __init__(self, duration_s: float, clock: Callable[[], float]) -> None:
        self._duration_s = duration_s
        self._clock = clock
        # An entry is an expiry time and a value. All leases last equally long, so the order of
        # insertion is the order of expiry.
        self._entries: dict[Key, tuple[float, Value]] = {}

    def hold(self, key: Key, value: Value) -> None:
        """Starts a lease. To renew one, `take` it first, so that it moves to the end."""
        self._entries[key] = (self._clock() + self._duration_s, value)

    def take(self, key: Key) -> Value | None:
        """Ends a lease and returns its value, or None if the key has no lease."""
        return self._entries.pop(key)[1] if key in self._entries else None

    def take_expired(self) -> list[Value]:
        """Ends the leases whose time is up, and returns their values."""
        now = self._clock()
        expired_keys = list(takewhile(lambda key: self._entries[key][0] <= now, self._entries))
        return [self._entries.pop(key)[1] for key in expired_keys]
