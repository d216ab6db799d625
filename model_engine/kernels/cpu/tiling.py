"""Cuts a step's spans into the units of work that the tuned back ends hand out."""

from collections.abc import Sequence
from typing import NamedTuple

from model_engine.kernels.interface import Span


class Tile(NamedTuple):
    """Consecutive rows of one span."""

    first_row: int
    first_position: int
    num_rows: int
    table_start: int  # where its span's block table starts in `block_tables`


class Tiling(NamedTuple):
    tiles: list[Tile]
    slots: list[tuple[int, int]]  # for each row: its block, and its slot in that block
    block_tables: list[int]  # end to end, so that no kernel depends on a table width


def tile_spans(spans: Sequence[Span], tokens_per_block: int, rows_per_tile: int) -> Tiling:
    tiles, slots, block_tables = tiling = Tiling([], [], [])
    for start, length, blocks, *_ in spans:
        for offset in range(0, length, rows_per_tile):
            num_rows = min(rows_per_tile, length - offset)
            tiles.append(Tile(len(slots) + offset, start + offset, num_rows, len(block_tables)))
        for position in range(start, start + length):
            slots.append((blocks[position // tokens_per_block], position % tokens_per_block))
        block_tables.extend(blocks)
    return tiling
