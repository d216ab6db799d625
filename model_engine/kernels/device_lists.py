"""Device copies of growing lists of integers, which stay there from step to step.

The CUDA graph runner keeps block tables in them, and the CUDA sampler keeps token histories.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from model_engine.kernels.upload import upload

# A header to store in front of the items, the items, and how many of them are needed. If that is
# more than there are, space is reserved for the rest, and the caller writes them on the device.
ListPrefix = tuple[tuple[int, ...], Sequence[int], int]

# A copy's capacity is this many times its length, plus a few items. A list that outgrows its
# capacity is copied again.
_GROWTH = 1.25
_MIN_SPARE_ITEMS = 8


@dataclass(slots=True)
class _ListCopy:
    """Where one list's copy is in the device buffer, and how much of the list it has."""

    items: Sequence[int]  # held, so that no other list can get its id()
    start: int
    capacity: int
    length: int


class DeviceLists:
    """One device buffer with copies of many lists, to which only their new items are uploaded.

    So a step's cost does not grow with a list's length. A list is known by its identity, and an
    item must not change once it has been uploaded. Nothing is freed: when `buffer` is full, it is
    refilled from its start with the lists of that call alone. That is safe because uploads and
    kernels share a stream.

    `max_lists` and `max_items` limit one call of `update`, and `max_items` counts the headers too.
    """

    def __init__(self, device: torch.device, max_lists: int, max_items: int) -> None:
        self.max_lists = max_lists
        self.max_items = max_items
        # The buffer is twice what a call can need, so that a refill costs no more than the uploads
        # since the last one.
        self._size = 2 * (int(_GROWTH * max_items) + _MIN_SPARE_ITEMS * max_lists)
        self.buffer = torch.full((self._size,), -1, dtype=torch.int32, device=device)
        self._device = device
        self._num_used = 0
        self._copies: dict[tuple[int, tuple[int, ...]], _ListCopy] = {}

    def update(self, prefixes: Sequence[ListPrefix]) -> list[int]:
        """Brings each list's copy up to date, and returns where its items start in `buffer`."""
        starts, writes = self._plan_writes(prefixes)
        if self._num_used > self._size:
            self._copies.clear()
            self._num_used = 0
            starts, writes = self._plan_writes(prefixes)
            assert self._num_used <= self._size, "the lists are past the limits"
        if writes is not None:
            indices, values = upload(writes, self._device).unbind()
            self.buffer.index_put_((indices,), values)
        return starts

    def _plan_writes(self, prefixes: Iterable[ListPrefix]) -> tuple[list[int], np.ndarray | None]:
        """Allocates space for the lists, and returns their starts and what `buffer` lacks.

        What it lacks, if anything, is an array with a row of indices and a row of values.
        """
        starts = []
        runs = []
        # A decode adds a single item. Those are gathered here, which is quicker than a run each.
        indices: list[int] = []
        values: list[int] = []
        for header, items, length in prefixes:
            key = id(items), header
            copy = self._copies.get(key)
            if copy is None or length > copy.capacity:
                start = self._num_used + len(header)
                capacity = int(_GROWTH * length) + _MIN_SPARE_ITEMS
                copy = _ListCopy(items, start, capacity, length)
                self._copies[key] = copy
                runs.append(_build_run(self._num_used, [*header, *items[:length]]))
                self._num_used = start + capacity
            elif length == copy.length + 1:
                # A kernel writes an item that the list lacks, such as a token still being sampled.
                if length <= len(items):
                    indices.append(copy.start + copy.length)
                    values.append(items[copy.length])
                copy.length = length
            elif length > copy.length:
                runs.append(_build_run(copy.start + copy.length, items[copy.length : length]))
                copy.length = length
            starts.append(copy.start)
        if values:
            runs.append(np.array([indices, values], np.int32))
        return starts, np.concatenate(runs, axis=1) if runs else None


def _build_run(first_index: int, values: Sequence[int]) -> np.ndarray:
    """Returns a row of consecutive indices from `first_index`, over a row of `values`."""
    run = np.empty((2, len(values)), np.int32)
    run[0] = np.arange(first_index, first_index + len(values))
    run[1] = array("i", values)
    return run
