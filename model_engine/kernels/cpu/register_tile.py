"""Emits the LLVM IR of a tile whose outputs stay in vector registers, for `tile.py`.

Each output is one chain of FMAs or dot-product instructions, in order of depth. An 8-bit weight has
a chain for each group of inputs, and one more that adds up the groups, each times its scale.
`operands.py` defines *panel*, *segment*, *band* and *word*.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.kernels.cpu.dot_products import (
    emit_bfloat16_dot,
    emit_int8_dot,
    emit_scaled_int8_sums,
)
from model_engine.kernels.cpu.dtypes import emit_evens_then_odds, emit_reorder, emit_widened_load
from model_engine.kernels.cpu.jit import BFLOAT16, BFLOAT16_PAIR, INT8_QUAD
from model_engine.kernels.cpu.machine import AVX2, LANES, UNIT, TileShape
from model_engine.kernels.cpu.operands import PANEL_STRIDE
from model_engine.kernels.cpu.pointers import emit_prefetch
from model_engine.kernels.cpu.vectors import FLOATS, emit_fma, emit_load, emit_splat, emit_store

_INT64 = ir.IntType(64)
_LINE_BYTES = 64  # of a cache line
# A tile of up to this many rows is memory-bound, so it prefetches every cache line itself, spaced
# evenly among its FMAs. With bfloat16 words, a tile of any height does so.
_MEMORY_BOUND_ROWS = 3
# This gives the instruction for words. All other dtypes are widened, for an FMA.
_DOT_PRODUCTS = {BFLOAT16_PAIR: emit_bfloat16_dot, INT8_QUAD: emit_int8_dot}


class RegisterTileEmitter:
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
        self._emit_multiply_add = _DOT_PRODUCTS.get(dtype, emit_fma)
        # A segment of int8 words is followed by a panel with its scale.
        self._left_stride = PANEL_STRIDE * (2 if dtype == INT8_QUAD else 1)

    def list_shapes(self) -> list[tuple[int, TileShape]]:
        """Returns the tile shapes, tallest first, each after the fewest rows that it is for."""
        return [(shape.rows, shape) for shape in UNIT.tile_shapes]

    def lines_to_prefetch(
        self, first_row: ir.Value, end_row: ir.Value, num_rows: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Returns a band's share of the cache lines in one segment of a panel, as a range.

        With bfloat16 words, bands share only the prefetching of later panels, so the range is empty
        if `panels_ahead` is 0.
        """
        builder = self._builder
        num_lines = _INT64(LANES * LANES // self._elements_per_line)
        first = builder.udiv(builder.mul(first_row, num_lines), num_rows)
        end = builder.udiv(builder.mul(end_row, num_lines), num_rows)
        if self._dtype == BFLOAT16_PAIR:
            end = builder.select(cgutils.is_true(builder, self._right.panels_ahead), end, first)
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
        panels = self._list_panels(first_panel, shape.panels)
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
        right_panels = self._locate_panels(panels, ahead=_INT64(0))
        later_panels = self._locate_panels(panels, ahead=right.panels_ahead)

        def prefetch_for(segment: ir.Value) -> list[ir.Value]:
            """Emits the band's share of prefetches, and returns those to space among the FMAs."""
            later_segment = builder.add(segment, right.segments_ahead)
            if self._dtype == BFLOAT16_PAIR:
                # Dot products are so quick that even a tall tile would wait for its own panels.
                self._emit_prefetches(self._locate_segment(later_panels, segment), lines)
                return self._locate_segment(right_panels, later_segment)
            starts = self._locate_segment(later_panels, later_segment)
            if shape.rows <= _MEMORY_BOUND_ROWS:
                return starts
            self._emit_prefetches(starts, lines)
            return []

        def emit_segments(first: ir.Value, end: ir.Value) -> None:
            with cgutils.for_range(builder, end, start=first) as loop:
                to_prefetch = prefetch_for(loop.index)
                left_panel = self._gep(left, builder.mul(loop.index, _INT64(self._left_stride)))
                self._emit_segment(accumulators, left_panel, right_panels, loop.index, to_prefetch)

        if self._scales:
            self._emit_scaled_groups(cells, left, panels, emit_segments)
            return
        with builder.if_then(accumulate):
            for accumulator, address in cells:
                builder.store(self._reorder(emit_load(builder, address), undo=False), accumulator)
        emit_segments(_INT64(0), right.num_segments)
        for accumulator, address in cells:
            emit_store(builder, address, self._reorder(builder.load(accumulator), undo=True))

    def _list_panels(self, first_panel: ir.Value, count: int) -> list[ir.Value]:
        """Returns a tile's panels. One that is wider than what remains repeats the last panel."""
        builder = self._builder
        last_panel = builder.sub(self._right.num_panels, _INT64(1))
        return [
            self._minimum(builder.add(first_panel, _INT64(index)), last_panel)
            for index in range(count)
        ]

    def _locate_panels(self, panels: list[ir.Value], ahead: ir.Value) -> list[ir.Value]:
        """Returns a pointer to the right operand's panel that is `ahead` of each of these."""
        right = self._right
        indices = [self._builder.add(panel, ahead) for panel in panels]
        return [self._load_slice(right.data, right.panels, index)[0] for index in indices]

    def _locate_segment(self, panels: list[ir.Value], segment: ir.Value) -> list[ir.Value]:
        """Returns a pointer to this segment of each panel, given pointers to the panels."""
        return [self._load_slice(panel, self._right.segments, segment)[0] for panel in panels]

    def _emit_scaled_groups(
        self,
        cells: list[Any],
        left: ir.Value,
        panels: list[ir.Value],
        emit_segments: Callable[..., None],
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
                panel, row = divmod(index, num_rows)
                if row == 0:
                    scale = self._load_scale(panels[panel], group.index)
                group_sum = builder.load(accumulator)
                if self._dtype == INT8_QUAD:  # a group is then one segment
                    segment = self._gep(left, builder.mul(first, _INT64(self._left_stride)))
                    row_scale = self._gep(segment, PANEL_STRIDE + row * LANES)
                    group_sum = emit_scaled_int8_sums(builder, group_sum, row_scale)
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

    def _emit_prefetches(
        self, starts: list[ir.Value], lines: tuple[ir.Value, ir.Value], cache_level: int = 1
    ) -> None:
        """Emits a loop that prefetches the range `lines` of cache lines after each of `starts`."""
        builder = self._builder
        with cgutils.for_range_slice(builder, *lines, _INT64(1)) as (line, _):
            for start in starts:
                offset = builder.mul(line, _INT64(self._elements_per_line))
                emit_prefetch(builder, self._gep(start, offset), cache_level)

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
        """Emits one step of the depth: a multiply-add into each accumulator.

        `right_row` has a pointer for each panel. Each operand is loaded once, at its first use.
        """
        builder = self._builder
        num_panels = len(right_row)
        num_rows = len(accumulators[0])

        @cache
        def load_right(panel: int) -> ir.Value:
            if self._dtype in _DOT_PRODUCTS:
                return emit_load(builder, right_row[panel])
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
            total = self._emit_multiply_add(builder, right, left, builder.load(accumulator))
            builder.store(total, accumulator)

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
