"""A Numba type for LANES float32 numbers. LLVM splits it into the machine's own registers."""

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


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(
        ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0)
    )
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, vector_type: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=1)


def _lanewise(emit_operation: Callable[..., ir.Value], *operands: types.Type) -> Any:
    """An intrinsic's signature and code. An operand that is a number stands for itself in every lane."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        vectors = [
            value if value.type == FLOATS else emit_splat(builder, value) for value in arguments
        ]
        return emit_operation(builder, *vectors)

    return VECTOR(*(VECTOR if operand == VECTOR else types.float32 for operand in operands)), emit


def _define_operator(python_operator: Any, emit_operation: Callable[..., ir.Value]) -> None:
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
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return _lanewise(emit_fma, a, b, c)


@intrinsic
def at_least(typing_context: Any, x: Any, bound: Any) -> Any:
    """A NaN in `x` stays, here and in `at_most`."""
    return _lanewise(
        lambda builder, x, bound: builder.select(builder.fcmp_ordered(">", bound, x), bound, x),
        x,
        bound,
    )


@intrinsic
def at_most(typing_context: Any, x: Any, bound: Any) -> Any:
    return _lanewise(
        lambda builder, x, bound: builder.select(builder.fcmp_ordered("<", bound, x), bound, x),
        x,
        bound,
    )


@intrinsic
def _low_bits_as_exponent(typing_context: Any, x: Any) -> Any:
    def emit_shift(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(x, WORDS), WORDS([23] * LANES)), FLOATS)

    return _lanewise(emit_shift, x)


@intrinsic
def keep_first(typing_context: Any, vector: Any, count: Any, filler: Any) -> Any:
    """`vector`, with `filler` in all lanes after the first `count`."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        kept = builder.icmp_signed(
            "<", WORDS(list(range(LANES))), emit_splat(builder, arguments[1])
        )
        return builder.select(kept, arguments[0], emit_splat(builder, arguments[2]))

    return VECTOR(VECTOR, types.int32, types.float32), emit


@intrinsic
def lane(typing_context: Any, vector: Any, index: Any) -> Any:
    return types.float32(
        VECTOR, types.int32
    ), lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def with_lane(typing_context: Any, vector: Any, number: Any, index: Any) -> Any:
    signature = VECTOR(VECTOR, types.float32, types.int32)
    return signature, lambda context, builder, _, values: builder.insert_element(*values)


@intrinsic
def load(typing_context: Any, pointer: Any) -> Any:
    return VECTOR(pointer), lambda context, builder, _, values: emit_load(builder, *values)


@intrinsic
def store(typing_context: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, VECTOR), lambda context, builder, _, values: emit_store(
        builder, *values
    )


@jit_helper
def load_up_to(pointer: FloatPtr, count: int) -> Vector:
    """Reads no more than `count` numbers. Any other lanes are zero."""
    if count >= LANES:
        return load(pointer)
    vector = splat(0)
    for index in range(count):
        vector = with_lane(vector, pointer[index], index)
    return vector


@jit_helper
def store_up_to(pointer: FloatPtr, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(pointer, vector)
    else:
        for index in range(count):
            pointer[index] = lane(vector, index)


@jit_helper
def lane_sum(vector: Vector) -> np.float32:
    total = np.float32(0)
    for index in range(LANES):
        total += lane(vector, index)
    return total


@intrinsic
def lane_max(typing_context: Any, vector: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        (highest,) = arguments
        distance = LANES
        while distance := distance // 2:
            other = builder.shuffle_vector(
                highest, highest, WORDS([index ^ distance for index in range(LANES)])
            )
            highest = builder.select(builder.fcmp_ordered(">", other, highest), other, highest)
        return builder.extract_element(highest, INT32(0))

    return types.float32(VECTOR), emit


LOG2_E = math.log2(math.e)
# added to a number, it leaves the nearest integer in the low bits, as an exponent
_ROUNDER = 1.5 * 2**23 + 127
_C1, _C2, _C3, _C4, _C5 = (
    0.693146978,
    0.240222421,
    0.0555073375,
    0.00967151297,
    0.00132647274,
)  # the best fit within 1/2 of zero


@jit_helper
def exp2(x: Vector) -> Vector:
    """2^x to about two units in the last place, with x clamped to where the result is a normal number."""
    x = at_most(at_least(x, -125.0), 127.0)
    shifted = x + _ROUNDER
    r = x - (shifted - _ROUNDER)
    return fma(
        r, fma(r, fma(r, fma(r, fma(r, _C5, _C4), _C3), _C2), _C1), 1.0
    ) * _low_bits_as_exponent(shifted)


# The best fit to log2 of the normal distribution's tail beyond t, less its value at 0, for t up to 6.
_T1 = -1.1511338
_T2 = -0.458971011
_T3 = -0.0531561541
_T4 = 0.00792237409
_T5 = -0.000722892869
_T6 = 2.7981987e-05


@jit_helper
def gelu(x: Vector) -> Vector:
    """The form with erf, which is `relu(x) - |x| * tail(|x|)`. The fit is off by about 1e-7 at most."""
    t = at_most(at_least(x, 0.0 - x), 6.0)
    tail = exp2(fma(t, fma(t, fma(t, fma(t, fma(t, fma(t, _T6, _T5), _T4), _T3), _T2), _T1), -1.0))
    return at_least(x, 0.0) - t * tail
