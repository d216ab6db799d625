"""The encoder cache: keeps an encoder's outputs for a prompt's later chunks, and later prompts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.kernels.upload import upload

# An encoder or a vision tower returns [rows, hidden size] for each item.
EncodeFn = Callable[[Sequence[MultiModalItem]], list[Tensor]]
EncoderT = TypeVar("EncoderT", bound=EncodeFn)

_MAX_BYTES = 128 << 20  # exceeded only if one step needs more


class EncoderCache(Generic[EncoderT]):
    """An encoder or a vision tower, with an LRU cache of its outputs by each item's digest.

    Without `preload`, the encoder is loaded on first use: a generation worker needs it only if it
    has to compute a prompt after all.
    """

    def __init__(self, load_encoder: Callable[[], EncoderT], preload: bool) -> None:
        self._load_encoder = load_encoder
        self._encoder = load_encoder() if preload else None
        self._outputs: dict[bytes, Tensor] = {}  # the least recently used first
        self._num_bytes = 0

    @property
    def encoder(self) -> EncoderT:
        if self._encoder is None:
            self._encoder = self._load_encoder()
        return self._encoder

    def get_or_encode(self, mm_items: Iterable[MultiModalItem]) -> dict[bytes, Tensor]:
        """Returns each item's output by its digest, and encodes those that are not cached."""
        items_by_digest = {mm_item.digest: mm_item for mm_item in mm_items}
        missing = [item for digest, item in items_by_digest.items() if digest not in self._outputs]
        if missing:
            for mm_item, rows in zip(missing, self.encoder(missing), strict=True):
                # Both branches copy the rows, so that the cache does not hold their whole batch.
                if mm_item.row_mask:
                    kept_rows = np.flatnonzero(np.frombuffer(mm_item.row_mask, np.uint8))
                    rows = rows[upload(kept_rows, rows.device)]
                else:
                    rows = rows.clone()
                self._outputs[mm_item.digest] = rows
                self._num_bytes += rows.nbytes
        # This step's outputs are taken out during eviction, and put back as the newest.
        outputs = {digest: self._outputs.pop(digest) for digest in items_by_digest}
        while self._outputs and self._num_bytes > _MAX_BYTES:
            oldest = next(iter(self._outputs))
            self._num_bytes -= self._outputs.pop(oldest).nbytes
        self._outputs |= outputs
        return outputs
