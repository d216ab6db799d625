"""Returns freed heap memory to the operating system, with glibc's `malloc_trim`.

glibc keeps that memory otherwise, so one burst of allocations would stay resident. With another C
library, this module does nothing.
"""

import ctypes
import threading

_DELAY_S = 0.5

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
# This lock is held while a timer runs. Nothing waits for it, since a finaliser may be the caller.
_trim_scheduled = threading.Lock()


def return_free_memory() -> None:
    if _malloc_trim:
        _malloc_trim(0)


def return_free_memory_soon() -> None:
    """Schedules a trim after a short delay, for memory that is about to be freed.

    Any thread may call it, and calls that come close together share one trim.
    """
    if not _trim_scheduled.acquire(blocking=False):
        return
    timer = threading.Timer(_DELAY_S, _run_scheduled_trim)
    timer.daemon = True
    timer.start()


def _run_scheduled_trim() -> None:
    _trim_scheduled.release()
    return_free_memory()
