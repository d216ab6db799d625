"""Numba intrinsics for what it lacks: pointer arithmetic, atomics and prefetching.

An `@intrinsic` runs at compile time. It gets its arguments' types, and returns a signature and a
function that emits LLVM IR. Its docstring says what the compiled call does. In this package, a
function named `emit_*` adds IR to a builder.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from model_engine.kernels.cpu.jit import struct_type

INT32 = ir.IntType(32)


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emits a call to an LLVM intrinsic or a C function, which it declares if need be."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, cache_level: int = 1) -> None:
    """Emits a prefetch of one cache line, for reading. The address need not be valid."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    locality = INT32(4 - cache_level)  # LLVM counts from 3, for the L1 cache, down
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), locality, INT32(1))


@intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        emit_prefetch(builder, *values)

    return types.void(pointer), emit


@intrinsic
def _advance(typing_context: Any, pointer: Any, elements: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.gep(arguments[0], arguments[1:])

    return pointer(pointer, types.int64), emit


@overload(operator.add)
def _pointer_plus_elements(pointer: Any, elements: Any) -> Any:
    """Defines `pointer + n` as in C, where `n` counts elements. There is no `pointer - n`."""

    def add(pointer: Any, elements: Any) -> Any:
        return _advance(pointer, elements)

    if isinstance(pointer, types.CPointer) and isinstance(elements, types.Integer):
        return add
    return None


def make_pointer_cast(pointee: type | types.Type) -> Any:
    """Returns an intrinsic that casts any pointer to a pointer to a NamedTuple or a Numba type."""
    pointer_type = types.CPointer(struct_type(pointee) if isinstance(pointee, type) else pointee)

    @intrinsic
    def cast(typing_context: Any, pointer: Any) -> Any:
        def emit(
            context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
        ) -> ir.Value:
            return builder.bitcast(arguments[0], context.get_value_type(pointer_type))

        return pointer_type(pointer), emit

    return cast


@intrinsic
def atomic_load(typing_context: Any, pointer: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.load_atomic(arguments[0], "acquire", pointer.dtype.bitwidth // 8)

    return pointer.dtype(pointer), emit


@intrinsic
def atomic_store(typing_context: Any, pointer: Any, value: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> None:
        builder.store_atomic(arguments[1], arguments[0], "release", pointer.dtype.bitwidth // 8)

    return types.void(pointer, pointer.dtype), emit


@intrinsic
def atomic_add(typing_context: Any, pointer: Any, value: Any) -> Any:
    """Adds `value` atomically, and returns the old value."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.atomic_rmw("add", *arguments, "seq_cst")

    return pointer.dtype(pointer, pointer.dtype), emit


@intrinsic
def compare_and_swap(typing_context: Any, pointer: Any, old: Any, new: Any) -> Any:
    """Stores `new` atomically if the current value is `old`, and returns whether it did."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(*arguments, "seq_cst"), 1)

    return types.boolean(pointer, pointer.dtype, pointer.dtype), emit
