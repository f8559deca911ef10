"""Hashing, comparing and looking up byte strings, and the hash tables of words that counting and encoding use.

Every buffer is padded, as in `Strings`. Words are looked up a group at a time, so that their slots can be prefetched.
A slot is four numbers, half a cache line. The key of an empty slot is 0.

                     LOW              HIGH                           FIRST, SECOND
    " the"           " the" 0 0 0 0   0 0 0 0 0 0 0, length 4        for the table's own use
    over 15 bytes    its hash         its length + LONG_KEY          the table has to compare the bytes

Collisions are resolved by linear probing: from the first probe, which the key picks, up to the first empty slot.
"""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import (
    BLOCK,
    copy16,
    count_bits,
    fold_multiply,
    load64,
    low_bits,
    prefetch,
    rarely,
    store64,
    store_widened,
)
from tokenmill.jit.kernels import inline, kernel, operation
from tokenmill.text.bits import has_bit
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Int32s, Int64s

ABSENT = -1
_PREFETCH_DISTANCE = 8

# Arbitrary odd numbers. Each holds a byte that UTF-8 never has, so no text cancels one and zeroes a product.
_SALT_LOW = 0x243F6AFF85A308D3
_SALT_HIGH = 0x13198AFE03707345


LOW, HIGH, FIRST, SECOND, SLOT = range(5)
SLOT_BYTES = SLOT * 8
SHORT = 15
TOP_BYTE = 56
LONG_KEY = (SHORT + 1) << TOP_BYTE  # Added to the length; every short word's HIGH is smaller.

_GROUP_TARGET = 192
MAX_GROUP = _GROUP_TARGET + BLOCK

# A group is one array with a row for each of these, then `_SHORT_KEYS`, so that a loop over it needs one register.
_ROW = MAX_GROUP + 16
BEGINS, _ENDS, LOWS, HIGHS, FIRST_PROBES, _ROWS_END = range(0, 6 * _ROW, _ROW)

# By a short word's length: the masks of its bytes in LOW and in HIGH, and the length as HIGH holds it.
_LENGTHS = np.arange(SHORT + 1)
_BYTE_MASKS = (np.arange(16) < _LENGTHS[:, None]).astype(np.uint8) * np.uint8(0xFF)
_SHORT_KEYS = np.concatenate([*_BYTE_MASKS.view(np.int64).T, _LENGTHS << TOP_BYTE])
_LOW_MASKS, _HIGH_MASKS, _LENGTH_TAGS = range(_ROWS_END, _ROWS_END + len(_SHORT_KEYS), SHORT + 1)  # In a group.
# By a byte: the places of its set bits come first.
_BIT_PLACES = np.argsort(~(np.arange(256)[:, None] >> np.arange(8)) & 1, kind="stable").astype(np.uint8).ravel()


@inline
def mix(low: int, high: int) -> int:
    return fold_multiply(low ^ _SALT_LOW, high ^ _SALT_HIGH)


@inline
def load_short(text: Bytes, begin: int, length: int) -> tuple[int, int]:
    """Up to 16 bytes as two numbers, filled up with zeros: b"ab" gives 0x6261 and 0."""
    return load64(text, begin) & low_bits(8 * length), load64(text, begin + 8) & low_bits(max(8 * length - 64, 0))


@inline
def hash_bytes(text: Bytes, begin: int, length: int) -> int:
    """Mixes in 16 bytes at a time. Stored counts are ordered and sampled by these values, so they must never change."""
    state = mix(length, length)
    while length > 16:
        state = mix(load64(text, begin), load64(text, begin + 8) ^ state)
        begin += 16
        length -= 16
    low, high = load_short(text, begin, length)
    return mix(mix(low, high ^ state), state)


@inline
def same_bytes(left: Bytes, left_begin: int, right: Bytes, right_begin: int, length: int) -> bool:
    """Compares eight bytes at a time, and masks off what the last load read past the end."""
    difference = done = 0
    while length - done > 8:
        difference |= load64(left, left_begin + done) ^ load64(right, right_begin + done)
        done += 8
    last = load64(left, left_begin + done) ^ load64(right, right_begin + done)
    return (difference | (last & low_bits(8 * (length - done)))) == 0


def hash_strings(strings: Strings) -> Int64s:
    """A 63-bit hash of each string."""
    hashes = np.empty(len(strings), np.int64)
    _hash_all(strings.text, strings.offsets, hashes)
    return hashes


@kernel
def _hash_all(text: Bytes, offsets: Int64s, hashes: Int64s) -> None:
    """Fills `hashes` [n] for the strings at `offsets` [n + 1]."""
    for index in range(len(hashes)):
        hashes[index] = hash_bytes(text, offsets[index], offsets[index + 1] - offsets[index]) & low_bits(63)


class StringTable(NamedTuple):
    text: Bytes
    offsets: Int64s
    slots: Int32s  # Open addressing: the index of a string, or ABSENT.


class StringIndex:
    """Finds strings in a fixed list of distinct strings."""

    def __init__(self, strings: Strings) -> None:
        slots = np.full(4 << len(strings).bit_length(), ABSENT, np.int32)
        self.table = StringTable(strings.text, strings.offsets, slots)
        self._probe(strings, insert=True)

    def find(self, strings: Strings) -> Int32s:
        """The index of each string in the list, or ABSENT."""
        return self._probe(strings, insert=False)

    def _probe(self, strings: Strings, *, insert: bool) -> Int32s:
        found = np.empty(len(strings), np.int32)
        _probe(self.table, strings.text, strings.offsets, insert, found)
        return found


@kernel
def _probe(table: StringTable, text: Bytes, offsets: Int64s, insert: bool, found: Int32s) -> None:
    """Fills `found` [n] with the index in `table` of each string at `offsets` [n + 1], or else inserts them."""
    mask = len(table.slots) - 1
    for index in range(len(found)):
        soon = min(index + _PREFETCH_DISTANCE, len(found) - 1)
        prefetch(table.slots, 4 * (hash_bytes(text, offsets[soon], offsets[soon + 1] - offsets[soon]) & mask))
        slot = _find_slot(table, text, offsets[index], offsets[index + 1] - offsets[index])
        found[index] = table.slots[slot]
        if insert:
            table.slots[slot] = index


@inline
def find_string(table: StringTable, text: Bytes, begin: int, length: int) -> int:
    """The index of a string in the table's list, or ABSENT."""
    return int(table.slots[_find_slot(table, text, begin, length)])


@inline
def _find_slot(table: StringTable, text: Bytes, begin: int, length: int) -> int:
    """The string's slot, or the empty one that it would take."""
    mask = len(table.slots) - 1
    slot = hash_bytes(text, begin, length) & mask
    while table.slots[slot] != ABSENT:
        known = table.slots[slot]
        start = table.offsets[known]
        if table.offsets[known + 1] - start == length and same_bytes(table.text, start, text, begin, length):
            break
        slot = (slot + 1) & mask
    return slot


def new_group() -> Int64s:
    return np.concatenate([np.zeros(_ROWS_END, np.int64), _SHORT_KEYS])


def new_slots(count: int) -> Int64s:
    """`count` empty slots, a power of two, none of which straddles a cache line."""
    spare = np.zeros((count + 1) * SLOT, np.int64)
    skip = -spare.ctypes.data % SLOT_BYTES // 8
    return spare[skip : skip + count * SLOT]


@operation
def store_release(builder: Any, numbers: Any, index: Any, value: Any) -> None:
    """Stores an `int64`. A thread that reads it with `load_acquire` also sees all that this one stored before."""
    builder.store_atomic(value, numbers.pointer(builder.mul(index, index.type(8)), index.type, 8), "release", 8)


@operation
def load_acquire(builder: Any, numbers: Any, index: Any) -> Any:
    return builder.load_atomic(numbers.pointer(builder.mul(index, index.type(8)), index.type, 8), "acquire", 8)


@inline
def at(numbers: Int64s, index: int) -> int:
    """`numbers[index]`, without the test for a negative index."""
    return load64(numbers, 8 * index)


@inline
def next_slot(slots: Int64s, slot: int) -> int:
    return (slot + SLOT) & (len(slots) - SLOT)


@inline
def get_key_length(high: int) -> int:
    return high - LONG_KEY if high >= LONG_KEY else high >> TOP_BYTE


@inline
def move_slot(old: Int64s, source: int, slots: Int64s) -> int:
    """Copies a slot into another table, and returns its place there."""
    slot = hash_to_slot(slots, old[source + LOW], old[source + HIGH])
    while slots[slot + HIGH]:
        slot = next_slot(slots, slot)
    copy16(slots, 8 * (slot + LOW), old, 8 * (source + LOW))
    copy16(slots, 8 * (slot + FIRST), old, 8 * (source + FIRST))
    return slot


@inline
def load_group(words: Any, position: int, end: int, slots: Int64s, group: Int64s) -> tuple[int, int]:
    """Fills `group` with the next words from `position` towards `end`. Returns their number and where they stop."""
    count = _list_bounds(words, position, end, group)
    stop, ends = at(group, BEGINS + count), BEGINS + 1
    if len(words.gaps):
        count, ends = _drop_gaps(words, count, group), _ENDS
    for index in range(count):
        begin = at(group, BEGINS + index)
        low, high = make_key(group, words.text, begin, at(group, ends + index) - begin)
        first_probe = hash_to_slot(slots, low, high)
        prefetch(slots, first_probe * 8)
        store64(group, 8 * (LOWS + index), low)
        store64(group, 8 * (HIGHS + index), high)
        store64(group, 8 * (FIRST_PROBES + index), first_probe)
    return count, stop


@inline
def make_key(group: Int64s, text: Bytes, begin: int, length: int) -> tuple[int, int]:
    if rarely(length > SHORT):
        return hash_bytes(text, begin, length), LONG_KEY + length
    low = load64(text, begin) & at(group, _LOW_MASKS + length)
    high = load64(text, begin + 8) & at(group, _HIGH_MASKS + length)
    return low, high | at(group, _LENGTH_TAGS + length)


@inline
def hash_to_slot(slots: Int64s, low: int, high: int) -> int:
    return mix(low, high) & (len(slots) - SLOT)


@inline
def _list_bounds(words: Any, position: int, end: int, group: Int64s) -> int:
    """Writes `position` and the word ends after it to BEGINS. Returns their number.

    Each eight bits write eight places, of which only the first few count. That saves every branch:
    the bits 0100 1001, lowest first, write the places 1 4 7 and five that the next eight bits overwrite.
    """
    group[BEGINS] = position
    block, count = position >> 6, 0
    mask = words.starts[block] & ~low_bits((position & 63) + 1)
    while True:
        base = block * BLOCK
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
def _drop_gaps(words: Any, count: int, group: Int64s) -> int:
    kept = 0
    for index in range(count):
        begin = at(group, BEGINS + index)
        store64(group, 8 * (_ENDS + kept), at(group, BEGINS + index + 1))
        store64(group, 8 * (BEGINS + kept), begin)
        kept += not has_bit(words.gaps, begin)
    return kept
