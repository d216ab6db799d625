"""Scalar operations that Numba lacks, written so that LLVM can vectorise the loops around them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from model_engine.kernels.cpu.jit import helper

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
_F32 = np.float32


@intrinsic
def narrow(typing_context: Any, value: Any, array: Any) -> Any:
    """A float32 rounded to the nearest value that `array` stores (see tile.py for the 16-bit kinds)."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        number = arguments[0]
        if array.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(number, ir.HalfType()), _INT16)
        if array.dtype == types.uint16:
            bits = builder.bitcast(number, _INT32)
            odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
            rounded = builder.add(bits, builder.add(odd, _INT32(0x7FFF)))  # ties go to even
            return builder.trunc(builder.lshr(rounded, _INT32(16)), _INT16)
        return number

    return array.dtype(types.float32, array), emit


@intrinsic
def next_ticket(typing_context: Any, counter: Any) -> Any:
    """Atomically takes the next number from `counter[0]`, so a thread that loses its core delays nobody for long."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        data = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, data.type.pointee(1), "monotonic")

    return counter.dtype(counter), emit


@helper
def exp(x: float) -> np.float32:
    """e^x in float32 to about one unit in the last place, with x clamped to where the result is a normal number."""
    clamped = _F32(-87) if x < _F32(-87) else _F32(88) if x > _F32(88) else _F32(x)
    # x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits.
    shifted = clamped * _F32(1.4426950408889634) + _F32(12582912)
    n = shifted - _F32(12582912)
    r = clamped - n * _F32(0.693359375) + n * _F32(2.1219444005469057e-4)
    series = _F32(1 / 720) + r * _F32(1 / 5040)
    series = _F32(1 / 24) + r * (_F32(1 / 120) + r * series)
    series = _F32(1) + r * (_F32(1) + r * (_F32(1 / 2) + r * (_F32(1 / 6) + r * series)))
    power_of_two = np.int32((_F32(shifted).view(np.int32) + 127) << 23).view(np.float32)
    return series * power_of_two
