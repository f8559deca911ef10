"""Bitmaps with one bit for each byte of a text."""

import numpy as np

from tokenmill.jit.decorators import inline
from tokenmill.jit.intrinsics import BLOCK, bytes_between, low_bits, lowest_bit, shift_right, wrapping_add
from tokenmill.types import Bits, Bytes


def new_bits(size: int) -> Bits:
    """Zeros for positions 0 to `size`, and one more block to look ahead into."""
    return np.zeros(size // BLOCK + 2, np.int64)


@inline
def has_bit(bits: Bits, position: int) -> bool:
    return bool(bits[np.uint64(position >> 6)] >> (position & 63) & 1)


@inline
def set_bit(bits: Bits, position: int) -> None:
    bits[np.uint64(position >> 6)] |= 1 << (position & 63)


@inline
def clear_bit(bits: Bits, position: int) -> None:
    bits[np.uint64(position >> 6)] &= ~(1 << (position & 63))


@inline
def next_bit(bits: Bits, position: int) -> int:
    """The first set position after `position`. There must be one."""
    block = position >> 6
    mask = bits[np.uint64(block)] & ~low_bits((position & 63) + 1)
    while not mask:
        block += 1
        mask = bits[np.uint64(block)]
    return block * BLOCK + lowest_bit(mask)


@inline
def after(mask: int, earlier: int) -> int:
    """The bytes that follow a byte of `mask`. `earlier` is the same mask for the block before."""
    return mask << 1 | shift_right(earlier, 63)


@inline
def before(mask: int, later: int) -> int:
    """The bytes that precede a byte of `mask`. `later` is the same mask for the next block."""
    return shift_right(mask, 1) | later << 63


@inline
def runs_from(seeds: int, through: int) -> int:
    """The bytes of `through` from each seed to the end of its run: adding a seed carries exactly that far."""
    seeds &= through
    return (wrapping_add(through, seeds) ^ through) & through | seeds


@inline
def continuations(text: Bytes, position: int) -> int:
    """The bytes of a block that do not start a character."""
    return bytes_between(text, position, 0x80, 0xBF)


@inline
def multibyte_leads(text: Bytes, position: int, size: int) -> int:
    """The bytes of a block, short of `size`, that start a character outside ASCII."""
    return bytes_between(text, position, 0xC0, 0xFF) & low_bits(size - position)
