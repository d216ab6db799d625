"""Where a step's rows live in the cache, laid out for the kernels to read."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.interface import Span
from model_engine.kernels.tiling import tile_spans

ROWS_PER_TILE = 64


class Paging(NamedTuple):
    """Spans are cut into tiles of rows. The tensors are flat int32, on the device."""

    tiles: Tensor  # for each tile: first row, first position, number of rows, and where its block table starts
    slots: Tensor  # for each row: block, and slot in that block
    block_tables: Tensor  # end to end, so that no kernel depends on a table width
    num_tiles: int
    longest_tile_rows: int


def plan_paging(spans: Sequence[Span], tokens_per_block: int, device: torch.device) -> Paging:
    tiles, slots, block_tables = tile_spans(spans, tokens_per_block, ROWS_PER_TILE)
    parts = [list(chain.from_iterable(tiles)), list(chain.from_iterable(slots)), block_tables]
    # One copy carries all three. CUDA stages pageable memory before returning, so the host array need not outlive it.
    packed = torch.from_numpy(np.fromiter(chain(*parts), np.int32)).to(device, non_blocking=True)
    device_tiles, device_slots, device_tables = packed.split_with_sizes([len(part) for part in parts])
    longest_tile_rows = max((tile.num_rows for tile in tiles), default=0)
    return Paging(device_tiles, device_slots, device_tables, len(tiles), longest_tile_rows)
