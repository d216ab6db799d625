"""Where a step's rows live in the cache, laid out for the kernels to read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.interface import Span

ROWS_PER_TILE = 64


class Paging(NamedTuple):
    """Spans are cut into tiles of rows. The tensors are flat int32, on the device."""

    tiles: Tensor  # for each tile: first row, first position, number of rows, and where its block table starts
    slots: Tensor  # for each row: block, and slot in that block
    block_tables: Tensor  # end to end, so that no kernel depends on a table width
    num_tiles: int
    longest_tile_rows: int


def plan_paging(spans: Sequence[Span], tokens_per_block: int, device: torch.device) -> Paging:
    tiles: list[int] = []
    slots: list[int] = []
    block_tables: list[int] = []
    first_row = 0
    for start, length, blocks in spans:
        for offset in range(0, length, ROWS_PER_TILE):
            tiles += first_row + offset, start + offset, min(ROWS_PER_TILE, length - offset), len(block_tables)
        for position in range(start, start + length):
            slots += blocks[position // tokens_per_block], position % tokens_per_block
        block_tables.extend(blocks)
        first_row += length

    # One copy carries all three. CUDA stages pageable memory before returning, so the host array need not outlive it.
    packed = torch.from_numpy(np.array(tiles + slots + block_tables, dtype=np.int32)).to(device, non_blocking=True)
    device_tiles, device_slots, device_tables = packed.split_with_sizes([len(tiles), len(slots), len(block_tables)])
    return Paging(device_tiles, device_slots, device_tables, len(tiles) // 4, max(tiles[2::4], default=0))
