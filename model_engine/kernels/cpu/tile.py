"""The micro-kernel under every product: a tile of outputs kept in vector registers.

Each output is one chain of fused multiply-adds, in order of depth. So its bits depend neither on the tile's shape
nor on its place in the tile, and that is what makes the back end batch-invariant.

Numba has no 16-bit floats, so an array of uint16 here holds bfloat16 and one of int16 holds float16.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from model_engine.kernels.cpu.jit import helper

LANES = 16  # LLVM splits this into the machine's own vectors: one with AVX-512, two with AVX2, four with NEON
MAX_ROWS = 6  # 6 rows by 16 lanes fill AVX2's registers
MAX_VECTORS = 4

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _widen(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == types.uint16:
        words = ir.VectorType(_INT32, LANES)
        return builder.bitcast(builder.shl(builder.zext(stored, words), words([16] * LANES)), _FLOATS)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    return stored


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)([0] * LANES))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _tile(rows: int, vectors: int) -> Any:
    """Makes `c[r, v] (+)= sum over k of a[r, k] * b[k, v]`, where v counts vectors of LANES.

    Each matrix is a tuple: a flat array, the offset of its first element, and its strides.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        def addresser(index: int) -> Any:
            array, offset, *strides = cgutils.unpack_tuple(builder, arguments[index])
            data = context.make_array(signature.args[index][0])(context, builder, array).data

            def address(*indices: Any) -> ir.Value:
                total = offset
                for step, stride in zip(indices, strides, strict=True):
                    total = builder.add(total, builder.mul(stride, stride.type(step) if type(step) is int else step))
                return builder.gep(data, [total])

            return address

        def as_vector(pointer: ir.Value) -> ir.Value:
            return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())

        a, b, c = addresser(0), addresser(1), addresser(2)
        depth, accumulate, ahead = arguments[3:]
        cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        sums = {cell: cgutils.alloca_once_value(builder, _FLOATS([0.0] * LANES)) for cell in cells}
        with builder.if_then(accumulate):
            for cell in cells:
                builder.store(builder.load(as_vector(c(*cell)), align=1), sums[cell])

        with cgutils.for_range(builder, depth) as loop:
            for vector in range(vectors):
                pointer = b(loop.index, vector)
                if rows < MAX_ROWS:  # few rows wait for memory, not for arithmetic
                    upcoming = builder.bitcast(builder.gep(pointer, [ahead]), cgutils.voidptr_t)
                    _call(builder, "llvm.prefetch.p0", ir.VoidType(), upcoming, _INT32(0), _INT32(3), _INT32(1))
                weights = _widen(builder, builder.load(as_vector(pointer), align=1), signature.args[1][0].dtype)
                for row in range(rows):
                    factor = _broadcast(builder, builder.load(a(row, loop.index)))
                    total = sums[row, vector]
                    fused = _call(builder, f"llvm.fma.v{LANES}f32", _FLOATS, factor, weights, builder.load(total))
                    builder.store(fused, total)

        for cell in cells:
            builder.store(builder.load(sums[cell]), as_vector(c(*cell)), align=1)

    @intrinsic
    def tile(typing_context: Any, a: Any, b: Any, c: Any, depth: Any, accumulate: Any, ahead: Any) -> Any:
        return types.void(a, b, c, types.intp, types.boolean, types.intp), emit

    return tile


_tile_1x4, _tile_2x2, _tile_3x2 = _tile(1, 4), _tile(2, 2), _tile(3, 2)
_tile_1x1, _tile_2x1, _tile_3x1, _tile_4x1, _tile_5x1, _tile_6x1 = (_tile(rows, 1) for rows in range(1, 7))


@helper
def multiply(a: Any, b: Any, c: Any, rows: int, vectors: int, depth: int, accumulate: bool, ahead: int) -> None:
    """`c (+)= a @ b` for `rows` by `vectors` * LANES outputs.

    a is (array, offset, row stride), b is (array, offset, depth stride, vector stride), c is like a.
    While an element of b is read, the one `ahead` of it is fetched from memory.
    """
    a_array, a_offset, a_stride = a
    b_array, b_offset, b_stride, b_vector_stride = b
    c_array, c_offset, c_stride = c
    vector = 0
    while vector < vectors:
        # With few rows a wider tile keeps enough independent sums going.
        width = 4 if rows == 1 and vectors - vector >= 4 else 2 if rows in (2, 3) and vectors - vector >= 2 else 1
        right = (b_array, b_offset + vector * b_vector_stride, b_stride, b_vector_stride)
        for row in range(0, rows, MAX_ROWS):
            left = (a_array, a_offset + row * a_stride, a_stride, 1)
            out = (c_array, c_offset + row * c_stride + vector * LANES, c_stride, LANES)
            height = rows - row
            if height >= 6:
                _tile_6x1(left, right, out, depth, accumulate, ahead)
            elif width == 4:
                _tile_1x4(left, right, out, depth, accumulate, ahead)
            elif width == 2 and height == 2:
                _tile_2x2(left, right, out, depth, accumulate, ahead)
            elif width == 2:
                _tile_3x2(left, right, out, depth, accumulate, ahead)
            elif height == 5:
                _tile_5x1(left, right, out, depth, accumulate, ahead)
            elif height == 4:
                _tile_4x1(left, right, out, depth, accumulate, ahead)
            elif height == 3:
                _tile_3x1(left, right, out, depth, accumulate, ahead)
            elif height == 2:
                _tile_2x1(left, right, out, depth, accumulate, ahead)
            else:
                _tile_1x1(left, right, out, depth, accumulate, ahead)
        vector += width
