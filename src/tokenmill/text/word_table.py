"""The hash table of a word cache, which all threads read and fill at once, without a lock.

That is safe because a slot keeps its key and value for good. A thread claims an empty slot with a compare-and-swap of
its LOW, fills it, and writes the real LOW last. Two threads may store the same word; a look-up finds the first.

The top byte of HIGH is the length of the value, which fills FIRST and SECOND: four ids of 32 bits, or eight of 16. If
the word or its value is longer, that byte is `_IN_ARENA`. Then SECOND is the value's length, and FIRST points into the
arena, at the word and then its value.
"""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import copy16, copy_bytes, low_bits, rarely, shift_right
from tokenmill.jit.kernels import inline, kernel, operation
from tokenmill.text.hashing import same_bytes
from tokenmill.text.strings import PADDING, padded
from tokenmill.text.word_groups import (
    FIRST,
    FIRST_PROBES,
    HIGH,
    HIGHS,
    LOW,
    LOWS,
    SECOND,
    SHORT,
    SLOT,
    SLOT_BYTES,
    TOP_BYTE,
    at,
    hash_to_slot,
    new_slots,
    next_slot,
)
from tokenmill.types import Bytes, Int64s

MAX_STORED = 1024  # The longest word, and the longest value, worth keeping.
HEADROOM = 2304  # A table counts as full when it has no room for so many more words.
ABSENT = -1

_INLINE = 16
_IN_ARENA = _INLINE + 1
_CLAIMED = 1  # No key has this LOW.
_FILLED_QUARTERS = 3
_ARENA_BYTES_PER_SLOT = 16
BYTES_PER_SLOT = SLOT_BYTES + _ARENA_BYTES_PER_SLOT

_WORDS, _ARENA_BYTES = range(2)


class Table(NamedTuple):
    slots: Int64s
    arena: Bytes
    used: Int64s  # The words and the bytes of the arena that threads have reserved, which may be more than fit.

    @classmethod
    def empty(cls, slots: int, max_slots: int) -> "Table":
        """Pages are paid for only when touched, so the arena need not grow."""
        return cls(new_slots(slots), padded(max_slots * _ARENA_BYTES_PER_SLOT), np.zeros(2, np.int64))

    @property
    def size(self) -> int:
        return len(self.slots) // SLOT

    @property
    def has_arena_room(self) -> bool:
        return bool(self.used[_ARENA_BYTES] + PADDING <= len(self.arena))

    @property
    def is_full(self) -> bool:
        return bool(self.used[_WORDS] + HEADROOM > self.size * _FILLED_QUARTERS // 4) or not self.has_arena_room

    def grown(self, slots: int) -> "Table":
        """A larger table with the same words. Other threads may go on using this one, and both share the arena."""
        larger = self._replace(slots=new_slots(slots))
        _move_slots(self.slots, larger.slots)
        return larger


class Word(NamedTuple):
    begin: int
    length: int
    low: int
    high: int


def _address(builder: Any, numbers: Any, index: Any) -> Any:
    return numbers.pointer(builder.mul(index, index.type(8)), index.type, 8)


@operation
def _store_release(builder: Any, numbers: Any, index: Any, value: Any) -> None:
    """Stores an `int64`. A thread that reads it with `_load_acquire` also sees all that this one stored before."""
    builder.store_atomic(value, _address(builder, numbers, index), "release", 8)


@operation
def _load_acquire(builder: Any, numbers: Any, index: Any) -> Any:
    return builder.load_atomic(_address(builder, numbers, index), "acquire", 8)


@operation
def _swap_if_zero(builder: Any, numbers: Any, index: Any, value: Any) -> Any:
    """Gives what was there."""
    return builder.extract_value(builder.cmpxchg(_address(builder, numbers, index), index.type(0), value, "acquire"), 0)


@operation
def _fetch_and_add(builder: Any, numbers: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", _address(builder, numbers, index), value, "monotonic")


@inline
def _capacity(table: Table) -> int:
    return len(table.slots) // SLOT * _FILLED_QUARTERS // 4


@inline
def is_full(table: Table) -> bool:
    words, arena_bytes = table.used[_WORDS], table.used[_ARENA_BYTES]
    return bool(words + HEADROOM > _capacity(table) or arena_bytes + PADDING > len(table.arena))


@inline
def copy_first_probe_hits(
    slots: Int64s, group: Int64s, index: int, count: int, target: Bytes, size: int
) -> tuple[int, int]:
    """Copies values while the first probe hits and the slot holds the value. Returns its stop, and the new size.

    If the keys are equal, the two HIGHs differ only in the top byte. Their XOR, rotated by a byte, is then the length
    of the value. Otherwise it is over 255. So one comparison tests the key, and that the value is in the slot.
    """
    while index < count:
        slot = at(group, FIRST_PROBES + index)
        if rarely(_load_acquire(slots, slot + LOW) != at(group, LOWS + index)):
            break
        difference = at(slots, slot + HIGH) ^ at(group, HIGHS + index)
        length = difference << 8 | shift_right(difference, TOP_BYTE)
        if rarely(np.uint64(length) > np.uint64(_INLINE)):
            break
        copy16(target, size, slots, 8 * (slot + FIRST))  # The bytes past the value are overwritten next.
        index, size = index + 1, size + length
    return index, size


@inline
def copy_value(table: Table, text: Bytes, word: Word, slot: int, target: Bytes, size: int) -> int:
    """Looks for a word from its first probe on, and copies its value to `target[size]`. Gives the length, or ABSENT."""
    slots = table.slots
    while True:
        low = _load_acquire(slots, slot + LOW)
        if not low:
            return ABSENT
        if low == word.low and at(slots, slot + HIGH) & low_bits(TOP_BYTE) == word.high:
            length, place = at(slots, slot + HIGH) >> TOP_BYTE, at(slots, slot + FIRST)
            if length != _IN_ARENA:
                copy16(target, size, slots, 8 * (slot + FIRST))
                return length
            if word.length <= SHORT or same_bytes(table.arena, place, text, word.begin, word.length):
                done, length = 0, at(slots, slot + SECOND)
                while done < length:
                    copy16(target, size + done, table.arena, place + word.length + done)
                    done += 16
                return length
        slot = next_slot(slots, slot)


@inline
def reserve_slots(table: Table, wanted: int) -> int:
    """How many of `wanted` words this thread may store. A quarter of the slots stay empty, and end every search."""
    before = _fetch_and_add(table.used, _WORDS, wanted)
    room = min(wanted, max(_capacity(table) - before, 0))
    _fetch_and_add(table.used, _WORDS, room - wanted)
    return room


@inline
def store_value(table: Table, text: Bytes, word: Word, values: Bytes, begin: int, length: int) -> None:
    """Stores a word for which a slot is reserved, unless it is too long, or the arena is full."""
    slots, place, is_inline = table.slots, 0, word.length <= SHORT and length <= _INLINE
    if not is_inline:
        if max(word.length, length) > MAX_STORED:
            return
        place = _fetch_and_add(table.used, _ARENA_BYTES, word.length + length)
        if place + word.length + length + PADDING > len(table.arena):
            return
        copy_bytes(table.arena, place, text, word.begin, word.length)
        copy_bytes(table.arena, place + word.length, values, begin, length)
    slot = hash_to_slot(slots, word.low, word.high)
    while at(slots, slot + LOW) or _swap_if_zero(slots, slot + LOW, _CLAIMED):
        slot = next_slot(slots, slot)
    if is_inline:
        copy16(slots, 8 * (slot + FIRST), values, begin)
    else:
        slots[slot + FIRST], slots[slot + SECOND] = place, length
    slots[slot + HIGH] = word.high | (length if is_inline else _IN_ARENA) << TOP_BYTE
    _store_release(slots, slot + LOW, word.low)


@kernel
def _move_slots(old: Int64s, slots: Int64s) -> None:
    """Fills a larger table. Of words that collide the earlier stays in front, and frequent words were met early."""
    for source in range(0, len(old), SLOT):
        low = _load_acquire(old, source + LOW)
        if low != 0 and low != _CLAIMED:
            slot = hash_to_slot(slots, low, at(old, source + HIGH) & low_bits(TOP_BYTE))
            while at(slots, slot + LOW):
                slot = next_slot(slots, slot)
            copy16(slots, 8 * (slot + LOW), old, 8 * (source + LOW))
            copy16(slots, 8 * (slot + FIRST), old, 8 * (source + FIRST))
