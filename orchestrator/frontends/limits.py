"""The limits that the HTTP and gRPC ports each put on their clients.

They bound the number of connections, the memory that open calls occupy, and how long a client may
leave its response unread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.errors import OverloadedError
from orchestrator.utils.open_files import open_file_limit

MAX_HELD_BYTES = 256 << 20  # for one port's open calls together
# The first bytes of each call are not counted, so that large calls cannot lock small ones out.
UNCOUNTED_BYTES = 16 << 10
# A client that reads none of its pending response for this long is cut off.
STALL_LIMIT_S = 60.0

# Takes a call's total size in bytes so far, and raises OverloadedError if the budget is exceeded.
SizeReporter = Callable[[int], None]


def max_connections() -> int:
    """Returns how many connections each port may have open.

    The rest of the open-file limit is kept for Ray and for replacing workers.
    """
    return open_file_limit() * 7 // 16


class CallBudget:
    """A memory budget that open calls share. It also counts them, for a graceful shutdown."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self.num_open_calls = 0
        self._max_bytes = max_bytes  # None is MAX_HELD_BYTES
        self._held_bytes = 0

    @contextmanager
    def open_call(self) -> Iterator[SizeReporter]:
        """Counts one call, and yields the function that it reports its size to as it grows."""
        charged_bytes = 0

        def report_size(size: int) -> None:
            nonlocal charged_bytes
            extra_bytes = size - UNCOUNTED_BYTES - charged_bytes
            if extra_bytes <= 0:
                return
            max_bytes = self._max_bytes or MAX_HELD_BYTES
            if self._held_bytes + extra_bytes > max_bytes:
                raise OverloadedError(
                    f"the server already holds {max_bytes >> 20} MiB of large requests"
                )
            self._held_bytes += extra_bytes
            charged_bytes += extra_bytes

        self.num_open_calls += 1
        try:
            yield report_size
        finally:
            self.num_open_calls -= 1
            self._held_bytes -= charged_bytes
