"""The GEMM micro-kernel under every CPU matmul, which keeps a tile of outputs in vector registers.

Kernels call it through `make_band_matmul`. The rest of the file emits its LLVM IR, unrolled for
each of the vector unit's tile shapes. `operands.py` defines *panel*, *segment* and *band*.

Each output is one chain of FMAs, in order of depth. So its bits depend neither on the tile's shape
nor on where in the tile it is, and that is what makes the back end batch-invariant. An 8-bit weight
has a chain for each group of inputs, and one more that adds up the groups, each times its scale.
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
_LINE_BYTES = 64  # of a cache line
# A tile of up to this many rows is memory-bound, so it prefetches every cache line itself, spaced
# evenly among its FMAs.
_MEMORY_BOUND_ROWS = 3


def make_band_matmul(may_read_before: bool) -> Any:
    """Returns `multiply_band`, for a kernel to call.

    `may_read_before` promises that the element before the right operand's first is readable, which
    allows a faster load of bfloat16 on AVX2.
    """
    compute_tiles = make_tile_row_intrinsic(may_read_before)

    @jit_inlined
    def multiply_band(
        left: BandedMatrix,
        right: StoredMatrix,
        out: BandedMatrix,
        band: int,
        num_rows: int,
        accumulate: bool,
        scales: GroupScales | None,
    ) -> None:
        """Computes one band of `out = left @ right`, or of `out += left @ right` if `accumulate`.

        `num_rows` counts the rows of all bands. `scales` apply only to an 8-bit right operand, and
        cannot be used with `accumulate`.
        """
        row = band * BAND_ROWS
        end = min(num_rows, (band + 1) * BAND_ROWS)
        prefetch_share = (band, ceil_div(num_rows, BAND_ROWS))
        while row < end:
            left_row = row_pointer(left, row)
            out_row = row_pointer(out, row)
            row += compute_tiles(
                left_row, right, out_row, end - row, accumulate, prefetch_share, scales
            )

    return multiply_band


def make_tile_row_intrinsic(may_read_before: bool) -> Any:
    """Returns an intrinsic that computes one row of tiles, across all the right operand's panels.

    The intrinsic uses the tallest tile shape that fits in `num_rows`, and returns its height.

    All bands read the same right operand, so they share the work of prefetching it.
    `prefetch_share` is (this band's index, the number of bands).
    """

    @intrinsic
    def compute_tiles(
        typing_context: Any,
        left: Any,
        right: Any,
        out: Any,
        num_rows: Any,
        accumulate: Any,
        prefetch_share: Any,
        scales: Any,
    ) -> Any:
        dtype = right[0].dtype
        is_scaled = dtype.bitwidth == 8 and scales != types.none

        def emit(
            context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]
        ) -> ir.Value:
            left_ir, right_ir, out_ir, num_rows_ir, accumulate_ir, share_ir, scales_ir = values
            matrix = _unpack_struct(builder, right, right_ir)
            group_scales = _unpack_struct(builder, scales, scales_ir) if is_scaled else None
            emitter = _TileEmitter(builder, matrix, group_scales, dtype, may_read_before)
            lines = emitter.lines_to_prefetch(*cgutils.unpack_tuple(builder, share_ir))
            height = cgutils.alloca_once_value(builder, _INT64(0))
            for shape in UNIT.tile_shapes:
                undecided = builder.icmp_signed("==", builder.load(height), _INT64(0))
                fits = builder.icmp_signed(">=", num_rows_ir, _INT64(shape.rows))
                with builder.if_then(builder.and_(undecided, fits)):
                    with cgutils.for_range_slice(
                        builder, _INT64(0), matrix.num_panels, _INT64(shape.panels)
                    ) as (first_panel, _):
                        emitter.emit_tile(shape, left_ir, out_ir, first_panel, accumulate_ir, lines)
                    builder.store(_INT64(shape.rows), height)
            return builder.load(height)

        parameters = left, right, out, types.int64, types.boolean, prefetch_share, scales
        return types.int64(*parameters), emit

    return compute_tiles


def _unpack_struct(builder: ir.IRBuilder, struct: Any, value: ir.Value) -> SimpleNamespace:
    """Returns the IR values of a NamedTuple's fields, by name. `struct` is its Numba type."""
    fields = zip(struct.fields, cgutils.unpack_tuple(builder, value), strict=True)
    return SimpleNamespace(**dict(fields))


class _TileEmitter:
    """The generator of a tile's LLVM IR. Its Python loops unroll, and its `cgutils` loops do not.

    `right` has the IR values of a `StoredMatrix`, and `scales` those of its `GroupScales`, if any.
    """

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
        # If this is set, the accumulators' lanes are in the order of `emit_evens_then_odds`.
        self._evens_first = dtype == BFLOAT16 and UNIT == AVX2
        self._elements_per_line = _LINE_BYTES * 8 // dtype.bitwidth

    def lines_to_prefetch(self, band: ir.Value, num_bands: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Returns the band's share of the cache lines in one segment of a panel, as a range."""
        builder = self._builder
        num_lines = _INT64(LANES * LANES // self._elements_per_line)
        next_band = builder.add(band, _INT64(1))
        first = builder.udiv(builder.mul(band, num_lines), num_bands)
        end = builder.udiv(builder.mul(next_band, num_lines), num_bands)
        return first, end

    def emit_tile(
        self,
        shape: TileShape,
        left: ir.Value,
        out: ir.Value,
        first_panel: ir.Value,
        accumulate: ir.Value,
        lines: tuple[ir.Value, ir.Value],
    ) -> None:
        """Emits one tile: its accumulators, the loop over the whole depth, and the stores."""
        builder = self._builder
        right = self._right
        # A tile that is wider than what remains computes the last panel more than once.
        last_panel = builder.sub(right.num_panels, _INT64(1))
        panels = [
            self._minimum(builder.add(first_panel, _INT64(index)), last_panel)
            for index in range(shape.panels)
        ]
        out_panels = [self._gep(out, builder.mul(panel, _INT64(PANEL_STRIDE))) for panel in panels]
        # The accumulators are indexed by panel, then by row. They start at zero.
        accumulators = [
            [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(shape.rows)]
            for _ in panels
        ]
        # A cell is an accumulator and the address of its output.
        cells = [
            (accumulator, self._gep(out_panel, row * LANES))
            for column, out_panel in zip(accumulators, out_panels, strict=True)
            for row, accumulator in enumerate(column)
        ]
        right_panels = [self._load_slice(right.data, right.panels, panel)[0] for panel in panels]
        later_panels = [
            self._load_slice(right.data, right.panels, builder.add(panel, right.panels_ahead))[0]
            for panel in panels
        ]

        def emit_segments(first: ir.Value, end: ir.Value) -> None:
            with cgutils.for_range(builder, end, start=first) as loop:
                later_segment = builder.add(loop.index, right.segments_ahead)
                to_prefetch = [
                    self._load_slice(panel, right.segments, later_segment)[0]
                    for panel in later_panels
                ]
                if shape.rows > _MEMORY_BOUND_ROWS:
                    self._emit_prefetches(to_prefetch, lines)
                    to_prefetch = []
                left_panel = self._gep(left, builder.mul(loop.index, _INT64(PANEL_STRIDE)))
                self._emit_segment(accumulators, left_panel, right_panels, loop.index, to_prefetch)

        if self._scales:
            self._emit_scaled_groups(cells, panels, emit_segments)
            return
        with builder.if_then(accumulate):
            for accumulator, address in cells:
                builder.store(self._reorder(emit_load(builder, address), undo=False), accumulator)
        emit_segments(_INT64(0), right.num_segments)
        for accumulator, address in cells:
            emit_store(builder, address, self._reorder(builder.load(accumulator), undo=True))

    def _emit_scaled_groups(
        self, cells: list[Any], panels: list[ir.Value], emit_segments: Callable[..., None]
    ) -> None:
        """Emits the loop over an 8-bit weight's groups, and the stores of their scaled total.

        The accumulators of one group fill the registers, so the totals are on the stack.
        """
        builder = self._builder
        scales = self._scales
        num_rows = len(cells) // len(panels)
        totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in cells]
        with cgutils.for_range(builder, scales.num_groups) as group:
            first = builder.mul(group.index, scales.segments_per_group)
            end = builder.add(first, scales.segments_per_group)
            emit_segments(first, self._minimum(end, self._right.num_segments))
            for index, ((accumulator, _), total) in enumerate(zip(cells, totals, strict=True)):
                if index % num_rows == 0:
                    scale = self._load_scale(panels[index // num_rows], group.index)
                group_sum = builder.load(accumulator)
                builder.store(emit_fma(builder, group_sum, scale, builder.load(total)), total)
                builder.store(FLOATS(None), accumulator)
        for (_, address), total in zip(cells, totals, strict=True):
            emit_store(builder, address, builder.load(total))

    def _load_scale(self, panel: ir.Value, group: ir.Value) -> ir.Value:
        """Emits a load of the panel's scales for one group, and a prefetch of a later panel's."""
        builder = self._builder
        scales = self._scales
        entry = builder.add(builder.mul(panel, scales.num_groups), group)
        address = self._gep(scales.data, builder.mul(entry, _INT64(LANES)))
        scales_per_panel = builder.mul(scales.num_groups, _INT64(LANES))
        ahead = builder.mul(self._right.panels_ahead, scales_per_panel)
        emit_prefetch(builder, self._gep(address, ahead))
        return emit_load(builder, address)

    def _emit_prefetches(self, starts: list[ir.Value], lines: tuple[ir.Value, ir.Value]) -> None:
        """Emits a loop that prefetches the range `lines` of cache lines after each of `starts`."""
        builder = self._builder
        with cgutils.for_range_slice(builder, *lines, _INT64(1)) as (line, _):
            for start in starts:
                offset = builder.mul(line, _INT64(self._elements_per_line))
                emit_prefetch(builder, self._gep(start, offset))

    def _emit_segment(
        self,
        accumulators: list[Any],
        left: ir.Value,
        right_panels: list[ir.Value],
        segment: ir.Value,
        to_prefetch: list[ir.Value],
    ) -> None:
        """Emits the FMAs for one segment of the depth, with a fast path for a full, dense one."""
        builder = self._builder
        stride = self._right.stride
        slices = [self._load_slice(panel, self._right.segments, segment) for panel in right_panels]
        starts = [start for start, _ in slices]
        _, depth = slices[0]
        is_full = builder.icmp_signed("==", depth, _INT64(LANES))
        is_dense = builder.icmp_signed("==", stride, _INT64(LANES))
        with builder.if_else(builder.and_(is_full, is_dense), likely=True) as (fast_path, general):
            # This path is unrolled with constant offsets, so that it is almost all loads and FMAs.
            with fast_path:
                for k in range(LANES):
                    if k * LANES % self._elements_per_line == 0:
                        for start in to_prefetch:
                            emit_prefetch(builder, self._gep(start, k * LANES))
                    left_column = self._gep(left, k)
                    right_row = [self._gep(start, k * LANES) for start in starts]
                    self._emit_outer_product(accumulators, left_column, right_row)
                    # The fence compiles to no instruction. It stops LLVM from hoisting later loads
                    # until the accumulators spill.
                    builder.fence("seq_cst", "singlethread")
            with general, cgutils.for_range(builder, depth) as loop:
                offset = builder.mul(loop.index, stride)
                left_column = self._gep(left, loop.index)
                right_row = [self._gep(start, offset) for start in starts]
                self._emit_outer_product(accumulators, left_column, right_row)

    def _emit_outer_product(
        self, accumulators: list[Any], left_column: ir.Value, right_row: list[ir.Value]
    ) -> None:
        """Emits one step of the depth: an FMA into each accumulator.

        `right_row` has a pointer for each panel. Each operand is loaded once, at its first use.
        """
        builder = self._builder
        num_panels = len(right_row)
        num_rows = len(accumulators[0])

        @cache
        def load_right(panel: int) -> ir.Value:
            if not self._evens_first:
                return emit_widened_load(builder, right_row[panel], self._dtype)
            # A tile of several panels has few rows, and is already limited by its loads.
            loads_twice = self._may_read_before and num_panels == 1
            return emit_evens_then_odds(builder, right_row[panel], loads_twice)

        @cache
        def broadcast_left(row: int) -> ir.Value:
            return emit_splat(builder, builder.load(self._gep(left_column, row * LANES)))

        # The shorter side's operands stay in registers while the longer side's pass through.
        order = list(product(range(num_panels), range(num_rows)))
        if num_panels <= num_rows:
            order.sort(key=lambda panel_and_row: panel_and_row[1])
        for panel, row in order:
            accumulator = accumulators[panel][row]
            right = load_right(panel)
            left = broadcast_left(row)
            builder.store(emit_fma(builder, right, left, builder.load(accumulator)), accumulator)

    def _load_slice(
        self, base: ir.Value, slices: ir.Value, index: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Emits a load of a `MatrixSlice`, and returns `base` plus its offset, and its length."""
        matrix_slice = self._builder.load(self._gep(slices, index))
        offset, length = cgutils.unpack_tuple(self._builder, matrix_slice)
        return self._gep(base, offset), length

    def _reorder(self, vector: ir.Value, undo: bool) -> ir.Value:
        """Emits a shuffle into the accumulators' lane order, or back, if they have their own."""
        return emit_reorder(self._builder, vector, undo) if self._evens_first else vector

    def _gep(self, pointer: ir.Value, offset: Any) -> ir.Value:
        """Emits `pointer + offset`. The offset counts elements, and is an int or an IR value."""
        return self._builder.gep(pointer, [_INT64(offset) if isinstance(offset, int) else offset])

    def _minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)
