"""Runs a model's tower, and keeps what it gave for a prompt's later chunks and for later prompts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.kernels.upload import upload

Tower = TypeVar("Tower", bound=Callable[[Sequence[MultiModalItem]], list[Tensor]])

_MOST_BYTES = 128 << 20  # or one step's, if that is more


class EncoderCache(Generic[Tower]):
    def __init__(self, load: Callable[[], Tower], loads_now: bool) -> None:
        self._load = load
        self._tower = load() if loads_now else None
        self._rows: dict[bytes, Tensor] = {}  # by digest, the one that was used longest ago first
        self._num_bytes = 0

    @property
    def tower(self) -> Tower:
        """A generation worker needs it only if it has to compute a prompt after all."""
        if self._tower is None:
            self._tower = self._load()
        return self._tower

    def rows_of(self, media: Iterable[MultiModalItem]) -> dict[bytes, Tensor]:
        wanted = {mm_item.digest: mm_item for mm_item in media}
        if missing := [mm_item for digest, mm_item in wanted.items() if digest not in self._rows]:
            for mm_item, rows in zip(missing, self.tower(missing), strict=True):
                # Either way a copy, which does not keep its batch's memory.
                rows = (
                    rows[upload(np.flatnonzero(np.frombuffer(mm_item.kept, np.uint8)), rows.device)]
                    if mm_item.kept
                    else rows.clone()
                )
                self._rows[mm_item.digest] = rows
                self._num_bytes += rows.nbytes
        found = {digest: self._rows.pop(digest) for digest in wanted}
        while self._rows and self._num_bytes > _MOST_BYTES:
            self._num_bytes -= self._rows.pop(next(iter(self._rows))).nbytes
        self._rows |= found
        return found
