"""Converts between float32 and the dtype in which weights and KV are stored."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from model_engine.kernels.cpu.jit import BFLOAT16, FLOAT16
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.pointers import INT32
from model_engine.kernels.cpu.vectors import FLOATS, VECTOR, WORDS, emit_load

STORED_AS = {torch.float32: types.float32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

_INT16 = ir.IntType(16)
_PAIRS = ir.VectorType(INT32, LANES // 2)


@intrinsic
def narrow(typing_context: Any, number: Any, pointer: Any) -> Any:
    """A float32 rounded to the nearest value of the dtype that `pointer` points to."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return _emit_narrowed(builder, arguments[0], pointer.dtype)

    return pointer.dtype(types.float32, pointer), emit


@intrinsic
def store_narrowed(typing_context: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        narrowed = _emit_narrowed(builder, arguments[1], pointer.dtype)
        builder.store(narrowed, builder.bitcast(arguments[0], narrowed.type.as_pointer()), align=1)

    return types.void(pointer, VECTOR), emit


def _emit_narrowed(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """Of one number or a vector."""
    half, short, word = (
        ir.VectorType(each, LANES) if value.type == FLOATS else each for each in (ir.HalfType(), _INT16, INT32)
    )
    if dtype == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, half), short)
    if dtype == BFLOAT16:
        bits = builder.bitcast(value, word)
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.add(bits, builder.add(odd, word(0x7FFF)))  # ties go to even
        return builder.trunc(builder.lshr(rounded, word(16)), short)
    return value


@intrinsic
def widen(typing_context: Any, stored: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        if stored == FLOAT16:
            return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())
        if stored == BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(arguments[0], INT32), INT32(16)), ir.FloatType())
        return arguments[0]

    return types.float32(stored), emit


def emit_widened_load(builder: ir.IRBuilder, pointer: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == FLOAT16:
        return builder.fpext(emit_load(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if dtype == BFLOAT16:
        words = builder.zext(emit_load(builder, pointer, ir.VectorType(_INT16, LANES)), WORDS)
        return builder.bitcast(builder.shl(words, WORDS([16] * LANES)), FLOATS)
    return emit_load(builder, pointer)


def emit_evens_then_odds(builder: ir.IRBuilder, pointer: ir.Value, loads_twice: bool) -> ir.Value:
    """Widens bfloat16 with no shuffle, which on AVX2 would take turns from the multiply-adds.

    An odd number already is the high half of a word. So is an even one, in a load that starts one number earlier.
    """
    pairs, high_halves = emit_load(builder, pointer, _PAIRS), _PAIRS([0xFFFF0000] * _PAIRS.count)
    if loads_twice:
        evens = builder.and_(emit_load(builder, builder.gep(pointer, [INT32(-1)]), _PAIRS), high_halves)
    else:
        evens = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
    joined = builder.shuffle_vector(evens, builder.and_(pairs, high_halves), WORDS(list(range(LANES))))
    return builder.bitcast(joined, FLOATS)


def emit_reordered(builder: ir.IRBuilder, vector: ir.Value, undo: bool) -> ir.Value:
    """Moves the lanes to the order of `emit_evens_then_odds`, or back."""
    order = [*range(0, LANES, 2), *range(1, LANES, 2)]
    return builder.shuffle_vector(vector, vector, WORDS([order.index(i) for i in range(LANES)] if undo else order))
