"""Things held for someone who may never come."""

from collections.abc import Callable
from itertools import takewhile
from typing import Generic, TypeVar

Key = TypeVar("Key")
Held = TypeVar("Held")


class Leases(Generic[Key, Held]):
    def __init__(self, duration_s: float, clock: Callable[[], float]) -> None:
        self._duration_s = duration_s
        self._clock = clock
        # all last equally long, so this is in order of expiry
        self._held: dict[Key, tuple[float, Held]] = {}

    def hold(self, key: Key, held: Held) -> None:
        self._held[key] = (self._clock() + self._duration_s, held)

    def take(self, key: Key) -> Held | None:
        return self._held.pop(key)[1] if key in self._held else None

    def take_expired(self) -> list[Held]:
        now = self._clock()
        expired = list(takewhile(lambda key: self._held[key][0] <= now, self._held))
        return [self._held.pop(key)[1] for key in expired]
