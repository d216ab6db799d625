"""Converts between float32 and the dtype in which weights and KV are stored."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from model_engine.kernels.cpu.jit import BFLOAT16, FLOAT8, FLOAT16
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.pointers import INT32
from model_engine.kernels.cpu.vectors import FLOATS, VECTOR, WORDS, emit_load
from model_engine.quantization.scaled_weight import FP8, LARGEST

STORED_AS = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    FP8: FLOAT8,
    torch.int8: types.int8,
}

_INT8 = ir.IntType(8)
_INT16 = ir.IntType(16)
_PAIRS = ir.VectorType(INT32, LANES // 2)


@intrinsic
def narrow(typing_context: Any, number: Any, pointer: Any) -> Any:
    """A float32 rounded to the nearest value of the dtype that `pointer` points to."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return _emit_narrow(builder, arguments[0], pointer.dtype)

    return pointer.dtype(types.float32, pointer), emit


@intrinsic
def store_narrowed(typing_context: Any, pointer: Any, vector: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> None:
        narrowed = _emit_narrow(builder, arguments[1], pointer.dtype)
        builder.store(narrowed, builder.bitcast(arguments[0], narrowed.type.as_pointer()), align=1)

    return types.void(pointer, VECTOR), emit


def _shaped_like(value: ir.Value, *scalars: ir.Type) -> list[ir.Type]:
    return [
        ir.VectorType(each, LANES) if isinstance(value.type, ir.VectorType) else each
        for each in scalars
    ]


def _emit_narrow(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """Of one number or a vector."""
    half, short, word = _shaped_like(value, ir.HalfType(), _INT16, INT32)
    if dtype == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, half), short)
    if dtype == BFLOAT16:
        return builder.trunc(
            _emit_round(builder, builder.bitcast(value, word), dropped_bits=16), short
        )
    return _emit_float8(builder, value) if dtype == FLOAT8 else value


def _emit_round(builder: ir.IRBuilder, bits: ir.Value, dropped_bits: int) -> ir.Value:
    """Ties go to even."""
    word = bits.type
    odd = builder.and_(builder.lshr(bits, word(dropped_bits)), word(1))
    return builder.lshr(
        builder.add(bits, builder.add(odd, word((1 << dropped_bits - 1) - 1))), word(dropped_bits)
    )


def _emit_float8(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """What is too large, or NaN, becomes the largest number."""
    byte, word, floats = _shaped_like(value, _INT8, INT32, ir.FloatType())
    bits = builder.bitcast(value, word)
    largest = floats(LARGEST[FP8])
    size = builder.bitcast(builder.and_(bits, word(0x7FFFFFFF)), floats)
    size = builder.select(builder.fcmp_ordered("<", size, largest), size, largest)
    normal = builder.sub(
        _emit_round(builder, builder.bitcast(size, word), dropped_bits=20), word((127 - 7) << 3)
    )
    # whose last bit is worth 2^-9
    subnormal = builder.bitcast(builder.fadd(size, floats(2.0**14)), word)
    code = builder.select(builder.fcmp_ordered("<", size, floats(2.0**-6)), subnormal, normal)
    return builder.trunc(
        builder.or_(code, builder.and_(builder.lshr(bits, word(24)), word(0x80))), byte
    )


@intrinsic
def widen(typing_context: Any, stored: Any) -> Any:
    return types.float32(stored), lambda context, builder, _, values: _emit_widen(
        builder, values[0], stored
    )


def emit_widened_load(builder: ir.IRBuilder, pointer: ir.Value, dtype: types.Type) -> ir.Value:
    stored_type = (
        FLOATS if dtype == types.float32 else ir.VectorType(ir.IntType(dtype.bitwidth), LANES)
    )
    return _emit_widen(builder, emit_load(builder, pointer, stored_type), dtype)


def _emit_widen(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """Of one number or a vector."""
    half, short, word, floats = _shaped_like(value, ir.HalfType(), _INT16, INT32, ir.FloatType())
    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(value, half), floats)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, word), word(16)), floats)
    if dtype == FLOAT8:  # its bits, moved to their places in a float16, are 1/256 of it
        moved = builder.and_(builder.shl(builder.sext(value, short), short(7)), short(0xBFFF))
        return builder.fmul(builder.fpext(builder.bitcast(moved, half), floats), floats(256.0))
    return builder.sitofp(value, floats) if dtype == types.int8 else value


def emit_evens_then_odds(builder: ir.IRBuilder, pointer: ir.Value, loads_twice: bool) -> ir.Value:
    """Widens bfloat16 with no shuffle, which on AVX2 would take turns from the multiply-adds.

    An odd number already is the high half of a word. So is an even one, in a load that starts one number earlier.
    """
    pairs = emit_load(builder, pointer, _PAIRS)
    high_halves = _PAIRS([0xFFFF0000] * _PAIRS.count)
    if loads_twice:
        evens = builder.and_(
            emit_load(builder, builder.gep(pointer, [INT32(-1)]), _PAIRS), high_halves
        )
    else:
        evens = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
    joined = builder.shuffle_vector(
        evens, builder.and_(pairs, high_halves), WORDS(list(range(LANES)))
    )
    return builder.bitcast(joined, FLOATS)


def emit_reorder(builder: ir.IRBuilder, vector: ir.Value, undo: bool) -> ir.Value:
    """Moves the lanes to the order of `emit_evens_then_odds`, or back."""
    order = [*range(0, LANES, 2), *range(1, LANES, 2)]
    return builder.shuffle_vector(
        vector, vector, WORDS([order.index(i) for i in range(LANES)] if undo else order)
    )
