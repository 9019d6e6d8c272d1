"""An explicit SIMD type for Numba.

A `Vector` may be wider than a register. LLVM splits it for AVX-512, AVX2 or NEON, so one operation on a wide vector
becomes several independent instructions, and `join` and `split` cost nothing. A comparison returns int32 lanes that are
all ones or all zeros. No function here checks bounds.

The functions are Numba intrinsics, so kernels call them without the first parameter, the typing context.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, typing
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.cpython.unsafe import numbers
from numba.extending import lower_builtin, models, register_model, type_callable

from .compiler import Jitted, Lowering, Values, define_intrinsic

Lanes = Any
"""The value of a `Vector` inside a kernel. It has no Python class, because it exists only in compiled code."""
_Operation = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]
"""Emits a binary operation on two vectors."""

MAGNITUDE = 0x7FFFFFFF
"""The bits of a float32 other than its sign."""
SIGN = -0x80000000
"""The sign bit of a float32, as an int32."""

_I32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `lanes` values of one dtype."""

    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _broadcast(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, value_type: types.Type, vector: Vector
) -> ir.Value:
    """Copy a scalar into every lane. A vector is returned unchanged."""
    if isinstance(value_type, Vector):
        return value
    undefined = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(undefined, context.cast(builder, value, value_type, vector.dtype), _I32(0))
    return _shuffle(builder, first, undefined, [0] * vector.lanes)


def _address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values, pointee: types.Type
) -> ir.Value:
    """Return a pointer to `matrix[row, column]`, where those are the first three arguments."""
    matrix = signature.args[0]
    indices = [context.cast(builder, args[n], signature.args[n], types.intp) for n in (1, 2)]
    array = context.make_array(matrix)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, matrix, array, indices)
    return builder.bitcast(pointer, context.get_value_type(pointee).as_pointer())


def _alignment(matrix: types.Array) -> int:
    return min(4, matrix.dtype.bitwidth // 8)  # type: ignore[attr-defined]


def _is_true(builder: ir.IRBuilder, comparison: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", comparison, ir.Constant(comparison.type, None))


@define_intrinsic
def load(
    _: object, matrix: types.Array, row: types.Integer, column: types.Integer, lanes: types.IntegerLiteral
) -> Lowering:
    """Return `matrix[row, column : column + lanes]`."""
    vector = Vector(matrix.dtype, lanes.literal_value)

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.load(_address(context, builder, signature, args, vector), align=_alignment(matrix))

    return vector(matrix, row, column, lanes), emit


@define_intrinsic
def item(_: object, matrix: types.Array, row: types.Integer, column: types.Integer) -> Lowering:
    """Return `matrix[row, column]`, without Numba's test for negative indices."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.load(_address(context, builder, signature, args, matrix.dtype))

    return matrix.dtype(matrix, row, column), emit


@define_intrinsic
def store(_: object, matrix: types.Array, row: types.Integer, column: types.Integer, value: types.Type) -> Lowering:
    """Write a vector or a scalar, starting at `matrix[row, column]`."""
    stored = value if isinstance(value, Vector) else matrix.dtype

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        builder.store(args[3], _address(context, builder, signature, args, stored), align=_alignment(matrix))

    return types.void(matrix, row, column, stored), emit


@define_intrinsic
def prefetch(_: object, matrix: types.Array, row: types.Integer, column: types.Integer) -> Lowering:
    """Start fetching a cache line. The position may be outside the matrix."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        address = _address(context, builder, signature, args, types.uint8)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # for reading, into all levels of the data cache

    return types.void(matrix, row, column), emit


@define_intrinsic
def scratch(_: object, rows: types.IntegerLiteral, columns: types.IntegerLiteral, dtype: types.NumberClass) -> Lowering:
    """Return an uninitialised matrix on the thread's stack. Its dimensions must be constants."""
    matrix = types.Array(dtype.dtype, 2, "C")
    height = rows.literal_value
    width = columns.literal_value
    itemsize = matrix.dtype.bitwidth // 8

    def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, _args: Values) -> ir.Value:
        data = cgutils.alloca_once(builder, context.get_data_type(matrix.dtype), height * width)
        data.align = 64
        array = context.make_array(matrix)(context, builder)
        shape = [context.get_constant(types.intp, n) for n in (height, width)]
        strides = [context.get_constant(types.intp, n) for n in (width * itemsize, itemsize)]
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()

    return matrix(rows, columns, dtype), emit


@define_intrinsic
def splat(_: object, scalar: types.Number, lanes: types.IntegerLiteral) -> Lowering:
    """Return a float32 or int32 vector with the scalar in every lane."""
    vector = Vector(types.float32 if isinstance(scalar, types.Float) else types.int32, lanes.literal_value)

    def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        return _broadcast(context, builder, args[0], scalar, vector)

    return vector(scalar, lanes), emit


@define_intrinsic
def join(_: object, parts: types.UniTuple) -> Lowering:
    """Concatenate a tuple of 2, 4 or 8 vectors."""

    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[0])
        while len(values) > 1:
            lanes = range(2 * values[0].type.count)
            values = [_shuffle(builder, a, b, lanes) for a, b in zip(values[::2], values[1::2], strict=True)]
        return values[0]

    return Vector(parts.dtype.dtype, parts.dtype.lanes * parts.count)(parts), emit


@define_intrinsic
def split(_: object, vector: Vector, count: types.IntegerLiteral) -> Lowering:
    """Split a vector into a tuple of `count` equal parts."""
    lanes = vector.lanes // count.literal_value

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        parts = [_shuffle(builder, args[0], args[0], range(n, n + lanes)) for n in range(0, vector.lanes, lanes)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(Vector(vector.dtype, lanes), count.literal_value)(vector, count), emit


@define_intrinsic
def transpose(_: object, rows: types.UniTuple) -> Lowering:
    """Transpose a tuple of eight vectors of eight lanes."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[0])
        for step in (1, 2, 4):  # swap the off-diagonal blocks of this size
            for r in (r for r in range(8) if not r & step):
                a = values[r]
                b = values[r + step]
                values[r] = _shuffle(builder, a, b, [n + 8 - step if n & step else n for n in range(8)])
                values[r + step] = _shuffle(builder, a, b, [n + 8 if n & step else n + step for n in range(8)])
        return context.make_tuple(builder, rows, values)

    return rows(rows), emit


@define_intrinsic
def shift_lanes(_: object, vector: Vector, first: types.Number) -> Lowering:
    """Move each lane up by one, and put the scalar `first` in lane 0."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        filler = _broadcast(context, builder, args[1], first, vector)
        return _shuffle(builder, args[0], filler, [vector.lanes, *range(vector.lanes - 1)])

    return vector(vector, first), emit


@define_intrinsic
def widen(_: object, low: Vector, high: Vector) -> Lowering:
    """Combine two int32 vectors into the low and high halves of an int64 vector."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        order = [n + half for n in range(low.lanes) for half in (0, low.lanes)]
        interleaved = _shuffle(builder, args[0], args[1], order)
        return builder.bitcast(interleaved, context.get_value_type(signature.return_type))

    return Vector(types.int64, low.lanes)(low, high), emit


@define_intrinsic
def where(_: object, comparison: Vector, if_true: types.Type, if_false: Vector) -> Lowering:
    """Select between two vectors, lane by lane. `if_true` may also be a scalar."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        flags = _is_true(builder, args[0])
        return builder.select(flags, _broadcast(context, builder, args[1], if_true, if_false), args[2])

    return if_false(comparison, if_true, if_false), emit


@define_intrinsic
def lane_flags(_: object, comparison: Vector) -> Lowering:
    """Return an integer whose bit n is set if lane n of the comparison is true."""

    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        bits = builder.bitcast(_is_true(builder, args[0]), ir.IntType(comparison.lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(comparison), emit


@define_intrinsic
def count_ones(_: object, word: types.Integer) -> Lowering:
    """Count the bits that are set in an integer."""

    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        return builder.ctpop(args[0])

    return word(word), emit


leading_zeros: Jitted = numbers.leading_zeros
trailing_zeros: Jitted = numbers.trailing_zeros


def _define_conversion(dtype: types.Type, instruction: str) -> Jitted:
    def convert(_: object, vector: Vector) -> Lowering:
        def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            return getattr(builder, instruction)(args[0], context.get_value_type(signature.return_type))

        return Vector(dtype, vector.lanes)(vector), emit

    return define_intrinsic(convert)


as_bits = _define_conversion(types.int32, "bitcast")
as_floats = _define_conversion(types.float32, "bitcast")
to_floats = _define_conversion(types.float32, "sitofp")
to_int16 = _define_conversion(types.int16, "trunc")
from_int16 = _define_conversion(types.int32, "zext")


def _is_float(vector: ir.Value) -> bool:
    return vector.type.element == ir.FloatType()


# The "contract" flag lets LLVM fuse a product and a sum into one instruction.
def _add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b, flags=["contract"]) if _is_float(a) else builder.add(a, b)


def _multiply(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fmul(a, b, flags=["contract"])


def _subtract(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fsub(a, b) if _is_float(a) else builder.sub(a, b)


def _is_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fcmp_ordered(">", a, b) if _is_float(a) else builder.icmp_signed(">", a, b)


def _compare_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.sext(_is_greater(builder, a, b), ir.VectorType(_I32, a.type.count))


def _select_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(_is_greater(builder, a, b), a, b)


@define_intrinsic
def maximum(_: object, left: Vector, right: types.Type) -> Lowering:
    """Return the maximum in each lane. `right` may also be a scalar."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        return _select_greater(builder, args[0], _broadcast(context, builder, args[1], right, left))

    return left(left, right), emit


@define_intrinsic
def fma(_: object, left: Vector, right: Vector, addend: Vector) -> Lowering:
    """Return left · right + addend in one instruction. LLVM would not fuse a product that is used twice."""

    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        function_type = ir.FunctionType(args[0].type, [args[0].type] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fmuladd.v{left.lanes}f32")
        return builder.call(function, args)

    return left(left, right, addend), emit


def _define_reduction(operation: _Operation) -> Jitted:
    """Return an intrinsic that reduces a vector to a scalar, by repeatedly combining its two halves."""

    def reduce(_: object, vector: Vector) -> Lowering:
        def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
            value = args[0]
            while value.type.count > 1:
                half = value.type.count // 2
                low = _shuffle(builder, value, value, range(half))
                high = _shuffle(builder, value, value, range(half, 2 * half))
                value = operation(builder, low, high)
            return builder.extract_element(value, _I32(0))

        return vector.dtype(vector), emit

    return define_intrinsic(reduce)


lane_sum = _define_reduction(_add)
lane_maximum = _define_reduction(_select_greater)


def _define_operator(function: Callable, operation: _Operation, dtype: types.Type | None = None) -> None:
    """Overload a binary operator for two vectors, and for a vector and a scalar. `dtype` is that of the result."""

    @type_callable(function)
    def infer(_: typing.Context) -> Callable:
        def result_type(left: types.Type, right: types.Type) -> Vector | None:
            vector = left if isinstance(left, Vector) else right
            return Vector(dtype or vector.dtype, vector.lanes) if isinstance(vector, Vector) else None

        return result_type

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        vector = next(arg_type for arg_type in signature.args if isinstance(arg_type, Vector))
        left = _broadcast(context, builder, args[0], signature.args[0], vector)
        right = _broadcast(context, builder, args[1], signature.args[1], vector)
        return operation(builder, left, right)


_define_operator(operator.add, _add)
_define_operator(operator.sub, _subtract)
_define_operator(operator.mul, _multiply)
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.xor, ir.IRBuilder.xor)
_define_operator(operator.lshift, ir.IRBuilder.shl)
_define_operator(operator.rshift, ir.IRBuilder.ashr)
_define_operator(operator.gt, _compare_greater, types.int32)
