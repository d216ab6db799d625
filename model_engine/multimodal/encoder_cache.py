"""Runs a model's tower, and keeps what it gave for a prompt's later chunks and for later prompts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from baton.messages import Medium
from model_engine.kernels.upload import upload

Tower = TypeVar("Tower", bound=Callable[[Sequence[Medium]], list[Tensor]])

_MOST_BYTES = 128 << 20  # or one step's, if that is more


class TowerCache(Generic[Tower]):
    def __init__(self, load: Callable[[], Tower], loads_now: bool) -> None:
        self._load, self._tower = load, load() if loads_now else None
        self._rows: dict[bytes, Tensor] = {}  # by digest, the one that was used longest ago first
        self._num_bytes = 0

    @property
    def tower(self) -> Tower:
        """A generation worker needs it only if it has to compute a prompt after all."""
        if self._tower is None:
            self._tower = self._load()
        return self._tower

    def rows_of(self, media: Iterable[Medium]) -> dict[bytes, Tensor]:
        wanted = {medium.digest: medium for medium in media}
        if missing := [medium for digest, medium in wanted.items() if digest not in self._rows]:
            for medium, rows in zip(missing, self.tower(missing), strict=True):
                # Either way a copy, which does not keep its batch's memory.
                rows = (
                    rows[upload(np.flatnonzero(np.frombuffer(medium.kept, np.uint8)), rows.device)]
                    if medium.kept
                    else rows.clone()
                )
                self._rows[medium.digest] = rows
                self._num_bytes += rows.nbytes
        found = {digest: self._rows.pop(digest) for digest in wanted}
        while self._rows and self._num_bytes > _MOST_BYTES:
            self._num_bytes -= self._rows.pop(next(iter(self._rows))).nbytes
        self._rows |= found
        return found
