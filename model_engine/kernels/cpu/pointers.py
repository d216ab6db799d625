"""Pointer arithmetic, atomic access and prefetching, which Numba lacks."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from model_engine.kernels.cpu.jit import struct_type

INT32 = ir.IntType(32)


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Starts to load a cache line. The address need not be valid."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


@intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, signature, arguments: emit_prefetch(
        builder, *arguments
    )


@intrinsic
def _advance(typing_context: Any, pointer: Any, elements: Any) -> Any:
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.gep(arguments[0], arguments[1:])

    return pointer(pointer, types.int64), emit


@overload(operator.add)
def _pointer_plus_elements(pointer: Any, elements: Any) -> Any:
    def add(pointer: Any, elements: Any) -> Any:
        return _advance(pointer, elements)

    return (
        add if isinstance(pointer, types.CPointer) and isinstance(elements, types.Integer) else None
    )


def make_pointer_cast(struct: type) -> Any:
    """Makes an intrinsic that casts a pointer."""
    pointer_type = types.CPointer(struct_type(struct))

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
    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.atomic_rmw("add", *arguments, "seq_cst")

    return pointer.dtype(pointer, pointer.dtype), emit


@intrinsic
def compare_and_swap(typing_context: Any, pointer: Any, old: Any, new: Any) -> Any:
    """Stores `new` if it finds `old`, and says whether it did."""

    def emit(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(*arguments, "seq_cst"), 1)

    return types.boolean(pointer, pointer.dtype, pointer.dtype), emit
