"""Prepares words for a hash table, some 200 at a time: their places, their keys and their first probes.

Working on a group lets vectors make eight keys at once, and lets all slots be prefetched before the first is read.

A slot is four numbers, half a cache line. LOW and HIGH are the key, and FIRST and SECOND are for the table's own use.
A short word's key is its bytes, inverted. UTF-8 has no byte FF, so none of those is 0, and the key needs no length.
Nor has it FE or FD, so no short word's LOW starts with 01 or 02:

                     LOW, lowest byte first          HIGH
    " the"           DF 8B 97 9A 00 00 00 00         0
    over 15 bytes    02, and 7 bytes of its hash     its length      The table has to compare the bytes.
    an empty slot    0                               0

The top byte of HIGH is always 0, so a table may use it. Collisions are resolved by linear probing.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tokenmill.jit.intrinsics import (
    BLOCK,
    broadcast,
    clear_lowest,
    count_bits,
    load64,
    low_bits,
    lowest_bit,
    prefetch,
    rarely,
    read_ahead,
    shift_right,
    store64,
    store_widened,
    wrapping_add,
    wrapping_multiply,
)
from tokenmill.jit.kernels import inline, operation
from tokenmill.text.bits import has_bit
from tokenmill.text.buffers import aligned_zeros
from tokenmill.text.hashing import hash_bytes
from tokenmill.types import Bits, Bytes, Int64s

LOW, HIGH, FIRST, SECOND, SLOT = range(5)
SLOT_BYTES = SLOT * 8
SHORT = 15
TOP_BYTE = 56

_LONG_MARK = 2
_LOW_FACTOR, _HIGH_FACTOR = 0x9E3779B97F4A7C15 - (1 << 64), 0x42B2AE3D27D4EB4F  # Arbitrary odd numbers.
_LANES = 8
_GROUP_TARGET = 192
MAX_GROUP = _GROUP_TARGET + BLOCK

# A group is one array with a row for each of these, so that a loop over it needs one register.
_ROW = MAX_GROUP + 2 * _LANES
BEGINS, _ENDS, LENGTHS, LOWS, HIGHS, FIRST_PROBES, _ROWS_END = range(0, 7 * _ROW, _ROW)

# By a byte: the places of its set bits come first.
_BIT_PLACES = np.argsort(~(np.arange(256)[:, None] >> np.arange(8)) & 1, kind="stable").astype(np.uint8).ravel()
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_EIGHT = ir.VectorType(_I64, _LANES)


class WordLayout(NamedTuple):
    """Words, as kernels take them. A word runs from one bit of `starts` to the next."""

    text: Bytes
    begins: Int64s
    ends: Int64s
    starts: Bits  # Set at every section's begin and end too.
    gaps: Bits  # The bytes that belong to no word, such as dropped whitespace. Empty if there are none.


def new_group() -> Int64s:
    return aligned_zeros(_ROWS_END, np.int64)


def new_slots(count: int) -> Int64s:
    """`count` empty slots, a power of two."""
    return aligned_zeros(count * SLOT, np.int64)


@inline
def at(numbers: Int64s, index: int) -> int:
    """`numbers[index]`, without the test for a negative index."""
    return load64(numbers, 8 * index)


@inline
def is_long(low: int) -> bool:
    return low & 0xFF == _LONG_MARK


@inline
def hash_to_slot(slots: Int64s, low: int, high: int) -> int:
    """The top bits of a product depend on all bits of its factors. They also keep the slots' order as a table grows."""
    hashed = wrapping_add(wrapping_multiply(low, _LOW_FACTOR), wrapping_multiply(high, _HIGH_FACTOR))
    return shift_right(hashed, 64 - lowest_bit(len(slots))) & -SLOT


@inline
def next_slot(slots: Int64s, slot: int) -> int:
    return (slot + SLOT) & (len(slots) - SLOT)


@inline
def load_group(words: WordLayout, position: int, end: int, slots: Int64s, group: Int64s) -> tuple[int, int]:
    """Fills `group` with the next words from `position` towards `end`. Returns their number and where they stop."""
    count = _list_bounds(words, position, end, group)
    stop, ends = at(group, BEGINS + count), BEGINS + 1
    store_widened(group, 8 * (BEGINS + count + 1), 0, stop)  # The lanes past the last word read inside the text.
    if len(words.gaps):
        count, ends = _drop_gaps(words, count, group), _ENDS
    shift = 64 - lowest_bit(len(slots))
    for first in range(0, count, _LANES):
        long = _make_short_keys(group, first, ends, words.text, shift)
        if rarely(long):
            _make_long_keys(group, first, long & low_bits(count - first), words.text, slots)
    for first in range(0, count, _LANES):
        for lane in range(_LANES):
            prefetch(slots, 8 * at(group, FIRST_PROBES + first + lane))
    return count, stop


@operation
def _make_short_keys(builder: Any, group: Any, first: Any, ends: Any, text: Any, shift: Any) -> Any:
    """Fills the rows from LENGTHS on for eight words, as if all were short. Gives a mask of those that are not."""

    def cell(row: Any, kind: Any = _EIGHT) -> Any:
        return group.pointer(builder.mul(builder.add(first, row), _I64(8)), kind, 8 * _LANES)

    def each(number: int) -> Any:
        return _EIGHT([number] * _LANES)

    def shuffle(left: Any, right: Any, lanes: Any) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(list(lanes)))

    def keep_bits(halves: Any, bits: Any) -> Any:
        """The inverse of the lowest `bits`, which may be under 0 or over 64."""
        bits = builder.select(builder.icmp_signed("<", bits, each(0)), each(0), bits)
        dropped = builder.select(builder.icmp_unsigned("<", bits, each(64)), builder.shl(each(-1), bits), each(0))
        return builder.not_(builder.or_(halves, dropped))

    begins = (builder.load(cell(_I64(BEGINS + lane), _I64)) for lane in range(_LANES))
    parts = [text.load(begin, ir.VectorType(_I64, 2), 16) for begin in begins]
    while len(parts) > 2:  # Joined in pairs, until two vectors hold the 16 halves of the eight words.
        parts = [shuffle(*pair, range(2 * pair[0].type.count)) for pair in zip(parts[::2], parts[1::2], strict=True)]
    lengths = builder.sub(builder.load(cell(ends), align=8), builder.load(cell(_I64(BEGINS)), align=8))
    bits = builder.shl(lengths, each(3))
    lows = keep_bits(shuffle(parts[0], parts[1], range(0, 16, 2)), bits)
    highs = keep_bits(shuffle(parts[0], parts[1], range(1, 16, 2)), builder.sub(bits, each(64)))
    hashed = builder.add(builder.mul(lows, each(_LOW_FACTOR)), builder.mul(highs, each(_HIGH_FACTOR)))
    shifts = broadcast(builder, shift, _LANES)
    probes = builder.and_(builder.lshr(hashed, shifts), each(-SLOT))
    for row, values in ((LENGTHS, lengths), (LOWS, lows), (HIGHS, highs), (FIRST_PROBES, probes)):
        builder.store(values, cell(_I64(row)), align=8)
    return builder.zext(builder.bitcast(builder.icmp_signed(">", lengths, each(SHORT)), ir.IntType(_LANES)), _I64)


@inline
def _make_long_keys(group: Int64s, first: int, lanes: int, text: Bytes, slots: Int64s) -> None:
    while lanes:
        index = first + lowest_bit(lanes)
        length = at(group, LENGTHS + index)
        low = hash_bytes(text, at(group, BEGINS + index), length) & ~0xFF | _LONG_MARK
        store64(group, 8 * (LOWS + index), low)
        store64(group, 8 * (HIGHS + index), length)
        store64(group, 8 * (FIRST_PROBES + index), hash_to_slot(slots, low, length))
        lanes = clear_lowest(lanes)


@inline
def _list_bounds(words: WordLayout, position: int, end: int, group: Int64s) -> int:
    """Writes `position` and the word ends after it to BEGINS. Returns their number.

    Each eight bits write eight places, of which only the first few count. That saves every branch:
    the bits 0100 1001, lowest first, write the places 1 4 7 and five that the next eight bits overwrite.
    """
    group[BEGINS] = position
    block, count = position >> 6, 0
    mask = words.starts[block] & ~low_bits((position & 63) + 1)
    while True:
        base = block * BLOCK
        read_ahead(words.text, base)
        mask &= low_bits(end - base + 1)
        if mask:
            for shift in range(0, BLOCK, 8):
                eight = mask >> shift & 0xFF
                store_widened(group, 8 * (BEGINS + 1 + count), load64(_BIT_PLACES, 8 * eight), base + shift)
                count += count_bits(eight)
        if count >= _GROUP_TARGET or base + BLOCK > end:
            return count
        block += 1
        mask = at(words.starts, block)


@inline
def _drop_gaps(words: WordLayout, count: int, group: Int64s) -> int:
    kept = 0
    for index in range(count):
        begin = at(group, BEGINS + index)
        store64(group, 8 * (_ENDS + kept), at(group, BEGINS + index + 1))
        store64(group, 8 * (BEGINS + kept), begin)
        kept += not has_bit(words.gaps, begin)
    return kept
