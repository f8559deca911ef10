"""Translates words to bytes, asking for each distinct word only once: for its ids, or for its normal form.

A round copies the known words' values to a draft and leaves a hole for each of the others. Those are then translated
in one call, stored, and spliced in.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.jit.decorators import inline, kernel, subroutine
from tokenmill.jit.intrinsics import copy16, copy_bytes, load8, prefetch
from tokenmill.text.hashing import load_short, same_bytes
from tokenmill.text.strings import PADDING, Strings, offsets_of, padded
from tokenmill.text.word_table import (
    BEGINS,
    FIRST,
    HIGH,
    HIGHS,
    HOMES,
    LONG_KEY,
    LOW,
    LOWS,
    MAX_GROUP,
    SECOND,
    SHORT,
    SLOT,
    SLOT_BYTES,
    TOP_BYTE,
    Layout,
    at,
    key_length,
    load_group,
    new_group,
    new_slots,
    next_slot,
    regrown,
    swap_slots,
)
from tokenmill.types import Bytes, Int64s

# A short word's value of up to 15 bytes fills FIRST and SECOND, with its length in the top byte. Or that byte is:
_STORED = (SHORT + 1) << TOP_BYTE  # FIRST points into the arena, at the word and then its value; SECOND has its length.
_PENDING = (SHORT + 2) << TOP_BYTE  # FIRST is the word's number among this round's misses.
_FORGOTTEN = (SHORT + 3) << TOP_BYTE  # The value found no room, so the slot matches nothing.

_MAX_STORED = 1024  # The longest word, and the longest value, worth keeping.
_NO_SLOT = -1
_FIRST_SLOTS = 1 << 12
_MANY_SLOTS = 1 << 20  # A smaller table grows fourfold, a larger one twofold.
_ARENA_BYTES_PER_SLOT = 16
_ROUND_HOLES = 1 << 16
_ROUND_BYTES = 4 << 20
_LOOK_AHEAD = 8

_SECTION, _POSITION, _DRAFTED, _HOLES, _MISSES, _USED_SLOTS, _USED_ARENA, _COUNTERS = range(8)


class _Table(NamedTuple):
    slots: Int64s
    arena: Bytes


class _Round(NamedTuple):
    counters: Int64s
    draft: Bytes
    hole_places: Int64s  # In the draft.
    hole_misses: Int64s
    miss_begins: Int64s
    miss_lengths: Int64s
    miss_slots: Int64s


class WordCache:
    """Thread-safe. Grows to `size` bytes, and when that is full it starts afresh: frequent words soon return."""

    def __init__(self, translate: Callable[[Strings], Strings], size: int) -> None:
        self._translate, self._lock = translate, threading.Lock()
        affordable = max(size // (SLOT_BYTES + _ARENA_BYTES_PER_SLOT), _FIRST_SLOTS)
        self._max_slots = 1 << affordable.bit_length() - 1
        self._group = new_group()
        lists = np.empty((5, _ROUND_HOLES + MAX_GROUP), np.int64)
        self._round = _Round(np.zeros(_COUNTERS, np.int64), padded(_ROUND_BYTES + MAX_GROUP * _MAX_STORED), *lists)
        # Pages are paid for only when touched, so the arena need not grow.
        self._table = _Table(new_slots(_FIRST_SLOTS), padded(self._max_slots * _ARENA_BYTES_PER_SLOT))

    def translate(self, words: Layout) -> Strings:
        """For each section, the values of its words, joined."""
        with self._lock:
            return self._translate_all(words)

    def _translate_all(self, words: Layout) -> Strings:
        counters, sections = self._round.counters, len(words.begins)
        offsets, holes_before = np.zeros(sections + 1, np.int64), np.empty(sections, np.int64)
        ends, pieces, size = offsets[1:], [], 0
        counters[_SECTION] = counters[_POSITION] = 0
        while (first := int(counters[_SECTION])) < sections:
            counters[[_DRAFTED, _HOLES, _MISSES]] = 0
            _draft(self._table, self._round, words, self._group, ends, holes_before)
            piece, filled = self._fill_holes(words.text)
            finished = slice(first, counters[_SECTION])
            ends[finished] += filled[holes_before[finished]] + size
            pieces.append(piece[:-PADDING])
            size += len(pieces[-1])
            self._make_room()
        return Strings(piece if len(pieces) == 1 else np.concatenate([*pieces, padded(0)]), offsets)

    def _fill_holes(self, text: Bytes) -> tuple[Bytes, Int64s]:
        """The round's padded result, and the running total of the bytes that went into its holes."""
        this = self._round
        drafted, holes, misses = this.counters[[_DRAFTED, _HOLES, _MISSES]].tolist()
        if not holes:
            return this.draft[: drafted + PADDING].copy(), np.zeros(1, np.int64)
        values = self._translate(Strings.gather(text, this.miss_begins[:misses], this.miss_lengths[:misses]))
        filled = offsets_of(values.lengths[this.hole_misses[:holes]])
        piece = padded(drafted + int(filled[-1]))
        _store(self._table, this, text, values.text, values.offsets)
        _splice(this, values.text, values.offsets, piece)
        return piece, filled

    def _make_room(self) -> None:
        counters, slots = self._round.counters, len(self._table.slots) // SLOT
        arena_is_full = counters[_USED_ARENA] + 2 * _MAX_STORED + PADDING > len(self._table.arena)
        is_crowded = counters[_USED_SLOTS] > slots // 2
        if arena_is_full or (is_crowded and slots == self._max_slots):
            self._table.slots[:] = counters[[_USED_SLOTS, _USED_ARENA]] = 0
        elif is_crowded:
            wanted = slots * (4 if slots < _MANY_SLOTS else 2)
            larger = regrown(self._table.slots, min(wanted, self._max_slots), by_first=False)
            self._table = self._table._replace(slots=larger)


@kernel
def _draft(table: _Table, this: _Round, words: Layout, group: Int64s, ends: Int64s, holes_before: Int64s) -> None:
    """Goes on from the counters until the words end or something is full. Notes where each section ends."""
    counters, size = this.counters, 0
    section, position = counters[_SECTION], counters[_POSITION]
    while section < len(words.begins):
        position = max(position, words.begins[section])
        if position >= words.ends[section]:
            ends[section], holes_before[section] = size, counters[_HOLES]
            section += 1
        elif (
            size > _ROUND_BYTES
            or counters[_HOLES] > _ROUND_HOLES
            or counters[_USED_SLOTS] * 2 * SLOT > len(table.slots)
        ):
            break
        else:
            count, position = load_group(words, position, words.ends[section], table.slots, group)
            size = _draft_group(table, this, words.text, group, count, size)
    counters[_SECTION], counters[_POSITION], counters[_DRAFTED] = section, position, size


@inline
def _draft_group(table: _Table, this: _Round, text: Bytes, group: Int64s, count: int, size: int) -> int:
    slots = table.slots
    for index in range(count):
        slot, low, high = at(group, HOMES + index), at(group, LOWS + index), at(group, HIGHS + index)
        value_length = load8(slots, 8 * slot + SLOT_BYTES - 1)  # The top byte of SECOND: a mark is above SHORT.
        if at(slots, slot + LOW) ^ low | at(slots, slot + HIGH) ^ high | value_length & ~SHORT:
            size = _draft_by_search(table, this, text, at(group, BEGINS + index), slot, low, high, size)
        else:
            copy16(this.draft, size, slots, (slot + FIRST) * 8)  # The bytes past the value are overwritten next.
            size += value_length
    return size


@inline
def _draft_by_search(
    table: _Table, this: _Round, text: Bytes, begin: int, home: int, low: int, high: int, size: int
) -> int:
    slots, slot, length = table.slots, home, key_length(high)
    while slots[slot + HIGH]:
        if slots[slot + LOW] == low and slots[slot + HIGH] == high:
            first, second = slots[slot + FIRST], slots[slot + SECOND]
            if second < _STORED:
                copy16(this.draft, size, slots, (slot + FIRST) * 8)
                # Frequent words thus settle at home. The word that gives way moves along full slots, so it is still
                # found. It is never a pending one, as those take slots that were empty when this round began.
                swap_slots(slots, home, slot)
                return size + int(second >> TOP_BYTE)
            if second < _PENDING and (high < LONG_KEY or same_bytes(table.arena, first, text, begin, length)):
                value_length = second - _STORED
                for done in range(0, value_length, 16):
                    copy16(this.draft, size + done, table.arena, first + length + done)
                return size + int(value_length)
            if second == _PENDING and same_bytes(text, this.miss_begins[first], text, begin, length):
                _add_hole(this, size, first)
                return size
        slot = next_slot(slots, slot)
    _add_hole(this, size, _add_miss(slots, this, begin, slot, low, high))
    return size


@subroutine
def _add_miss(slots: Int64s, this: _Round, begin: int, slot: int, low: int, high: int) -> int:
    miss: int = this.counters[_MISSES]
    this.counters[_MISSES] += 1
    if key_length(high) > _MAX_STORED:
        slot = _NO_SLOT
    else:
        slots[slot + LOW], slots[slot + HIGH], slots[slot + FIRST], slots[slot + SECOND] = low, high, miss, _PENDING
        this.counters[_USED_SLOTS] += 1
    this.miss_begins[miss], this.miss_lengths[miss], this.miss_slots[miss] = begin, key_length(high), slot
    return miss


@inline
def _add_hole(this: _Round, place: int, miss: int) -> None:
    hole = this.counters[_HOLES]
    this.hole_places[hole], this.hole_misses[hole] = place, miss
    this.counters[_HOLES] += 1


@kernel
def _store(table: _Table, this: _Round, text: Bytes, values: Bytes, offsets: Int64s) -> None:
    slots, used, misses = table.slots, this.counters[_USED_ARENA], len(offsets) - 1
    for miss in range(misses):
        prefetch(slots, this.miss_slots[min(miss + _LOOK_AHEAD, misses - 1)] * 8)
        slot, length, value_length = this.miss_slots[miss], this.miss_lengths[miss], offsets[miss + 1] - offsets[miss]
        if slot == _NO_SLOT:
            continue
        if length <= SHORT and value_length <= SHORT:
            first, second = load_short(values, offsets[miss], value_length)
            slots[slot + FIRST], slots[slot + SECOND] = first, second | value_length << TOP_BYTE
        elif value_length <= _MAX_STORED and used + length + value_length + PADDING <= len(table.arena):
            copy_bytes(table.arena, used, text, this.miss_begins[miss], length)
            copy_bytes(table.arena, used + length, values, offsets[miss], value_length)
            slots[slot + FIRST], slots[slot + SECOND] = used, _STORED + value_length
            used += length + value_length
        else:
            slots[slot + SECOND] = _FORGOTTEN
    this.counters[_USED_ARENA] = used


@kernel
def _splice(this: _Round, values: Bytes, offsets: Int64s, piece: Bytes) -> None:
    size = copied = 0
    for hole in range(this.counters[_HOLES]):
        place, miss = this.hole_places[hole], this.hole_misses[hole]
        copy_bytes(piece, size, this.draft, copied, place - copied)
        size += place - copied
        copy_bytes(piece, size, values, offsets[miss], offsets[miss + 1] - offsets[miss])
        size += offsets[miss + 1] - offsets[miss]
        copied = place
    copy_bytes(piece, size, this.draft, copied, this.counters[_DRAFTED] - copied)
