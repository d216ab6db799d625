"""A SIMD vector type for Numba, with its arithmetic, loads and stores, `exp2` and GELU.

A `Vector` is LANES float32 values, which LLVM splits into the machine's own registers. It supports
`+`, `-`, `*` and `/`, and a scalar operand is broadcast to every lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from model_engine.kernels.cpu.jit import FloatPtr, jit_helper
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.pointers import INT32, emit_call

Vector: TypeAlias = Any

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(INT32, LANES)

LOG2_E = math.log2(math.e)
# Adding this to a float32 rounds it to an integer, and leaves that in the low bits with the
# exponent's bias of 127.
_ROUNDER = 1.5 * 2**23 + 127
# These are the coefficients of the best polynomial fit to 2^r - 1, for r within 1/2 of zero.
_C1 = 0.693146978
_C2 = 0.240222421
_C3 = 0.0555073375
_C4 = 0.00967151297
_C5 = 0.00132647274
# These are the coefficients of the best polynomial fit to log2(tail(t)) + 1, for t from 0 to 6.
# tail(t) is the probability that a standard normal variable exceeds t.
_T1 = -1.1511338
_T2 = -0.458971011
_T3 = -0.0531561541
_T4 = 0.00792237409
_T5 = -0.000722892869
_T6 = 2.7981987e-05


class _VectorType(types.Type):
    """The Numba type of a `Vector`."""

    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that tells Numba to hold a `Vector` as one LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Emits a broadcast of `scalar` to every lane."""
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    in_lane_0 = builder.insert_element(undefined, scalar, INT32(0))
    return builder.shuffle_vector(in_lane_0, in_lane_0, WORDS([0] * LANES))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, vector_type: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=1)


def _lanewise(emit_operation: Callable[..., ir.Value], *operands: types.Type) -> Any:
    """Returns the signature and emitter of an elementwise intrinsic, which broadcasts scalars."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        vectors = [
            value if value.type == FLOATS else emit_splat(builder, value) for value in arguments
        ]
        return emit_operation(builder, *vectors)

    return VECTOR(*(VECTOR if operand == VECTOR else types.float32 for operand in operands)), emit


def _define_operator(python_operator: Any, emit_operation: Callable[..., ir.Value]) -> None:
    """Overloads a binary operator for the case that either operand is a vector."""

    @intrinsic
    def operation(typing_context: Any, a: Any, b: Any) -> Any:
        return _lanewise(emit_operation, a, b)

    @overload(python_operator)
    def on_vectors(a: Any, b: Any) -> Any:
        def operate(a: Any, b: Any) -> Any:
            return operation(a, b)

        return operate if VECTOR in (a, b) else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def splat(typing_context: Any, number: Any) -> Any:
    """Broadcasts a scalar to every lane."""
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns `a * b + c`, rounded once."""
    return _lanewise(emit_fma, a, b, c)


@intrinsic
def at_least(typing_context: Any, x: Any, bound: Any) -> Any:
    """Returns the elementwise maximum. A NaN in `x` is kept."""

    def emit_max(builder: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", bound, x), bound, x)

    return _lanewise(emit_max, x, bound)


@intrinsic
def at_most(typing_context: Any, x: Any, bound: Any) -> Any:
    """Returns the elementwise minimum. A NaN in `x` is kept."""

    def emit_min(builder: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<", bound, x), bound, x)

    return _lanewise(emit_min, x, bound)


@intrinsic
def _low_bits_as_exponent(typing_context: Any, x: Any) -> Any:
    """Shifts each lane's low bits into the exponent field, which gives a power of two."""

    def emit_shift(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(x, WORDS), WORDS([23] * LANES)), FLOATS)

    return _lanewise(emit_shift, x)


@intrinsic
def keep_first(typing_context: Any, vector: Any, count: Any, filler: Any) -> Any:
    """Returns `vector`, with `filler` in all lanes after the first `count`."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        vector, count, filler = arguments
        mask = builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count))
        return builder.select(mask, vector, emit_splat(builder, filler))

    return VECTOR(VECTOR, types.int32, types.float32), emit


@intrinsic
def lane(typing_context: Any, vector: Any, index: Any) -> Any:
    """Returns the value in lane `index`."""
    signature = types.float32(VECTOR, types.int32)
    return signature, lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def with_lane(typing_context: Any, vector: Any, number: Any, index: Any) -> Any:
    """Returns `vector`, with `number` in lane `index`."""
    signature = VECTOR(VECTOR, types.float32, types.int32)
    return signature, lambda context, builder, _, values: builder.insert_element(*values)


@intrinsic
def load(typing_context: Any, pointer: Any) -> Any:
    return VECTOR(pointer), lambda context, builder, _, values: emit_load(builder, *values)


@intrinsic
def store(typing_context: Any, pointer: Any, vector: Any) -> Any:
    signature = types.void(pointer, VECTOR)
    return signature, lambda context, builder, _, values: emit_store(builder, *values)


@jit_helper
def load_up_to(pointer: FloatPtr, count: int) -> Vector:
    """Loads a vector, but reads no more than `count` values. Any other lanes are zero."""
    if count >= LANES:
        return load(pointer)
    vector = splat(0)
    for index in range(count):
        vector = with_lane(vector, pointer[index], index)
    return vector


@jit_helper
def store_up_to(pointer: FloatPtr, count: int, vector: Vector) -> None:
    """Stores a vector, but writes no more than `count` values."""
    if count >= LANES:
        store(pointer, vector)
    else:
        for index in range(count):
            pointer[index] = lane(vector, index)


@jit_helper
def lane_sum(vector: Vector) -> np.float32:
    """Returns the sum of the lanes, added from first to last."""
    total = np.float32(0)
    for index in range(LANES):
        total += lane(vector, index)
    return total


@intrinsic
def lane_max(typing_context: Any, vector: Any) -> Any:
    """Returns the maximum of the lanes, by a butterfly reduction."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        (highest,) = arguments
        distance = LANES // 2
        while distance:
            partners = WORDS([index ^ distance for index in range(LANES)])
            other = builder.shuffle_vector(highest, highest, partners)
            highest = builder.select(builder.fcmp_ordered(">", other, highest), other, highest)
            distance //= 2
        return builder.extract_element(highest, INT32(0))

    return types.float32(VECTOR), emit


@jit_helper
def exp2(x: Vector) -> Vector:
    """Returns 2^x to about 2 ULP, with x clamped to where the result is a normal number."""
    x = at_most(at_least(x, -125.0), 127.0)
    shifted = x + _ROUNDER
    r = x - (shifted - _ROUNDER)  # x less the nearest integer
    exp2_r = fma(r, fma(r, fma(r, fma(r, fma(r, _C5, _C4), _C3), _C2), _C1), 1.0)
    return exp2_r * _low_bits_as_exponent(shifted)


@jit_helper
def gelu(x: Vector) -> Vector:
    """Returns GELU in its erf form, as `relu(x) - |x| * tail(|x|)`, to within about 1e-7."""
    t = at_most(at_least(x, 0.0 - x), 6.0)
    tail = exp2(fma(t, fma(t, fma(t, fma(t, fma(t, fma(t, _T6, _T5), _T4), _T3), _T2), _T1), -1.0))
    return at_least(x, 0.0) - t * tail
