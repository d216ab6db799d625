"""Tunes Python's garbage collector, so that its pauses do not stall streamed tokens."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# This is more young objects than one step of a thousand streams keeps alive.
_YOUNG_THRESHOLD = 50_000

_lock = threading.Lock()
# Each open context has saved one entry here. The first is the program's own thresholds.
_saved_thresholds: list[tuple[int, ...]] = []


@contextmanager
def reduce_gc_pauses() -> Iterator[None]:
    """Freezes all objects that exist now, and makes young collections rarer.

    A collection that walked all of torch and transformers would stall every stream. The contexts of
    several clusters may overlap, and end in any order. The last one to end undoes the tuning.
    """
    with _lock:
        _saved_thresholds.append(gc.get_threshold())
        gc.freeze()
        gc.set_threshold(_YOUNG_THRESHOLD)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_saved_thresholds.pop())
            if not _saved_thresholds:
                gc.unfreeze()
