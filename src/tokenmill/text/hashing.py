"""Hashing, comparing and looking up byte strings. Every buffer is padded, as in `Strings`."""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import (
    fold_multiply,
    load64,
    low_bits,
    prefetch,
)
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Int32s, Int64s

ABSENT = -1
_PREFETCH_DISTANCE = 8

# Arbitrary odd numbers. Each holds a byte that UTF-8 never has, so no text cancels one and zeroes a product.
_SALT_LOW = 0x243F6AFF85A308D3
_SALT_HIGH = 0x13198AFE03707345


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
