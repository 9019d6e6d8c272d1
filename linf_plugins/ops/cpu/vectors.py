"""An explicit SIMD type for Numba.

A `Vector` may be wider than a register. LLVM splits it for AVX-512, AVX2 or NEON, so one
operation on a wide vector is a row of independent instructions, and `join` and `split` are free.
Comparisons give int32 lanes of all ones or all zeros. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes = Any
"""Annotates a `Vector` value inside a kernel."""

MAGNITUDE = 0x7FFFFFFF
SIGN = -0x80000000

_I32 = ir.IntType(32)
_intrinsic: Callable[[Any], Any] = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _broadcast(context: Any, builder: Any, value: Any, source: types.Type, vector: Vector) -> Any:
    if isinstance(source, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, source, vector.dtype), _I32(0))
    return _shuffle(builder, first, empty, [0] * vector.lanes)


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: types.Type) -> Any:
    matrix = signature.args[0]
    indices = [context.cast(builder, args[n], signature.args[n], types.intp) for n in (1, 2)]
    array = context.make_array(matrix)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, matrix, array, indices)
    return builder.bitcast(pointer, context.get_value_type(pointee).as_pointer())


def _alignment(matrix: Any) -> int:
    return min(4, matrix.dtype.bitwidth // 8)


@_intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """`matrix[row, column : column + lanes]`."""
    vector = Vector(matrix.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, vector), align=_alignment(matrix))

    return vector(matrix, row, column, lanes), emit


@_intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """Write a vector or a scalar, starting at `matrix[row, column]`."""
    stored = value if isinstance(value, Vector) else matrix.dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args, stored), align=_alignment(matrix))

    return types.void(matrix, row, column, stored), emit


@_intrinsic
def splat(_: Any, scalar: Any, lanes: Any) -> Any:
    """The scalar in every lane, as float32 or int32."""
    vector = Vector(types.float32 if isinstance(scalar, types.Float) else types.int32, lanes.literal_value)
    return vector(scalar, lanes), lambda context, builder, _, args: _broadcast(
        context, builder, args[0], scalar, vector
    )


@_intrinsic
def join(_: Any, parts: Any) -> Any:
    """Concatenate a tuple of 2, 4 or 8 vectors."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[0])
        while len(values) > 1:
            lanes = range(2 * values[0].type.count)
            values = [_shuffle(builder, a, b, lanes) for a, b in zip(values[::2], values[1::2], strict=True)]
        return values[0]

    return Vector(parts.dtype.dtype, parts.dtype.lanes * parts.count)(parts), emit


@_intrinsic
def split(_: Any, vector: Any, count: Any) -> Any:
    """A tuple of `count` equal parts."""
    lanes = vector.lanes // count.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [_shuffle(builder, args[0], args[0], range(n, n + lanes)) for n in range(0, vector.lanes, lanes)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(Vector(vector.dtype, lanes), count.literal_value)(vector, count), emit


@_intrinsic
def transpose(_: Any, rows: Any) -> Any:
    """Transpose a tuple of eight vectors of eight lanes."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[0])
        for step in (1, 2, 4):  # swap the off-diagonal blocks of this size
            for r in (r for r in range(8) if not r & step):
                a, b = values[r], values[r + step]
                values[r] = _shuffle(builder, a, b, [n + 8 - step if n & step else n for n in range(8)])
                values[r + step] = _shuffle(builder, a, b, [n + 8 if n & step else n + step for n in range(8)])
        return context.make_tuple(builder, rows, values)

    return rows(rows), emit


@_intrinsic
def shifted(_: Any, vector: Any, first: Any) -> Any:
    """Each lane moved up by one, and the scalar `first` in lane 0."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        filler = _broadcast(context, builder, args[1], first, vector)
        return _shuffle(builder, args[0], filler, [vector.lanes, *range(vector.lanes - 1)])

    return vector(vector, first), emit


@_intrinsic
def where(_: Any, comparison: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = builder.icmp_signed("<", args[0], ir.Constant(args[0].type, None))
        return builder.select(flags, _broadcast(context, builder, args[1], chosen, otherwise), args[2])

    return otherwise(comparison, chosen, otherwise), emit


@_intrinsic
def lane_flags(_: Any, comparison: Any) -> Any:
    """An integer whose bit n is set where lane n compared true."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = builder.icmp_signed("<", args[0], ir.Constant(args[0].type, None))
        return builder.zext(builder.bitcast(flags, ir.IntType(comparison.lanes)), ir.IntType(64))

    return types.int64(comparison), emit


@_intrinsic
def widen(_: Any, low: Any, high: Any) -> Any:
    """int64 lanes from their two int32 halves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        order = [n + half for n in range(low.lanes) for half in (0, low.lanes)]
        return builder.bitcast(
            _shuffle(builder, args[0], args[1], order), context.get_value_type(signature.return_type)
        )

    return Vector(types.int64, low.lanes)(low, high), emit


@_intrinsic
def item(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]`, without the test for negative indices."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, matrix.dtype))

    return matrix.dtype(matrix, row, column), emit


@_intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start fetching a cache line. It may lie outside the matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args, types.uint8)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"),
            [address, _I32(0), _I32(3), _I32(1)],
        )

    return types.void(matrix, row, column), emit


@_intrinsic
def scratch(_: Any, rows: Any, columns: Any, dtype: Any) -> Any:
    """An empty matrix on the thread's stack. Its sides must be constants."""
    matrix, shape = types.Array(dtype.dtype, 2, "C"), (rows.literal_value, columns.literal_value)

    def emit(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        data = cgutils.alloca_once(builder, context.get_data_type(matrix.dtype), shape[0] * shape[1])
        data.align, size = 64, matrix.dtype.bitwidth // 8
        array, integer = context.make_array(matrix)(context, builder), partial(context.get_constant, types.intp)
        sides, strides = [*map(integer, shape)], [integer(shape[1] * size), integer(size)]
        context.populate_array(array, data=data, shape=sides, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    return matrix(rows, columns, dtype), emit


@_intrinsic
def count_ones(_: Any, word: Any) -> Any:
    return word(word), lambda _context, builder, _signature, args: builder.ctpop(args[0])


def _conversion(dtype: types.Type, instruction: str) -> Any:
    def convert(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], context.get_value_type(signature.return_type))

        return Vector(dtype, vector.lanes)(vector), emit

    return _intrinsic(convert)


as_bits = _conversion(types.int32, "bitcast")
as_floats = _conversion(types.float32, "bitcast")
to_floats = _conversion(types.float32, "sitofp")
to_halves = _conversion(types.int16, "trunc")
from_halves = _conversion(types.int32, "zext")

_Emit = Callable[[Any, Any, Any], Any]


def _by_type(on_floats: _Emit, on_integers: _Emit) -> _Emit:
    return lambda builder, a, b: (on_floats if a.type.element == ir.FloatType() else on_integers)(builder, a, b)


def _contracted(instruction: str) -> _Emit:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


_add = _by_type(_contracted("fadd"), ir.IRBuilder.add)
_exceeds = _by_type(
    lambda builder, a, b: builder.fcmp_ordered(">", a, b), lambda builder, a, b: builder.icmp_signed(">", a, b)
)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(_exceeds(builder, a, b), a, b)


def _define(function: Any, operation: _Emit, dtype: types.Type | None = None) -> None:
    """Teach Numba a binary operation on two vectors, or on a vector and a scalar."""

    @type_callable(function)
    def _type(_: Any) -> Any:
        def result(left: Any, right: Any) -> Vector | None:
            vector = left if isinstance(left, Vector) else right
            return Vector(dtype or vector.dtype, vector.lanes) if isinstance(vector, Vector) else None

        return result

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def _lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        return operation(
            builder, *(_broadcast(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True))
        )


def _reduction(operation: _Emit) -> Any:
    def reduce(_: Any, vector: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            value = args[0]
            while half := value.type.count // 2:
                value = operation(builder, *(_shuffle(builder, value, value, range(n, n + half)) for n in (0, half)))
            return builder.extract_element(value, _I32(0))

        return vector.dtype(vector), emit

    return _intrinsic(reduce)


@_intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _larger(builder, args[0], _broadcast(context, builder, args[1], right, left))

    return left(left, right), emit


@_intrinsic
def fused(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """left · right + addend in one instruction, also where the same product is needed twice."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind, name = ir.FunctionType(args[0].type, [args[0].type] * 3), f"llvm.fmuladd.v{left.lanes}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return left(left, right, addend), emit


leading_zeros: Any = numbers.leading_zeros
trailing_zeros: Any = numbers.trailing_zeros
lane_sum = _reduction(_add)
lane_maximum = _reduction(_larger)

_define(operator.add, _add)
_define(operator.sub, _by_type(ir.IRBuilder.fsub, ir.IRBuilder.sub))
_define(operator.mul, _contracted("fmul"))
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.lshift, ir.IRBuilder.shl)
_define(operator.rshift, ir.IRBuilder.ashr)
_define(
    operator.gt,
    lambda builder, a, b: builder.sext(_exceeds(builder, a, b), ir.VectorType(_I32, a.type.count)),
    types.int32,
)
