"""Where a step's rows live in the cache, as int32 that the kernels read: entries for the rows, and the block tables.

The kernels learn everything about a step from those, so one CUDA graph serves every step that fits its shape. An eager
step uploads both as one array. A graph's block tables stay on the device between steps.

Counting back from a span's block table, there are the span's number of encoded places, the first position of its
detour (or _NO_DETOUR), and a block and a slot for each position of the detour.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from model_engine.kernels.interface import AttentionMetadata, Span

ROWS_PER_TILE = 32
SEGMENT_KEYS = 512  # see attention.py
_HEADER_SIZE = 2
_NO_TREE_SLOTS = 1 << 30  # past every position


class AttentionMetadataShape(NamedTuple):
    """How much there is of each part. Spans of one row are *decodes*; the others are cut into *tiles*."""

    rows: int
    decodes: int
    tiles: int
    segments: int  # of all the decodes' contexts
    blocks: int  # with all that comes before each table
    # Attention is compiled with these only where they are needed. With them, it also serves spans that have none.
    has_encoded: bool = False
    has_tree_slots: bool = False

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "AttentionMetadataShape":
        rows = decodes = tiles = segments = blocks = num_encoded = num_detoured = 0
        for span in spans:
            rows += span.length
            if span.length == 1:
                decodes += 1
                segments += _count_segments(span)
            else:
                tiles += -(-span.length // ROWS_PER_TILE)
            blocks += _HEADER_SIZE + len(span.blocks)
            num_encoded += span.num_encoded
            num_detoured += len(span.tree_slots)
        blocks += 2 * num_detoured
        return cls(
            rows,
            decodes,
            tiles,
            segments,
            blocks,
            has_encoded=num_encoded > 0,
            has_tree_slots=num_detoured > 0,
        )

    def holds(self, other: "AttentionMetadataShape") -> bool:
        return all(room >= needed for room, needed in zip(self, other, strict=True))

    @property
    def part_sizes(self) -> list[int]:
        """Whole multiples of 16 bytes, because Triton compiles a kernel again for a pointer that is not aligned."""
        return [-(-self.rows // 4) * 4] * 4 + [4 * self.decodes, 4 * self.tiles]


@dataclass(slots=True)
class CudaAttentionMetadata(AttentionMetadata):
    """On the device. Unused entries are -1."""

    shape: AttentionMetadataShape
    positions: Tensor  # for each row
    places: Tensor  # for each row: where in its sequence its K and V go
    table_starts: Tensor  # for each row: where its block table starts in `block_tables`
    lora_slots: Tensor  # for each row
    # for each: row, position, table start, and how many segments the decodes before it have
    decodes: Tensor
    tiles: Tensor  # for each: first row, first position, table start, and number of rows
    block_tables: Tensor  # end to end, so that no kernel depends on a table width

    @classmethod
    def within(
        cls, packed: Tensor, shape: AttentionMetadataShape, block_tables: Tensor | None = None
    ) -> "CudaAttentionMetadata":
        """Views of `packed`. The block tables are the rest of it, unless they are given."""
        *parts, rest = packed.split([*shape.part_sizes, len(packed) - sum(shape.part_sizes)])
        parts.append(rest if block_tables is None else block_tables)
        return cls(shape, *parts)


def pack_attn_metadata(
    spans: Sequence[Span], shape: AttentionMetadataShape, tokens_per_block: int
) -> np.ndarray:
    """The whole array, with a copy of every block table."""
    block_tables: list[int] = []
    table_starts = []
    for span in spans:
        block_tables += table_header(span, tokens_per_block)
        table_starts.append(len(block_tables))
        block_tables += span.blocks
    return np.array(pack_rows(spans, table_starts, shape) + block_tables, np.int32)


def table_header(span: Span, tokens_per_block: int) -> tuple[int, ...]:
    """What comes before a span's block table. Without a detour it is the same at every step."""
    if not span.tree_slots:
        return _NO_TREE_SLOTS, span.num_encoded
    header: list[int] = []
    for place in reversed(span.tree_slots):
        header += place % tokens_per_block, span.blocks[place // tokens_per_block]
    return *header, span.start + span.length - len(span.tree_slots), span.num_encoded


def pack_rows(
    spans: Sequence[Span], table_starts: Sequence[int], shape: AttentionMetadataShape
) -> list[int]:
    """All the parts but the block tables, given where each span's table starts."""
    positions: list[int] = []
    places: list[int] = []
    row_table_starts: list[int] = []
    lora_slots: list[int] = []
    decodes: list[int] = []
    tiles = []
    num_segments = 0
    for span, table_start in zip(spans, table_starts, strict=True):
        start, length, _, lora_slot, _, _ = span
        row = len(positions)
        if length == 1:
            decodes += row, start, table_start, num_segments
            num_segments += _count_segments(span)
        else:
            for offset in range(0, length, ROWS_PER_TILE):
                tiles.append(
                    (row + offset, start + offset, table_start, min(ROWS_PER_TILE, length - offset))
                )
        positions += range(start, start + length)
        places += span.row_slots()
        row_table_starts += [table_start] * length
        lora_slots += [lora_slot] * length
    # the longest work first, so that the multiprocessors finish together
    tiles.sort(key=lambda tile: -tile[1])
    parts = [positions, places, row_table_starts, lora_slots, decodes, list(chain(*tiles))]
    packed: list[int] = []
    for part, size in zip(parts, shape.part_sizes, strict=True):
        packed += part
        packed += [-1] * (size - len(part))
    return packed


def _count_segments(decode: Span) -> int:
    """For either kind of attention."""
    return max(decode.start, decode.num_encoded - 1) // SEGMENT_KEYS + 1
