"""The weights fingerprint: a digest of a model's weights that is the same for any sharding.

Workers compare fingerprints before they exchange KV. That catches checkpoints that were mixed up by
accident. It is no defence against one that was made to match.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from baton.errors import ConfigError

# The key is a tensor's name, and the first row and first column of the part that was read.
Checksums = dict[tuple[str, int, int], int]

_MODULUS = 1 << 16


def checksum(part: Tensor, rows: range) -> int:
    """Returns the checksum of a part of a tensor, which has these `rows` of the whole.

    The parts' checksums add up to the whole tensor's. A row's factor is odd, so no change to one
    word is lost.
    """
    words = part.view(torch.int8 if part.itemsize == 1 else torch.int16)
    row_sums = words.view(len(rows), -1).sum(1, dtype=torch.int16).cpu()
    factors = 2 * torch.arange(rows.start, rows.stop, rows.step) + 1
    return int((row_sums * factors).sum()) % _MODULUS


def compute_weights_fingerprint(rank_checksums: Iterable[Checksums]) -> str:
    """Digests all ranks' checksums. Raises ConfigError if two ranks differ on the same part."""
    parts: Checksums = {}
    totals: Counter[str] = Counter()
    for checksums in rank_checksums:
        for part, value in checksums.items():
            if parts.setdefault(part, value) != value:
                raise ConfigError(f"its ranks have different weights for {part[0]}")
    for (name, _, _), value in parts.items():
        totals[name] = (totals[name] + value) % _MODULUS
    return hashlib.sha256(repr(sorted(totals.items())).encode()).hexdigest()[:12]
