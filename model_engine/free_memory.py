"""Gives freed memory back to the operating system. glibc keeps it otherwise, so one burst would stay resident."""

import ctypes
import threading

_DELAY_S = 0.5

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
# held while a timer runs; nothing waits for it, since a finaliser may call
_is_due = threading.Lock()


def return_free_memory() -> None:
    if _malloc_trim:
        _malloc_trim(0)


def return_free_memory_soon() -> None:
    """For memory that is about to be freed. Any thread may call it, and calls that come close together count as one."""
    if not _is_due.acquire(blocking=False):
        return
    timer = threading.Timer(_DELAY_S, _return_due_memory)
    timer.daemon = True
    timer.start()


def _return_due_memory() -> None:
    _is_due.release()
    return_free_memory()
