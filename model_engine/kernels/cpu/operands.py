"""How the operands of a product lie in memory.

Columns come in *panels* of LANES, and the depth that a product sums over comes in *segments* of up to LANES.
"""

from typing import Annotated, Any, NamedTuple

from model_engine.kernels.cpu.jit import FloatPtr, StoredPtr, jit_helper, jit_or_python
from model_engine.kernels.cpu.machine import LANES, UNIT
from model_engine.kernels.cpu.vectors import load_up_to, store

BAND_ROWS = UNIT.tile_shapes[0].rows
PANEL_STRIDE = BAND_ROWS * LANES


class BandedMatrix(NamedTuple):
    """Float32 [bands of rows, panels, BAND_ROWS, LANES], so that a tile reads its rows in one sweep.

    It is the left operand and the result. As the left operand, its panels match the right one's segments.
    """

    data: FloatPtr
    num_panels: int


class MatrixSlice(NamedTuple):
    """A panel or a segment of a stored matrix."""

    offset: int
    length: int


SlicePtr = Annotated[Any, MatrixSlice]


class StoredMatrix(NamedTuple):
    """The right operand: weights, keys or values. Its pieces can lie anywhere, as KV blocks do.

    Step `k` of a segment has a panel's numbers at `data + panel.offset + segment.offset + k * stride`. All LANES are
    read even if the panel is shorter. Both lists of pieces must go on for as far as is prefetched ahead.
    """

    data: StoredPtr
    stride: int
    panels: SlicePtr
    num_panels: int
    segments: SlicePtr
    num_segments: int
    panels_ahead: int
    segments_ahead: int


class GroupScales(NamedTuple):
    """Of a weight in 8 bits. A group is some segments, whose sum is scaled as one."""

    data: FloatPtr  # [panels, groups, LANES]
    num_groups: int
    segments_per_group: int


@jit_helper
def row_pointer(matrix: BandedMatrix, row: int) -> FloatPtr:
    """The row's first panel. Each next one is PANEL_STRIDE further."""
    return matrix.data + (
        row // BAND_ROWS * matrix.num_panels * PANEL_STRIDE + row % BAND_ROWS * LANES
    )


@jit_helper
def from_panel(matrix: BandedMatrix, panel: int) -> BandedMatrix:
    return BandedMatrix(matrix.data + panel * PANEL_STRIDE, matrix.num_panels)


@jit_helper
def pack_bands(source: FloatPtr, rows: int, width: int, target: BandedMatrix) -> None:
    for first_row in range(0, rows, BAND_ROWS):
        band = row_pointer(target, first_row)
        for panel in range(target.num_panels):
            column = panel * LANES
            for row in range(min(BAND_ROWS, rows - first_row)):
                numbers = load_up_to(source + ((first_row + row) * width + column), width - column)
                store(band + (panel * PANEL_STRIDE + row * LANES), numbers)


@jit_or_python
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


@jit_or_python
def banded_size(rows: int, num_panels: int) -> int:
    return ceil_div(rows, BAND_ROWS) * num_panels * PANEL_STRIDE
