"""Copies of growing lists of integers, such as block tables, that stay on the device from step to step."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from model_engine.kernels.upload import upload

# A header to store in front of the items, the items, and how many of them are needed. If that is more than there
# are, the rest only get room, and the caller writes them on the device.
ListPrefix = tuple[tuple[int, ...], Sequence[int], int]

# a copy has room for this many times its size, and is made anew when it outgrows that
_GROWTH = 1.25
_LEAST_SPARE = 8


@dataclass(slots=True)
class _Copy:
    items: Sequence[int]  # held, so that no other list can get its id()
    start: int
    room: int
    length: int


class DeviceLists:
    """Uploads only the items that a list has gained since it was last seen, so a step's cost is flat in its length.

    A list is known by its identity, and an item must not change once it has been uploaded. Nothing is freed: when
    `buffer` is full, it is refilled from its start with the lists of that call alone. That is safe because uploads and
    kernels share a stream.
    """

    def __init__(self, device: torch.device, max_lists: int, max_items: int) -> None:
        """The limits are for one call of `update`, and `max_items` counts the headers too."""
        self.max_lists = max_lists
        self.max_items = max_items
        # Twice what a call can need, so that a refill costs no more than the uploads since the last one.
        self._size = 2 * (int(_GROWTH * max_items) + _LEAST_SPARE * max_lists)
        self.buffer = torch.full((self._size,), -1, dtype=torch.int32, device=device)
        self._device = device
        self._num_used = 0
        self._copies: dict[tuple[int, tuple[int, ...]], _Copy] = {}

    def update(self, prefixes: Sequence[ListPrefix]) -> list[int]:
        """Brings each list's copy up to date, and gives the index in `buffer` of its first item."""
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
        """Gives each list's start, and what `buffer` lacks, if anything: a row of indices and a row of values."""
        starts = []
        indices: list[int] = []  # of single items, which is all that a decode adds
        values: list[int] = []
        runs = []
        for header, items, length in prefixes:
            key = id(items), header
            copy = self._copies.get(key)
            if copy is None or length > copy.room:
                start = self._num_used + len(header)
                copy = self._copies[key] = _Copy(
                    items, start, int(_GROWTH * length) + _LEAST_SPARE, length
                )
                runs.append(_run_at(self._num_used, [*header, *items[:length]]))
                self._num_used = start + copy.room
            elif length == copy.length + 1:
                # or else a kernel writes this item, as with a token that is still being drawn
                if length <= len(items):
                    indices.append(copy.start + copy.length)
                    values.append(items[copy.length])
                copy.length = length
            elif length > copy.length:
                runs.append(_run_at(copy.start + copy.length, items[copy.length : length]))
                copy.length = length
            starts.append(copy.start)
        if values:
            runs.append(np.array([indices, values], np.int32))
        return starts, np.concatenate(runs, axis=1) if runs else None


def _run_at(first_index: int, values: Sequence[int]) -> np.ndarray:
    run = np.empty((2, len(values)), np.int32)
    run[0] = np.arange(first_index, first_index + len(values))
    run[1] = array("i", values)
    return run
