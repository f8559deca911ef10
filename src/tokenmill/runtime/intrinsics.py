"""Machine operations that kernels need and Numba lacks. LLVM picks AVX2, AVX-512 or NEON for the vectors.

Masks and hashes are `int64` like every other number, so no expression mixes signed and unsigned types. Signed overflow
is undefined in Numba, hence the wrapping operations. Positions are in bytes from the start of an array of any type.
With NUMBA_BOUNDSCHECK=1 every load and store here is checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK = 64  # The bytes that one mask describes.

_I1, _I8, _I32, _I64, _I128 = (ir.IntType(width) for width in (1, 8, 32, 64, 128))


class _Memory:
    """An array argument, seen as bytes."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(array_type)(context, builder, value)

    def unchecked(self, position: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(self._array.data, _I8.as_pointer()), [position])

    def span(self, position: Any, length: Any) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            limit = builder.add(builder.mul(self._array.nitems, self._array.itemsize), _I64(1))
            for bound in (position, length, builder.add(position, length)):
                cgutils.do_boundscheck(self._context, builder, bound, limit)
        return self.unchecked(position)

    def pointer(self, position: Any, kind: Any, size: int) -> Any:
        return self._builder.bitcast(self.span(position, _I64(size)), kind.as_pointer())

    def load(self, position: Any, kind: Any, size: int) -> Any:
        return self._builder.load(self.pointer(position, kind, size), align=1)


def _operation(emit: Callable[..., Any]) -> Callable[..., int]:
    """Makes an intrinsic of `emit(builder, *arguments)`, which sees arrays as `_Memory` and numbers as `i64`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            _Memory(context, builder, kind, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        result = emit(builder, *arguments)
        return _I64(0) if result is None else result

    def typed(*kinds: Any) -> Any:
        return types.int64(*(kind if isinstance(kind, types.Array) else types.int64 for kind in kinds)), generate

    by_arity = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
        4: lambda _, a, b, c, d: typed(a, b, c, d),
        5: lambda _, a, b, c, d, e: typed(a, b, c, d, e),
    }
    operation: Callable[..., int] = intrinsic(by_arity[emit.__code__.co_argcount - 1])
    return operation


def _splat(builder: Any, value: Any) -> Any:
    vector = ir.VectorType(_I8, BLOCK)(ir.Undefined)
    first = builder.insert_element(vector, builder.trunc(value, _I8), _I32(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(_I32, BLOCK)(None))


@_operation
def bytes_equal(builder: Any, text: _Memory, position: Any, byte: Any) -> Any:
    """A mask of the 64 bytes from `position` that equal `byte`."""
    block = text.load(position, ir.VectorType(_I8, BLOCK), BLOCK)
    return builder.bitcast(builder.icmp_unsigned("==", block, _splat(builder, byte)), _I64)


@_operation
def bytes_between(builder: Any, text: _Memory, position: Any, low: Any, high: Any) -> Any:
    """A mask of the 64 bytes from `position` that lie in `low..high`, both included."""
    above_low = builder.sub(text.load(position, ir.VectorType(_I8, BLOCK), BLOCK), _splat(builder, low))
    return builder.bitcast(builder.icmp_unsigned("<=", above_low, _splat(builder, builder.sub(high, low))), _I64)


@_operation
def load8(builder: Any, source: _Memory, position: Any) -> Any:
    """`source[position]` as an `int64`, without the test for a negative index."""
    return builder.zext(source.load(position, _I8, 1), _I64)


@_operation
def load64(builder: Any, source: _Memory, position: Any) -> Any:
    """Eight bytes, the first in the lowest bits."""
    return source.load(position, _I64, 8)


@_operation
def store64(builder: Any, target: _Memory, position: Any, value: Any) -> None:
    builder.store(value, target.pointer(position, _I64, 8), align=1)


def _fixed_copy(size: int) -> Callable[..., int]:
    def emit(builder: Any, target: _Memory, at: Any, source: _Memory, position: Any) -> None:
        kind = ir.VectorType(_I8, size)
        builder.store(source.load(position, kind, size), target.pointer(at, kind, size), align=1)

    return _operation(emit)


copy16 = _fixed_copy(16)
copy64 = _fixed_copy(64)


@_operation
def copy_bytes(builder: Any, target: _Memory, at: Any, source: _Memory, position: Any, length: Any) -> None:
    """The two ranges may overlap."""
    cgutils.raw_memmove(builder, target.span(at, length), source.span(position, length), length, 1)


@_operation
def prefetch(builder: Any, source: _Memory, position: Any) -> None:
    """Asks for a cache line. Never faults, wherever it points."""
    address = source.unchecked(position)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    for_reading, keep_close, data_cache = _I32(0), _I32(3), _I32(1)
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, for_reading, keep_close, data_cache])


@_operation
def lowest_bit(builder: Any, mask: Any) -> Any:
    """The index of the lowest set bit, or 64."""
    return builder.cttz(mask, _I1(0))


@_operation
def highest_bit(builder: Any, mask: Any) -> Any:
    """The index of the highest set bit, or -1."""
    return builder.sub(_I64(63), builder.ctlz(mask, _I1(0)))


@_operation
def clear_lowest(builder: Any, mask: Any) -> Any:
    return builder.and_(mask, builder.sub(mask, _I64(1)))


@_operation
def count_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


@_operation
def low_bits(builder: Any, count: Any) -> Any:
    """A mask of the lowest `count` bits: all of them from 64 on."""
    partial = builder.not_(builder.shl(_I64(-1), count))
    return builder.select(builder.icmp_unsigned("<", count, _I64(64)), partial, _I64(-1))


@_operation
def shift_right(builder: Any, mask: Any, distance: Any) -> Any:
    """Shifts zeros in, where `>>` would copy the sign."""
    return builder.lshr(mask, distance)


@_operation
def wrapping_add(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, right)


@_operation
def wrapping_multiply(builder: Any, left: Any, right: Any) -> Any:
    return builder.mul(left, right)


@_operation
def fold_multiply(builder: Any, left: Any, right: Any) -> Any:
    """The two halves of the 128-bit product, xored: the mixing step of a hash."""
    product = builder.mul(builder.zext(left, _I128), builder.zext(right, _I128))
    return builder.xor(builder.trunc(product, _I64), builder.trunc(builder.lshr(product, _I128(64)), _I64))
