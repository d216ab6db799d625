"""A product of operands, tile by tile."""

from typing import Any

from model_engine.kernels.cpu.jit import inlined
from model_engine.kernels.cpu.operands import BAND_ROWS, Banded, Scales, StoredMatrix, ceil_div, row_of
from model_engine.kernels.cpu.tile import tile_row


def multiplier(may_read_before: bool) -> Any:
    """`may_read_before` promises that the number before the right operand's first can be read."""
    compute_tiles = tile_row(may_read_before)

    @inlined
    def multiply_band(
        left: Banded, right: StoredMatrix, out: Banded, band: int, rows: int, accumulate: bool, scales: Scales | None
    ) -> None:
        """`out = left @ right`, or `out += left @ right`, for one of the bands that cover `rows`.

        `scales` apply only to a right operand in 8 bits, and not with `accumulate`.
        """
        row, end, turn = band * BAND_ROWS, min(rows, (band + 1) * BAND_ROWS), (band, ceil_div(rows, BAND_ROWS))
        while row < end:
            row += compute_tiles(row_of(left, row), right, row_of(out, row), end - row, accumulate, turn, scales)

    return multiply_band
