"""Emits the LLVM IR of a tile whose outputs stay in AMX's tile registers, for `tile.py`.

A register is 16 rows of 16 words or floats, so it holds one segment of one panel, or half a band
of one. A tile always computes whole registers: the rows past the last real one are whatever the
scratch memory held, and their results are never read. `operands.py` defines these terms.
"""

import struct
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from model_engine.kernels.cpu.dot_products import emit_split_pairs
from model_engine.kernels.cpu.jit import BFLOAT16_PAIR
from model_engine.kernels.cpu.machine import AMX, IS_EMULATED, LANES, UNIT, TileShape
from model_engine.kernels.cpu.operands import PANEL_STRIDE
from model_engine.kernels.cpu.pointers import emit_call, emit_prefetch
from model_engine.kernels.cpu.register_tile import RegisterTileEmitter
from model_engine.kernels.cpu.vectors import FLOATS, emit_fma, emit_load, emit_splat, emit_store

_INT8 = ir.IntType(8)
_INT64 = ir.IntType(64)
_ROWS = 16  # of a register
_ROW_BYTES = 64
_NUM_REGISTERS = 8
# A tile has up to 2 by 2 registers of sums. The left operand has the next two, and then the right.
_FIRST_LEFT = 4
_FIRST_RIGHT = 6
# LDTILECFG reads the palette, each register's bytes a row at byte 16, and its rows at byte 48.
_CONFIG = struct.pack(
    "<B15x8H16x8B8x", 1, *[_ROW_BYTES] * _NUM_REGISTERS, *[_ROWS] * _NUM_REGISTERS
)


def uses_amx(dtype: types.Type) -> bool:
    """Returns whether AMX multiplies by a right operand of this Numba type."""
    return UNIT == AMX and dtype == BFLOAT16_PAIR


@intrinsic
def configure_tiles(typing_context: Any, right: Any) -> Any:
    """Sets up this thread's AMX registers, if they will multiply by what `right` points to.

    Every job calls it, because torch may have set them up otherwise since the thread's last job.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        if uses_amx(right.dtype) and not IS_EMULATED:
            config = context.insert_const_bytes(builder.module, _CONFIG)
            emit_call(builder, "llvm.x86.ldtilecfg", ir.VoidType(), config)

    return types.void(right), emit


class AmxTileEmitter(RegisterTileEmitter):
    """The generator of a tile of 2 by 2 or 1 by 2 registers, for operands in bfloat16 words.

    If the right operand has a `segments_ahead`, it prefetches those segments. Otherwise it
    prefetches `panels_ahead` panels ahead.
    """

    def list_shapes(self) -> list[tuple[int, TileShape]]:
        return [(_ROWS + 1, TileShape(2 * _ROWS, 2)), (1, TileShape(_ROWS, 2))]

    def emit_tile(
        self,
        shape: TileShape,
        left: ir.Value,
        out: ir.Value,
        first_panel: ir.Value,
        accumulate: ir.Value,
        lines: tuple[ir.Value, ir.Value],
    ) -> None:
        builder = self._builder
        right = self._right
        registers = _EmulatedRegisters(builder) if IS_EMULATED else _Registers(builder)
        halves = range(shape.rows // _ROWS)
        panels = self._list_panels(first_panel, shape.panels)
        right_panels = self._locate_panels(panels, ahead=_INT64(0))
        later_panels = self._locate_panels(panels, ahead=right.panels_ahead)
        out_panels = [self._gep(out, builder.mul(panel, _INT64(PANEL_STRIDE))) for panel in panels]
        outputs = {
            2 * half + index: self._gep(out_panel, half * _ROWS * LANES)
            for half in halves
            for index, out_panel in enumerate(out_panels)
        }

        def load_right(panel: int, segment: ir.Value, to_prefetch: list[ir.Value]) -> None:
            if to_prefetch:
                for row in range(_ROWS):
                    emit_prefetch(builder, self._gep(to_prefetch[panel], row * LANES))
            registers.load_non_temporal(_FIRST_RIGHT + panel, segment)

        def emit_segment(index: ir.Value, to_prefetch: list[ir.Value]) -> None:
            """Emits one segment's products. `to_prefetch` is empty, or has each panel's pointer."""
            left_panel = self._gep(left, builder.mul(index, _INT64(PANEL_STRIDE)))
            for half in halves:
                registers.load(_FIRST_LEFT + half, self._gep(left_panel, half * _ROWS * LANES))
                for panel, segment in enumerate(self._locate_segment(right_panels, index)):
                    if half == 0:
                        load_right(panel, segment, to_prefetch)
                    registers.multiply(2 * half + panel, _FIRST_LEFT + half, _FIRST_RIGHT + panel)

        with builder.if_else(accumulate) as (resume, start):
            with resume:
                for register, address in outputs.items():
                    registers.load(register, address)
            with start:
                for register in outputs:
                    registers.zero(register)
        prefetches_segments = cgutils.is_true(builder, right.segments_ahead)
        with builder.if_else(prefetches_segments) as (memory_bound, compute_bound):
            with memory_bound, cgutils.for_range(builder, right.num_segments) as loop:
                later_segment = builder.add(loop.index, right.segments_ahead)
                emit_segment(loop.index, self._locate_segment(right_panels, later_segment))
            with compute_bound, cgutils.for_range(builder, right.num_segments) as loop:
                # These go to the L2 cache. In the L1, they would push out the left operand.
                to_prefetch = self._locate_segment(later_panels, loop.index)
                self._emit_prefetches(to_prefetch, lines, cache_level=2)
                emit_segment(loop.index, [])
        for register, address in outputs.items():
            registers.store(register, address)


class _Registers:
    """Emits AMX instructions. In memory, a register's rows are consecutive."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def zero(self, register: int) -> None:
        self._emit("tilezero", _INT8(register))

    def load(self, register: int, address: ir.Value) -> None:
        self._emit("tileloadd64", _INT8(register), address, _INT64(_ROW_BYTES))

    def load_non_temporal(self, register: int, address: ir.Value) -> None:
        """Loads memory that need not stay in the L1 cache."""
        self._emit("tileloaddt164", _INT8(register), address, _INT64(_ROW_BYTES))

    def store(self, register: int, address: ir.Value) -> None:
        self._emit("tilestored64", _INT8(register), address, _INT64(_ROW_BYTES))

    def multiply(self, sums: int, left: int, right: int) -> None:
        """Emits `sums += left @ right`."""
        self._emit("tdpbf16ps", _INT8(sums), _INT8(left), _INT8(right))

    def _emit(self, name: str, *arguments: ir.Value) -> None:
        builder = self._builder
        untyped = [
            builder.bitcast(value, cgutils.voidptr_t) if value.type.is_pointer else value
            for value in arguments
        ]
        emit_call(builder, f"llvm.x86.{name}", ir.VoidType(), *untyped)


class _EmulatedRegisters(_Registers):
    """Emits the same operations on the stack, as Intel's manual defines them. It is for tests."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder)
        self._registers = [
            cgutils.alloca_once(builder, ir.FloatType(), size=_ROWS * LANES)
            for _ in range(_NUM_REGISTERS)
        ]

    def zero(self, register: int) -> None:
        cgutils.memset(self._builder, self._registers[register], _INT64(_ROWS * _ROW_BYTES), 0)

    def load(self, register: int, address: ir.Value) -> None:
        self._copy(address, self._registers[register])

    load_non_temporal = load

    def store(self, register: int, address: ir.Value) -> None:
        self._copy(self._registers[register], address)

    def multiply(self, sums: int, left: int, right: int) -> None:
        """Sums the products of the even values and of the odd ones apart, and then adds both."""
        builder = self._builder
        with cgutils.for_range(builder, _INT64(_ROWS)) as row:
            even = cgutils.alloca_once_value(builder, FLOATS(None))
            odd = cgutils.alloca_once_value(builder, FLOATS(None))
            with cgutils.for_range(builder, _INT64(LANES)) as word:
                left_word = builder.load(builder.gep(self._row(left, row.index), [word.index]))
                a = emit_split_pairs(builder, emit_splat(builder, left_word))
                b = emit_split_pairs(builder, emit_load(builder, self._row(right, word.index)))
                for total, a_values, b_values in zip((even, odd), a, b, strict=True):
                    builder.store(emit_fma(builder, a_values, b_values, builder.load(total)), total)
            address = self._row(sums, row.index)
            both = builder.fadd(builder.load(even), builder.load(odd))
            emit_store(builder, address, builder.fadd(emit_load(builder, address), both))

    def _row(self, register: int, row: ir.Value) -> ir.Value:
        return self._builder.gep(self._registers[register], [self._builder.mul(row, _INT64(LANES))])

    def _copy(self, source: ir.Value, target: ir.Value) -> None:
        cgutils.raw_memcpy(self._builder, target, source, _INT64(_ROWS), _ROW_BYTES)
