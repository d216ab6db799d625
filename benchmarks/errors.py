"""The error that stops a benchmark whose figures would be wrong, and how it is reported."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import BatonError


class BenchmarkError(Exception):
    """The error for a server that did not start, or did not do the work that it was asked for."""


@contextmanager
def clean_exit() -> Iterator[None]:
    """Turns a BenchmarkError or BatonError into an exit with one message and no traceback.

    It also makes SIGTERM unwind like Ctrl-C, so that the benchmark's servers are stopped.
    """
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
