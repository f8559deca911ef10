"""Machine operations that kernels need and Numba lacks. LLVM picks AVX2, AVX-512 or NEON for the vectors.

Masks and hashes are `int64` like every other number, so no expression mixes signed and unsigned types. Signed overflow
is undefined in Numba, hence the wrapping operations. Positions are in bytes from the start of an array of any type.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from llvmlite import ir

from tokenmill.jit.kernels import inline, operation
from tokenmill.types import Bytes

if TYPE_CHECKING:
    from tokenmill.jit.compiler import Memory

BLOCK = 64  # The bytes that one mask describes. The first byte has the lowest bit, and examples show that bit first.

# `array[unsigned(i)]` is `array[i]` for an `i` that is never negative. Numba tests every signed index, to count a
# negative one from the end, and that slows a hot loop. Only index with it: mixed with signed numbers it makes floats.
unsigned = np.uint64

_AHEAD_BYTES = 2048
_I1, _I8, _I32, _I64, _I128 = (ir.IntType(width) for width in (1, 8, 32, 64, 128))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """For operations: a vector of so many copies."""
    vector = ir.VectorType(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(_I32, lanes)(None))


def _splat(builder: Any, value: Any, lane: Any = _I8) -> Any:
    """A block of copies."""
    return broadcast(builder, builder.trunc(value, lane), 8 * BLOCK // lane.width)


@operation
def bytes_equal(builder: Any, text: "Memory", position: Any, byte: Any) -> Any:
    """A mask of the 64 bytes from `position` that equal `byte`."""
    block = text.load(position, ir.VectorType(_I8, BLOCK), BLOCK)
    return builder.bitcast(builder.icmp_unsigned("==", block, _splat(builder, byte)), _I64)


@operation
def bytes_between(builder: Any, text: "Memory", position: Any, low: Any, high: Any) -> Any:
    """A mask of the 64 bytes from `position` that lie in `low..high`, both included.

    One comparison does: subtracting `low` wraps a smaller byte around to a large one.
    """
    above_low = builder.sub(text.load(position, ir.VectorType(_I8, BLOCK), BLOCK), _splat(builder, low))
    return builder.bitcast(builder.icmp_unsigned("<=", above_low, _splat(builder, builder.sub(high, low))), _I64)


@operation
def bytes_above(builder: Any, text: "Memory", position: Any, shift: Any, floor: Any) -> Any:
    """A mask of the 64 bytes from `position` that, with `shift` added and read as signed, are above `floor`."""
    shifted = builder.add(text.load(position, ir.VectorType(_I8, BLOCK), BLOCK), _splat(builder, shift))
    return builder.bitcast(builder.icmp_signed(">", shifted, _splat(builder, floor)), _I64)


@operation
def load8(builder: Any, source: "Memory", position: Any) -> Any:
    """`source[position]` as an `int64`, without the test for a negative index."""
    return builder.zext(source.load(position, _I8, 1), _I64)


@operation
def load64(builder: Any, source: "Memory", position: Any) -> Any:
    """Eight bytes, the first in the lowest bits."""
    return source.load(position, _I64, 8)


def least_of(count: int) -> Callable[..., int]:
    """The operation that gives the least of `count` `int32`."""

    def emit(builder: Any, source: "Memory", position: Any) -> Any:
        numbers = source.load(position, ir.VectorType(_I32, count), 4 * count)
        return builder.sext(_call(builder, f"llvm.vector.reduce.smin.v{count}i32", _I32, numbers), _I64)

    return operation(emit)


@operation
def store64(builder: Any, target: "Memory", position: Any, value: Any) -> None:
    builder.store(value, target.pointer(position, _I64, 8), align=1)


@operation
def store_widened(builder: Any, target: "Memory", position: Any, eight_bytes: Any, base: Any) -> None:
    """Stores eight `int64`: each of the bytes, plus `base`. The bytes 0, 3, 7... and 64 give 64, 67, 71..."""
    kind = ir.VectorType(_I64, 8)
    widened = builder.zext(builder.bitcast(eight_bytes, ir.VectorType(_I8, 8)), kind)
    builder.store(builder.add(widened, _splat(builder, base, _I64)), target.pointer(position, kind, BLOCK), align=1)


def _fixed_copy(size: int) -> Callable[..., int]:
    def emit(builder: Any, target: "Memory", at: Any, source: "Memory", position: Any) -> None:
        kind = ir.VectorType(_I8, size)
        builder.store(source.load(position, kind, size), target.pointer(at, kind, size), align=1)

    return operation(emit)


copy16 = _fixed_copy(16)
copy64 = _fixed_copy(64)


@operation
def copy_bytes(builder: Any, target: "Memory", at: Any, source: "Memory", position: Any, length: Any) -> None:
    """The two ranges may overlap."""
    places, volatile = (target.span(at, length), source.span(position, length)), _I1(0)
    _call(builder, "llvm.memmove.p0.p0.i64", ir.VoidType(), *places, length, volatile)


@operation
def prefetch(builder: Any, source: "Memory", position: Any) -> None:
    """Asks for a cache line. Never faults, wherever it points."""
    for_reading, keep_close, data_cache = _I32(0), _I32(3), _I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), source.unchecked(position), for_reading, keep_close, data_cache)


@inline
def read_ahead(text: Bytes, position: int) -> None:
    """For a loop that does little with each block: the processor's own guessing stops at the end of every page."""
    prefetch(text, position + _AHEAD_BYTES)


@operation
def rarely(builder: Any, condition: Any) -> Any:
    """The condition itself. The compiler then gives the other branch the straight path, and the registers."""
    return _call(builder, "llvm.expect.i64", _I64, condition, _I64(0))


@operation
def lowest_bit(builder: Any, mask: Any) -> Any:
    """The index of the lowest set bit, or 64: 0010 1100 gives 2."""
    return builder.cttz(mask, _I1(0))


@operation
def clear_lowest(builder: Any, mask: Any) -> Any:
    """Drops the lowest set bit. Subtracting 1 borrows from just that bit: 0010 1100 & 1100 1100 = 0000 1100."""
    return builder.and_(mask, builder.sub(mask, _I64(1)))


@operation
def count_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


@operation
def low_bits(builder: Any, count: Any) -> Any:
    """A mask of the lowest `count` bits, or of all from 64 on: 3 gives 1110 0000."""
    partial = builder.not_(builder.shl(_I64(-1), count))
    return builder.select(builder.icmp_unsigned("<", count, _I64(64)), partial, _I64(-1))


@operation
def shift_right(builder: Any, mask: Any, distance: Any) -> Any:
    """Shifts zeros in, where `>>` would copy the sign."""
    return builder.lshr(mask, distance)


@operation
def wrapping_add(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, right)


@operation
def wrapping_multiply(builder: Any, left: Any, right: Any) -> Any:
    return builder.mul(left, right)


@operation
def fold_multiply(builder: Any, left: Any, right: Any) -> Any:
    """The two halves of the 128-bit product, xored: the mixing step of a hash."""
    product = builder.mul(builder.zext(left, _I128), builder.zext(right, _I128))
    return builder.xor(builder.trunc(product, _I64), builder.trunc(builder.lshr(product, _I128(64)), _I64))


def _ldexp(builder: Any, number: Any, exponent: Any) -> Any:
    """`number * 2**exponent`. With `math.ldexp`, a kernel would call into Numba."""
    return _call(builder, "ldexp", ir.DoubleType(), number, builder.trunc(exponent, _I32))


ldexp = cast(Callable[[float, int], float], operation(_ldexp))
