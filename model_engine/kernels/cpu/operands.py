"""How the operands of a product lie in memory.

Columns come in *strips* of LANES, and the depth that a product sums over comes in *segments* of up to LANES.
"""

from typing import Annotated, Any, NamedTuple

from model_engine.kernels.cpu.jit import Floats, Stored, helper, shared
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.vectors import load_up_to, store

BAND_ROWS = UNIT.tile_shapes[0].rows
STRIP_STRIDE = BAND_ROWS * LANES


class Banded(NamedTuple):
    """Float32 [bands of rows, strips, BAND_ROWS, LANES], so that a tile reads its rows in one sweep.

    It is the left operand and the result. As the left operand, its strips match the right one's segments.
    """

    data: Floats
    num_strips: int


class MatrixSlice(NamedTuple):
    """A strip or a segment of a stored matrix."""

    offset: int
    length: int


Pieces = Annotated[Any, MatrixSlice]


class StoredMatrix(NamedTuple):
    """The right operand: weights, keys or values. Its pieces can lie anywhere, as KV blocks do.

    Step `k` of a segment has a strip's numbers at `data + strip.offset + segment.offset + k * stride`. All LANES are
    read even if the strip is shorter. Both lists of pieces must go on for as far as is prefetched ahead.
    """

    data: Stored
    stride: int
    strips: Pieces
    num_strips: int
    segments: Pieces
    num_segments: int
    strips_ahead: int
    segments_ahead: int


class Scales(NamedTuple):
    """Of a weight in 8 bits. A group is some segments, whose sum is scaled as one."""

    data: Floats  # [strips, groups, LANES]
    num_groups: int
    segments_per_group: int


@helper
def row_of(matrix: Banded, row: int) -> Floats:
    """The row's first strip. Each next one is STRIP_STRIDE further."""
    return matrix.data + (
        row // BAND_ROWS * matrix.num_strips * STRIP_STRIDE + row % BAND_ROWS * LANES
    )


@helper
def from_strip(matrix: Banded, strip: int) -> Banded:
    return Banded(matrix.data + strip * STRIP_STRIDE, matrix.num_strips)


@helper
def copy_to_bands(source: Floats, rows: int, width: int, target: Banded) -> None:
    for first_row in range(0, rows, BAND_ROWS):
        band = row_of(target, first_row)
        for strip in range(target.num_strips):
            column = strip * LANES
            for row in range(min(BAND_ROWS, rows - first_row)):
                numbers = load_up_to(source + ((first_row + row) * width + column), width - column)
                store(band + (strip * STRIP_STRIDE + row * LANES), numbers)


@shared
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


@shared
def banded_size(rows: int, num_strips: int) -> int:
    return ceil_div(rows, BAND_ROWS) * num_strips * STRIP_STRIDE
