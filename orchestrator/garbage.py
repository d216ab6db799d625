"""Keeps Python's cycle collector out of the way of streams."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000  # more than one step of a thousand streams keeps alive


@contextmanager
def lighter_collections() -> Iterator[None]:
    """Exempts all that exists now, because walking all of torch and transformers would stall every stream."""
    thresholds, was_frozen = gc.get_threshold(), gc.get_freeze_count() > 0
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if not was_frozen:
            gc.unfreeze()
