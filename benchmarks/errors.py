"""How a benchmark stops when its figures would be wrong."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import BatonError


class BenchmarkError(Exception):
    """A server did not start, or did not do the work that it was asked for."""


@contextmanager
def clean_exit() -> Iterator[None]:
    """Gives one message instead of a traceback. SIGTERM unwinds like Ctrl-C, so that servers are stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (BenchmarkError, BatonError) as error:
        sys.exit(f"error: {error}")
    except ExceptionGroup as group:  # from a check in a request's asyncio task
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if not isinstance(first, BenchmarkError):
            raise
        sys.exit(f"error: {first}")
    except KeyboardInterrupt:
        sys.exit(130)
