"""Bitmaps with one bit for each byte of a text. Examples show the lowest bit first, in the order of the text."""

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import BLOCK, bytes_between, low_bits, lowest_bit, shift_right, unsigned, wrapping_add
from tokenmill.jit.kernels import inline
from tokenmill.types import Bits, Bytes


def new_bits(size: int) -> Bits:
    """Zeros for positions 0 to `size`, and one more block to look ahead into."""
    return replay.zeros(size // BLOCK + 2)


@inline
def has_bit(bits: Bits, position: int) -> bool:
    return bool(bits[unsigned(position >> 6)] >> (position & 63) & 1)


@inline
def set_bit(bits: Bits, position: int) -> None:
    bits[unsigned(position >> 6)] |= 1 << (position & 63)


@inline
def clear_bit(bits: Bits, position: int) -> None:
    bits[unsigned(position >> 6)] &= ~(1 << (position & 63))


@inline
def find_next_bit(bits: Bits, position: int) -> int:
    """The first set position after `position`. There must be one."""
    block = position >> 6
    mask = bits[unsigned(block)] & ~low_bits((position & 63) + 1)
    while not mask:
        block += 1
        mask = bits[unsigned(block)]
    return block * BLOCK + lowest_bit(mask)


@inline
def after(mask: int, earlier: int) -> int:
    """The bytes that follow a byte of `mask`. `earlier` is the same mask for the block before.

    0110 0000 gives 0011 0000, or 1011 0000 if `earlier` ends in a 1.
    """
    return mask << 1 | shift_right(earlier, 63)


@inline
def before(mask: int, later: int) -> int:
    """The bytes that precede a byte of `mask`. `later` is the same mask for the next block.

    0110 0000 gives 1100 0000, or 1100 0001 if `later` begins with a 1.
    """
    return shift_right(mask, 1) | later << 63


@inline
def extend_runs(seeds: int, through: int) -> int:
    """Extends each seed bit to the end of the run of 1s in `through` that it lies in.

    through 0111 0110
    seeds   0010 0000
    sum     0100 1110     Adding the seed carries to the end of its run,
    result  0011 0000     so these are the bits of `through` that changed.
    """
    seeds &= through
    return ((wrapping_add(through, seeds) ^ through) & through) | seeds


@inline
def mask_continuations(text: Bytes, position: int) -> int:
    """The bytes of a block that do not start a character."""
    return bytes_between(text, position, 0x80, 0xBF)


@inline
def mask_multibyte_leads(text: Bytes, position: int, size: int) -> int:
    """The bytes of a block, short of `size`, that start a character outside ASCII."""
    return bytes_between(text, position, 0xC0, 0xFF) & low_bits(size - position)
