"""Keeps Python's cycle collector out of the way of streams."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000  # more than one step of a thousand streams keeps alive
_lock = threading.Lock()
_earlier_thresholds: list[tuple[int, ...]] = []  # one for each user; the first is the program's own


@contextmanager
def lighter_collections() -> Iterator[None]:
    """Exempts all that exists now, because walking all of torch and transformers would stall every stream.

    Clusters may overlap, and end in any order. The last one to end undoes this.
    """
    with _lock:
        _earlier_thresholds.append(gc.get_threshold())
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_earlier_thresholds.pop())
            if not _earlier_thresholds:
                gc.unfreeze()
