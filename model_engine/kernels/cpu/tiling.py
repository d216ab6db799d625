"""Cuts a step's spans into the units of work that the kernels hand out."""

from collections.abc import Sequence
from typing import NamedTuple

from model_engine.kernels.interface import Span


class Tile(NamedTuple):
    """Consecutive rows of one span."""

    first_row: int
    first_position: int
    num_rows: int
    span_start: int
    span_end: int
    num_encoded: int
    detour_start: int  # the first position that is not at its own place, or the span's end
    table_start: int  # where its span's block table starts in `block_tables`


class Tiling(NamedTuple):
    tiles: list[Tile]
    slots: list[tuple[int, int]]  # for each row: its block, and its slot in that block
    block_tables: list[int]  # end to end, so that no kernel depends on a table width. Each follows its span's detour.


def tile_spans(spans: Sequence[Span], tokens_per_block: int, rows_per_tile: int) -> Tiling:
    tiles, slots, block_tables = tiling = Tiling([], [], [])
    for span in spans:
        start, length, blocks, _, num_encoded, detour = span
        end = start + length
        block_tables.extend(detour)
        whole_span = start, end, num_encoded, end - len(detour), len(block_tables)
        for offset in range(0, length, rows_per_tile):
            tiles.append(Tile(len(slots) + offset, start + offset, min(rows_per_tile, length - offset), *whole_span))
        for place in span.row_places():
            slots.append((blocks[place // tokens_per_block], place % tokens_per_block))
        block_tables.extend(blocks)
    return tiling
