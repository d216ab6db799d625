"""Where a step's rows live in the cache, as one array of int32 that the kernels read.

The kernels learn everything about a step from that array. So one CUDA graph serves every step that fits its shape.

Counting back from a span's block table, the array has the span's number of encoded places, the first position of its
detour (or its end), and a block and a slot for each position of the detour.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from model_engine.kernels.interface import Span

ROWS_PER_TILE = 32
SEGMENT_KEYS = 512  # see attention.py
_HEADER_SIZE = 2


class PagingShape(NamedTuple):
    """How much there is of each part. Spans of one row are *decodes*; the others are cut into *tiles*."""

    rows: int
    decodes: int
    tiles: int
    segments: int  # of all the decodes' contexts
    blocks: int  # with all that comes before each table
    # Attention is compiled with these only where they are needed. With them, it also serves spans that have none.
    has_encoded: bool = False
    has_detours: bool = False

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "PagingShape":
        decodes = [span for span in spans if span.length == 1]
        return cls(
            rows=sum(span.length for span in spans),
            decodes=len(decodes),
            tiles=sum(-(-span.length // ROWS_PER_TILE) for span in spans if span.length > 1),
            segments=sum(map(_count_segments, decodes)),
            blocks=sum(2 * len(span.detour) + _HEADER_SIZE + len(span.blocks) for span in spans),
            has_encoded=any(span.num_encoded for span in spans),
            has_detours=any(span.detour for span in spans),
        )

    def holds(self, other: "PagingShape") -> bool:
        return all(room >= needed for room, needed in zip(self, other, strict=True))

    @property
    def part_sizes(self) -> list[int]:
        """Whole multiples of 16 bytes, because Triton compiles a kernel again for a pointer that is not aligned."""
        return [-(-self.rows // 4) * 4] * 4 + [4 * self.decodes, 4 * self.tiles]


class Paging(NamedTuple):
    """On the device. Unused entries are -1."""

    shape: PagingShape
    positions: Tensor  # for each row
    places: Tensor  # for each row: where in its sequence its K and V go
    table_starts: Tensor  # for each row: where its block table starts in `block_tables`
    lora_slots: Tensor  # for each row
    decodes: Tensor  # for each: row, position, table start, and how many segments the decodes before it have
    tiles: Tensor  # for each: first row, first position, table start, and number of rows
    block_tables: Tensor  # end to end, so that no kernel depends on a table width

    @classmethod
    def within(cls, packed: Tensor, shape: PagingShape) -> "Paging":
        return cls(shape, *packed.split([*shape.part_sizes, len(packed) - sum(shape.part_sizes)]))


def pack_paging(spans: Sequence[Span], shape: PagingShape, tokens_per_block: int) -> np.ndarray:
    positions: list[int] = []
    places: list[int] = []
    table_starts: list[int] = []
    lora_slots: list[int] = []
    block_tables: list[int] = []
    decodes, tiles, num_segments = [], [], 0
    for span in spans:
        start, length, blocks, lora_slot, num_encoded, detour = span
        places += span.row_places()
        for place in reversed(detour):
            block_tables += place % tokens_per_block, blocks[place // tokens_per_block]
        block_tables += start + length - len(detour), num_encoded
        row, table_start = len(positions), len(block_tables)
        if length == 1:
            decodes.append((row, start, table_start, num_segments))
            num_segments += _count_segments(span)
        else:
            for offset in range(0, length, ROWS_PER_TILE):
                tiles.append((row + offset, start + offset, table_start, min(ROWS_PER_TILE, length - offset)))
        positions += range(start, start + length)
        table_starts += [table_start] * length
        lora_slots += [lora_slot] * length
        block_tables += blocks
    tiles.sort(key=lambda tile: -tile[1])  # the longest work first, so that the multiprocessors finish together
    parts = [positions, places, table_starts, lora_slots, list(chain(*decodes)), list(chain(*tiles))]
    padded = [part + [-1] * (size - len(part)) for part, size in zip(parts, shape.part_sizes, strict=True)]
    return np.fromiter(chain(*padded, block_tables), np.int32)


def _count_segments(decode: Span) -> int:
    """For either kind of attention."""
    return max(decode.start, decode.num_encoded - 1) // SEGMENT_KEYS + 1
