"""AVX-512's dot-product instructions for bfloat16 and int8, and the making of their operands.

Such an instruction multiplies the values in a 32-bit *word* of each operand, and adds the products
to a lane of 32 bits. Words travel in a `Vector`, as if each were a float32.

On a CPU that lacks an instruction, it is emulated as Intel's manual defines it, except that
subnormal numbers are not flushed to zero. That is for tests.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from model_engine.kernels.cpu.dtypes import emit_narrow
from model_engine.kernels.cpu.jit import BFLOAT16
from model_engine.kernels.cpu.machine import IS_EMULATED, LANES
from model_engine.kernels.cpu.pointers import INT32, emit_call
from model_engine.kernels.cpu.vectors import FLOATS, VECTOR, WORDS, emit_fma, emit_load, emit_splat

# VNNI multiplies unsigned bytes by signed ones. So this is added to each weight, and a row's
# *correction* takes its effect out of the sums again.
_WEIGHT_SHIFT = 128

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


def emit_bfloat16_dot(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
    """Emits VDPBF16PS, which adds the product of the odd values and then that of the even ones."""
    if not IS_EMULATED:
        words = builder.bitcast(a, WORDS), builder.bitcast(b, WORDS)
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *words)
    a_even, a_odd = emit_split_pairs(builder, a)
    b_even, b_odd = emit_split_pairs(builder, b)
    return emit_fma(builder, a_even, b_even, emit_fma(builder, a_odd, b_odd, sums))


def emit_split_pairs(builder: ir.IRBuilder, pairs: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Emits the widening of the words' even values, and of their odd ones."""
    words = builder.bitcast(pairs, WORDS)
    even = builder.shl(words, WORDS(16))
    odd = builder.and_(words, WORDS(0xFFFF0000))
    return builder.bitcast(even, FLOATS), builder.bitcast(odd, FLOATS)


def emit_int8_dot(
    builder: ir.IRBuilder, weights: ir.Value, inputs: ir.Value, sums: ir.Value
) -> ir.Value:
    """Emits VPDPBUSD on the shifted weights. `sums` are int32, for `emit_scaled_int8_sums`."""
    shifted = builder.xor(builder.bitcast(weights, WORDS), WORDS(_WEIGHT_SHIFT * 0x01010101))
    inputs = builder.bitcast(inputs, WORDS)
    sums = builder.bitcast(sums, WORDS)
    if IS_EMULATED:
        for bit in range(0, 32, 8):
            unsigned = builder.and_(builder.lshr(shifted, WORDS(bit)), WORDS(0xFF))
            signed = builder.ashr(builder.shl(inputs, WORDS(24 - bit)), WORDS(24))
            sums = builder.add(sums, builder.mul(unsigned, signed))
    else:
        sums = emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, shifted, inputs)
    return builder.bitcast(sums, FLOATS)


def emit_scaled_int8_sums(builder: ir.IRBuilder, sums: ir.Value, row_scale: ir.Value) -> ir.Value:
    """Emits the conversion to float32 of a segment's `emit_int8_dot`.

    `row_scale` points to the scale of the row's inputs, which is followed by their sum as int8.
    The correction is exact, since a segment's sums stay below 2^24.
    """
    scale = emit_splat(builder, builder.load(row_scale))
    input_sum = emit_splat(builder, builder.load(builder.gep(row_scale, [INT32(1)])))
    as_floats = builder.sitofp(builder.bitcast(sums, WORDS), FLOATS)
    corrected = emit_fma(builder, input_sum, FLOATS(-float(_WEIGHT_SHIFT)), as_floats)
    return builder.fmul(corrected, scale)


@intrinsic
def round_to_pairs(typing_context: Any, low: Any, high: Any) -> Any:
    """Rounds the values of `low` and then of `high` to bfloat16, and returns them as words."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]
    ) -> ir.Value:
        if IS_EMULATED:
            halves = [emit_narrow(builder, vector, BFLOAT16) for vector in values]
            rounded = _emit_concat(builder, *halves)
        else:
            name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
            result_type = ir.VectorType(_SHORTS.element, 2 * LANES)
            rounded = emit_call(builder, name, result_type, *reversed(values))
        return builder.bitcast(rounded, FLOATS)

    return VECTOR(VECTOR, VECTOR), emit


@intrinsic
def interleave(typing_context: Any, even: Any, odd: Any) -> Any:
    """Loads LANES bfloat16 values from each pointer, and returns words with one value of each."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]
    ) -> ir.Value:
        low, high = (builder.zext(emit_load(builder, row, _SHORTS), WORDS) for row in values)
        return builder.bitcast(builder.or_(low, builder.shl(high, WORDS(16))), FLOATS)

    return VECTOR(even, odd), emit


@intrinsic
def round_to_integers(typing_context: Any, vector: Any) -> Any:
    """Rounds each lane to the nearest integer, with ties to even."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]
    ) -> ir.Value:
        return emit_call(builder, f"llvm.roundeven.v{LANES}f32", FLOATS, *values)

    return VECTOR(VECTOR), emit


@intrinsic
def store_as_int8(typing_context: Any, pointer: Any, integers: Any) -> Any:
    """Stores whole numbers from -127 to 127 as LANES bytes. A NaN becomes an arbitrary byte."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        # Adding this leaves a small integer in a float32's low bits.
        in_low_bits = builder.fadd(values[1], FLOATS(1.5 * 2**23))
        as_bytes = builder.trunc(builder.bitcast(in_low_bits, WORDS), _BYTES)
        builder.store(as_bytes, builder.bitcast(values[0], _BYTES.as_pointer()), align=1)

    return types.void(pointer, VECTOR), emit


def _emit_concat(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    order = ir.VectorType(INT32, 2 * LANES)(list(range(2 * LANES)))
    return builder.shuffle_vector(low, high, order)
