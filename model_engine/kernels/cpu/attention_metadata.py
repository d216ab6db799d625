"""Where a step's rows are in the KV blocks, and where a number is in a block."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import IntPtr, jit_helper, jit_or_python
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.interface import AttentionMetadata, Span
from model_engine.step_plan import NO_LORA


class Tile(NamedTuple):
    """Consecutive rows of one span."""

    first_row: int
    first_position: int
    num_rows: int
    span_start: int
    span_end: int
    num_encoded: int
    tree_slots_start: int  # the first position that is not at its own place, or the span's end
    table_start: int  # where its span's block table starts in `block_tables`


class Tiling(NamedTuple):
    tiles: list[Tile]
    slots: list[tuple[int, int]]  # for each row: its block, and its slot in that block
    # end to end, so that no kernel depends on a table width. Each follows its span's detour.
    block_tables: list[int]


def tile_spans(spans: Sequence[Span], tokens_per_block: int, rows_per_tile: int) -> Tiling:
    tiles, slots, block_tables = tiling = Tiling([], [], [])
    for span in spans:
        start, length, blocks, _, num_encoded, tree_slots = span
        end = start + length
        block_tables.extend(tree_slots)
        whole_span = start, end, num_encoded, end - len(tree_slots), len(block_tables)
        for offset in range(0, length, rows_per_tile):
            tiles.append(
                Tile(
                    len(slots) + offset,
                    start + offset,
                    min(rows_per_tile, length - offset),
                    *whole_span,
                )
            )
        for place in span.row_slots():
            slots.append((blocks[place // tokens_per_block], place % tokens_per_block))
        block_tables.extend(blocks)
    return tiling


TOKENS_PER_TILE = 8


class KvSlot(NamedTuple):
    block: int
    token: int


class QueryTile(NamedTuple):
    """A `tiling.Tile`, with its table's address."""

    first_row: int
    first_position: int
    num_tokens: int
    span_start: int
    span_end: int
    num_encoded: int
    tree_slots_start: int
    blocks: IntPtr  # the place of a position on the detour is at `position - span_end`


KvSlotPtr = Annotated[Any, KvSlot]
QueryTilePtr = Annotated[Any, QueryTile]


class StepSize(NamedTuple):
    """How much work a step is."""

    rows: int
    tiles: int = 0
    longest_context: int = 0  # rounded up, so that many steps have the same step_size
    has_loras: bool = False


class CpuAttentionMetadata(AttentionMetadata):
    """Its arrays keep their addresses, so that a recorded step can be replayed over other spans."""

    def __init__(self, max_rows: int, tokens_per_block: int) -> None:
        self._tokens_per_block = tokens_per_block
        self.step_size = StepSize(max_rows)
        self.slots = np.empty((max_rows, len(KvSlot._fields)), np.int64)
        self.tiles = np.empty((max_rows, len(QueryTile._fields)), np.int64)
        self.lora_slots = np.empty(max_rows, np.int64)  # of each row, if the step_size has any

    def fill(self, spans: Sequence[Span]) -> None:
        tiles, slots, blocks = tile_spans(spans, self._tokens_per_block, TOKENS_PER_TILE)
        self._blocks = np.array(blocks, np.int64)
        tables = self._blocks.ctypes.data
        self.slots[: len(slots)] = slots
        self.tiles[: len(tiles)] = [
            (*rows, tables + start * self._blocks.itemsize) for *rows, start in tiles
        ]
        if has_loras := any(span.lora_slot != NO_LORA for span in spans):
            self.lora_slots[: len(slots)] = [
                span.lora_slot for span in spans for _ in range(span.length)
            ]
        longest_context = next_power_of_two(
            max(max(span.start + span.length, span.num_encoded) for span in spans)
        )
        self.step_size = StepSize(len(slots), len(tiles), longest_context, has_loras)

    def count_tiles_before(self, row: int) -> int:
        return int(self.tiles[: self.step_size.tiles, 0].searchsorted(row))


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@jit_helper
def slab_stride(columns: int) -> int:
    return LANES if columns % LANES == 0 else columns


@jit_or_python
def slab_offset(step: int, column: int, depth: int, columns: int) -> int:
    """A slab is one head's keys or values in one block, laid out as the right operand of their product.

    Keys are [head size, tokens] and values [tokens, head size]. A slab is cut into panels if they are all whole.
    If not, a tile reads on past its end and drops the surplus lanes. That is why the pool ends with a spare block.
    """
    if columns % LANES:
        return step * columns + column
    return (column // LANES * depth + step) * LANES + column % LANES
