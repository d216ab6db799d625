"""The micro-kernel under every product: a tile of outputs kept in vector registers.

Each output is one chain of fused multiply-adds, in order of depth. So its bits depend neither on the tile's shape
nor on its place in the tile, and that is what makes the back end batch-invariant. A weight in 8 bits has a chain
for each group of inputs, and one more that adds the groups up, each times its scale.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from model_engine.kernels.cpu.dtypes import emit_evens_then_odds, emit_reorder, emit_widened_load
from model_engine.kernels.cpu.jit import BFLOAT16, jit_inlined
from model_engine.kernels.cpu.machine import AVX2, LANES, UNIT, TileShape
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    GroupScales,
    StoredMatrix,
    ceil_div,
    row_pointer,
)
from model_engine.kernels.cpu.pointers import emit_prefetch
from model_engine.kernels.cpu.vectors import FLOATS, emit_fma, emit_load, emit_splat, emit_store

_INT64 = ir.IntType(64)
_LINE_BYTES = 64
_LOW_TILE_ROWS = 3  # such tiles wait for memory, so they prefetch every line, evenly spaced


def tile_row(may_read_before: bool) -> Any:
    """Makes an intrinsic that computes the tallest tiles that fit in `rows`, across all panels, and gives their height.

    Tiles that read the same numbers take turns to prefetch the next ones. `turn` is (this one, how many there are).
    """

    @intrinsic
    def compute(
        typing_context: Any,
        left: Any,
        right: Any,
        out: Any,
        rows: Any,
        accumulate: Any,
        turn: Any,
        scales: Any,
    ) -> Any:
        def emit(
            context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
        ) -> ir.Value:
            left_row, right_value, out_row, num_rows, accumulates, turn_value, scales_value = (
                arguments
            )
            matrix = _fields(builder, right, right_value)
            dtype = right[0].dtype
            is_scaled = dtype.bitwidth == 8 and scales != types.none
            own_scales = _fields(builder, scales, scales_value) if is_scaled else None
            emitter = _TileEmitter(builder, matrix, own_scales, dtype, may_read_before)
            lines = emitter.lines_to_prefetch(*cgutils.unpack_tuple(builder, turn_value))
            height = cgutils.alloca_once_value(builder, _INT64(0))
            for shape in UNIT.tile_shapes:
                undecided = builder.icmp_signed("==", builder.load(height), _INT64(0))
                fits = builder.icmp_signed(">=", num_rows, _INT64(shape.rows))
                with builder.if_then(builder.and_(undecided, fits)):
                    with cgutils.for_range_slice(
                        builder, _INT64(0), matrix.num_panels, _INT64(shape.panels)
                    ) as loop:
                        emitter.tile(shape, left_row, out_row, loop[0], accumulates, lines)
                    builder.store(_INT64(shape.rows), height)
            return builder.load(height)

        return types.int64(left, right, out, types.int64, types.boolean, turn, scales), emit

    return compute


def _fields(builder: ir.IRBuilder, struct: Any, value: ir.Value) -> SimpleNamespace:
    return SimpleNamespace(
        **dict(zip(struct.fields, cgutils.unpack_tuple(builder, value), strict=True))
    )


class _TileEmitter:
    """Writes LLVM code. `right` has the fields of an `operands.StoredMatrix`, and `scales` those of its GroupScales."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        right: Any,
        scales: Any,
        dtype: types.Type,
        may_read_before: bool,
    ) -> None:
        self._builder = builder
        self._right = right
        self._scales = scales
        self._dtype = dtype
        self._may_read_before = may_read_before
        self._evens_first = dtype == BFLOAT16 and UNIT == AVX2
        self._line = _LINE_BYTES * 8 // dtype.bitwidth

    def lines_to_prefetch(self, turn: ir.Value, turns: ir.Value) -> tuple[ir.Value, ir.Value]:
        """This turn's part of the cache lines where a panel crosses a segment, as a range."""
        builder = self._builder
        lines = _INT64(LANES * LANES // self._line)
        first, last = (
            builder.udiv(builder.mul(each, lines), turns)
            for each in (turn, builder.add(turn, _INT64(1)))
        )
        return first, last

    def tile(
        self,
        shape: TileShape,
        left: ir.Value,
        out: ir.Value,
        first_panel: ir.Value,
        accumulate: ir.Value,
        lines: Any,
    ) -> None:
        builder = self._builder
        right = self._right
        # A tile that is wider than what remains computes the last panel more than once.
        last_panel = builder.sub(right.num_panels, _INT64(1))
        panels = [
            self._minimum(builder.add(first_panel, _INT64(index)), last_panel)
            for index in range(shape.panels)
        ]
        out_panels = [self._at(out, builder.mul(panel, _INT64(PANEL_STRIDE))) for panel in panels]
        sums = [
            [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(shape.rows)]
            for _ in panels
        ]
        cells = [
            (total, self._at(out_panel, row * LANES))
            for column, out_panel in zip(sums, out_panels, strict=True)
            for row, total in enumerate(column)
        ]
        starts = [self._piece(right.data, right.panels, panel)[0] for panel in panels]
        later = [
            self._piece(right.data, right.panels, builder.add(panel, right.panels_ahead))[0]
            for panel in panels
        ]

        def add_segments(first: ir.Value, end: ir.Value) -> None:
            with cgutils.for_range(builder, end, start=first) as segment:
                later_segment = builder.add(segment.index, right.segments_ahead)
                upcoming = [self._piece(panel, right.segments, later_segment)[0] for panel in later]
                if shape.rows > _LOW_TILE_ROWS:
                    self._prefetch(upcoming, lines)
                    upcoming = []
                factors = self._at(left, builder.mul(segment.index, _INT64(PANEL_STRIDE)))
                self._add_segment(sums, factors, starts, segment.index, upcoming)

        if self._scales:
            self._add_groups(cells, panels, add_segments)
            return
        with builder.if_then(accumulate):
            for total, address in cells:
                builder.store(self._reordered(emit_load(builder, address), undo=False), total)
        add_segments(_INT64(0), right.num_segments)
        for total, address in cells:
            emit_store(builder, address, self._reordered(builder.load(total), undo=True))

    def _add_groups(
        self, cells: list[Any], panels: list[ir.Value], add_segments: Callable[..., None]
    ) -> None:
        """The registers hold a group's sums, so the totals are on the stack."""
        builder = self._builder
        scales = self._scales
        rows = len(cells) // len(panels)
        totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in cells]
        with cgutils.for_range(builder, scales.num_groups) as group:
            first = builder.mul(group.index, scales.segments_per_group)
            add_segments(
                first,
                self._minimum(
                    builder.add(first, scales.segments_per_group), self._right.num_segments
                ),
            )
            for index, ((group_sum, _), total) in enumerate(zip(cells, totals, strict=True)):
                if index % rows == 0:
                    entry = builder.add(
                        builder.mul(panels[index // rows], scales.num_groups), group.index
                    )
                    address = self._at(scales.data, builder.mul(entry, _INT64(LANES)))
                    ahead = builder.mul(
                        self._right.panels_ahead, builder.mul(scales.num_groups, _INT64(LANES))
                    )
                    emit_prefetch(builder, self._at(address, ahead))
                    scale = emit_load(builder, address)
                builder.store(
                    emit_fma(builder, builder.load(group_sum), scale, builder.load(total)), total
                )
                builder.store(FLOATS(None), group_sum)
        for (_, address), total in zip(cells, totals, strict=True):
            emit_store(builder, address, builder.load(total))

    def _prefetch(self, starts: list[ir.Value], lines: tuple[ir.Value, ir.Value]) -> None:
        builder = self._builder
        with cgutils.for_range_slice(builder, *lines, _INT64(1)) as (line, _):
            for start in starts:
                emit_prefetch(builder, self._at(start, builder.mul(line, _INT64(self._line))))

    def _add_segment(
        self,
        sums: list[Any],
        factors: ir.Value,
        panels: list[ir.Value],
        segment: ir.Value,
        upcoming: list[ir.Value],
    ) -> None:
        builder = self._builder
        stride = self._right.stride
        starts, depths = zip(
            *(self._piece(panel, self._right.segments, segment) for panel in panels), strict=True
        )
        is_regular = builder.and_(
            *(builder.icmp_signed("==", size, _INT64(LANES)) for size in (depths[0], stride))
        )
        with builder.if_else(is_regular, likely=True) as (regular, irregular):
            # unrolled, with constant offsets, so that almost every instruction is a load or an FMA
            with regular:
                for step in range(LANES):
                    for start in upcoming if step * LANES % self._line == 0 else []:
                        emit_prefetch(builder, self._at(start, step * LANES))
                    self._add_step(
                        sums,
                        self._at(factors, step),
                        [self._at(start, step * LANES) for start in starts],
                    )
                    # No instruction, but it stops LLVM from hoisting later steps' loads until the sums spill.
                    builder.fence("seq_cst", "singlethread")
            with irregular, cgutils.for_range(builder, depths[0]) as loop:
                offset = builder.mul(loop.index, stride)
                self._add_step(
                    sums,
                    self._at(factors, loop.index),
                    [self._at(start, offset) for start in starts],
                )

    def _add_step(self, sums: list[Any], factors: ir.Value, panels: list[ir.Value]) -> None:
        builder = self._builder
        is_wide = len(panels) > len(sums[0])

        @cache
        def numbers(panel: int) -> ir.Value:
            if not self._evens_first:
                return emit_widened_load(builder, panels[panel], self._dtype)
            # With several panels there are few rows, and the tile waits for its loads.
            return emit_evens_then_odds(
                builder, panels[panel], self._may_read_before and len(panels) == 1
            )

        @cache
        def factor(row: int) -> ir.Value:
            return emit_splat(builder, builder.load(self._at(factors, row * LANES)))

        # The shorter side's operands stay in registers while the longer side's pass through.
        cells = list(product(range(len(panels)), range(len(sums[0]))))
        for panel, row in cells if is_wide else sorted(cells, key=lambda cell: cell[1]):
            total = sums[panel][row]
            builder.store(
                emit_fma(builder, numbers(panel), factor(row), builder.load(total)), total
            )

    def _piece(
        self, base: ir.Value, pieces: ir.Value, index: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Where an `operands.Piece` starts, and its length."""
        offset, length = cgutils.unpack_tuple(
            self._builder, self._builder.load(self._at(pieces, index))
        )
        return self._at(base, offset), length

    def _reordered(self, vector: ir.Value, undo: bool) -> ir.Value:
        return emit_reorder(self._builder, vector, undo) if self._evens_first else vector

    def _at(self, pointer: ir.Value, offset: Any) -> ir.Value:
        return self._builder.gep(pointer, [_INT64(offset) if isinstance(offset, int) else offset])

    def _minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)


def make_band_matmul(may_read_before: bool) -> Any:
    """`may_read_before` promises that the number before the right operand's first can be read."""
    compute_tiles = tile_row(may_read_before)

    @jit_inlined
    def multiply_band(
        left: BandedMatrix,
        right: StoredMatrix,
        out: BandedMatrix,
        band: int,
        rows: int,
        accumulate: bool,
        scales: GroupScales | None,
    ) -> None:
        """`out = left @ right`, or `out += left @ right`, for one of the bands that cover `rows`.

        `scales` apply only to a right operand in 8 bits, and not with `accumulate`.
        """
        row = band * BAND_ROWS
        end = min(rows, (band + 1) * BAND_ROWS)
        turn = (band, ceil_div(rows, BAND_ROWS))
        while row < end:
            row += compute_tiles(
                row_pointer(left, row),
                right,
                row_pointer(out, row),
                end - row,
                accumulate,
                turn,
                scales,
            )

    return multiply_band
