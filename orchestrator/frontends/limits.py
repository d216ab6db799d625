"""Bounds the bytes that one port's open calls have sent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.errors import OverloadedError
from orchestrator.utils.open_files import open_file_limit

MAX_HELD_BYTES = 256 << 20
FREE_BYTES = 16 << 10  # of each call, so that large calls cannot lock small ones out


class CallBudget:
    def __init__(self, max_bytes: int | None = None) -> None:
        self.open_calls = 0
        self._max_bytes = max_bytes
        self._held_bytes = 0

    @contextmanager
    def open_call(self) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the call's size whenever that grows."""
        charged = 0

        def grow_to(size: int) -> None:
            nonlocal charged
            if (more := size - FREE_BYTES - charged) <= 0:
                return
            if self._held_bytes + more > (limit := self._max_bytes or MAX_HELD_BYTES):
                raise OverloadedError(
                    f"the server already holds {limit >> 20} MiB of large requests"
                )
            self._held_bytes += more
            charged += more

        self.open_calls += 1
        try:
            yield grow_to
        finally:
            self.open_calls -= 1
            self._held_bytes -= charged


STALL_LIMIT_S = 60.0  # for a client that takes none of what waits for it


def max_connections() -> int:
    """For each port. The rest of the open files are kept for Ray and for replacing workers."""
    return open_file_limit() * 7 // 16
