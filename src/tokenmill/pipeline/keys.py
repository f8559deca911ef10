"""Words as keys of a hash table, a group at a time, so that their slots are fetched from memory side by side.

A slot is four numbers, half a cache line: the key's two, then two for the table's own use. A word of up to 15 bytes is
its own key, with its length in the top byte. A longer word's key is its hash and its length, and the table has to
compare the bytes. The key of an empty slot is 0.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.pipeline.bits import has_bit
from tokenmill.pipeline.sections import Layout
from tokenmill.runtime.hashing import hash_bytes, load_short, mix
from tokenmill.runtime.intrinsics import BLOCK, clear_lowest, count_bits, low_bits, lowest_bit, prefetch
from tokenmill.runtime.jit import inline
from tokenmill.runtime.types import Int64s

LOW, HIGH, FIRST, SECOND, SLOT = range(5)
SLOT_BYTES = SLOT * 8
SHORT = 15
TOP_BYTE = 56
LONG_KEY = (SHORT + 1) << TOP_BYTE  # Added to the length; every short word's HIGH is smaller.

_GROUP_TARGET = 192
_UNROLLED = 8
MAX_GROUP = _GROUP_TARGET + BLOCK


class Group(NamedTuple):
    bounds: Int64s
    begins: Int64s
    lows: Int64s
    highs: Int64s
    homes: Int64s  # Where in `slots` each word's search begins.


def new_group() -> Group:
    return Group(*np.zeros((len(Group._fields), MAX_GROUP + 2 * _UNROLLED), np.int64))


def new_slots(count: int) -> Int64s:
    """`count` empty slots, a power of two, none of which straddles a cache line."""
    spare = np.zeros((count + 1) * SLOT, np.int64)
    skip = -spare.ctypes.data % SLOT_BYTES // 8
    return spare[skip : skip + count * SLOT]


@inline
def home_of(slots: Int64s, low: int, high: int) -> int:
    return mix(low, high) & len(slots) - SLOT


@inline
def next_slot(slots: Int64s, slot: int) -> int:
    return slot + SLOT & len(slots) - SLOT


@inline
def key_length(high: int) -> int:
    return high - LONG_KEY if high >= LONG_KEY else high >> TOP_BYTE


@inline
def load_group(words: Layout, position: int, end: int, slots: Int64s, group: Group) -> tuple[int, int]:
    """Fills `group` with the next words from `position` towards `end`. Returns their number and where they stop."""
    bounds = _list_bounds(words, position, end, group.bounds)
    count = 0
    for index in range(bounds):
        begin = group.bounds[index]
        length = group.bounds[index + 1] - begin
        if length <= SHORT:
            low, high = load_short(words.text, begin, length)
            high |= length << TOP_BYTE
        else:
            low, high = hash_bytes(words.text, begin, length), LONG_KEY + length
        home = home_of(slots, low, high)
        prefetch(slots, home * 8)
        entry = np.uint64(count)
        group.begins[entry], group.lows[entry], group.highs[entry], group.homes[entry] = begin, low, high, home
        count += 1
        if len(words.gaps):
            count -= has_bit(words.gaps, begin)
    return count, group.bounds[bounds]


@inline
def _list_bounds(words: Layout, position: int, end: int, bounds: Int64s) -> int:
    """Writes `position` and the word ends after it. Writing past the last bit of a mask saves a branch for each."""
    bounds[0] = position
    block, count = position >> 6, 0
    mask = words.starts[block] & ~low_bits((position & 63) + 1)
    while True:
        base = block * BLOCK
        mask &= low_bits(end - base + 1)
        written = count
        count += count_bits(mask)
        while mask:
            for step in range(1, _UNROLLED + 1):
                bounds[np.uint64(written + step)] = base + lowest_bit(mask)
                mask = clear_lowest(mask)
            written += _UNROLLED
        if count >= _GROUP_TARGET or base + BLOCK > end:
            return count
        block += 1
        mask = words.starts[np.uint64(block)]
