"""Translates words to bytes, asking for each distinct word only once: for its ids, or for its normal form.

A round copies the known words' values to a draft, and leaves a hole for each of the others. Those are then translated
in one call, stored, and spliced in as the draft is copied to the result.

All threads share one table, and read it while it is written. That is safe because a slot keeps its key and value: one
thread at a time fills empty slots, writing the key last, and a table that must grow is replaced. Only to empty a full
table does a thread wait for all readers.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import copy16, copy_bytes, load8, prefetch, rarely, unsigned
from tokenmill.text.hashing import (
    BEGINS,
    FIRST,
    HIGH,
    HIGHS,
    HOMES,
    LOW,
    LOWS,
    MAX_GROUP,
    SECOND,
    SHORT,
    SLOT,
    TOP_BYTE,
    Layout,
    at,
    hash_bytes,
    home_of,
    key_length,
    key_of,
    load_group,
    load_short,
    move_slot,
    new_group,
    new_slots,
    next_slot,
    publish,
    published,
    same_bytes,
)
from tokenmill.text.strings import PADDING, Strings, offsets_of, padded
from tokenmill.types import Bytes, Int32s, Int64s

# A short word's value of up to 15 bytes fills FIRST and SECOND, with its length in the top byte. For any other word,
# FIRST points into the arena, at the word and then its value, and SECOND is the value's length plus this mark.
_IN_ARENA = (SHORT + 1) << TOP_BYTE

_MAX_STORED = 1024  # The longest word, and the longest value, worth keeping.
MAX_JOINT = MAX_GROUP * _MAX_STORED  # The most that one step adds to a draft.
_FIRST_SLOTS = 1 << 12
_MANY_SLOTS = 1 << 20  # A smaller table grows fourfold, a larger one twofold.
_ARENA_BYTES_PER_SLOT = 16
_BYTES_PER_SLOT = 8 * SLOT + _ARENA_BYTES_PER_SLOT + 2  # At most half of the slots have an item in `order`.
_ROUND_HOLES = 1 << 15
_ROUND_BYTES = 4 << 20
_LOOK_AHEAD = 8
_MAX_FORESEEN = 16  # Times the size of a result so far.
_MARGIN = 1.125

_SECTION, _POSITION, _DRAFTED, _HOLES, _COUNTERS = range(5)
_WORDS, _USED_ARENA = range(2)


class _Table(NamedTuple):
    slots: Int64s
    arena: Bytes
    order: Int32s  # The full slots, by age.
    used: Int64s  # The number of words, and the bytes in the arena.


class _Round(NamedTuple):
    """One thread's scratch space."""

    counters: Int64s
    group: Int64s
    draft: Bytes
    places: Int64s  # Of each hole, in the draft.
    begins: Int64s  # Of each hole's word, in the text. `_find_distinct` leaves each word once.
    lengths: Int64s
    words: Int64s  # For each hole, which of the distinct words it has.


class WordCache:
    """Thread-safe. It grows to `size` bytes, and when that is full it starts afresh: frequent words soon return."""

    def __init__(self, translate: Callable[[Strings], Strings], size: int) -> None:
        self._translate = translate
        self._max_slots = 1 << max(size // _BYTES_PER_SLOT, _FIRST_SLOTS).bit_length() - 1
        self._table = self._empty_table(_FIRST_SLOTS)
        self._storing = threading.Lock()
        self._idle_rounds: list[tuple[_Round, threading.Lock]] = []
        self._readers: list[threading.Lock] = []  # Each round's, which is held while it reads the table.

    def translate(self, words: Layout, joints: Strings | None = None) -> Strings:
        """For each section, the values of its words, joined.

        `joints` has a string to go before all, and one to go after each section. None is longer than MAX_JOINT.
        """
        (this, reading), sections = self._take_round(), len(words.begins)
        joints = joints or Strings(padded(0), np.zeros(sections + 2, np.int64))
        offsets, holes_before = np.zeros(sections + 1, np.int64), np.empty(sections, np.int64)
        ends, size = offsets[1:], int(joints.offsets[1])
        result = joints.text[: size + PADDING].copy()
        this.counters[:] = 0
        while (first := int(this.counters[_SECTION])) < sections:
            with reading:
                table = self._table
                _draft(table.slots, table.arena, this, words, joints.text, joints.offsets, ends, holes_before)
            values, filled = self._fill_holes(this, words.text)
            finished = slice(first, this.counters[_SECTION])
            ends[finished] += filled[holes_before[finished]] + size
            stop = size + int(this.counters[_DRAFTED] + filled[-1])
            if stop + PADDING > len(result):
                earlier, result = result, padded(_expected_size(stop, this, words))
                result[:size] = earlier[:size]
            _splice(this, values.text, values.offsets, result[size:])
            size = stop
        self._idle_rounds.append((this, reading))
        return Strings(result, offsets)

    def _take_round(self) -> tuple[_Round, threading.Lock]:
        try:
            return self._idle_rounds.pop()
        except IndexError:
            draft = padded(_ROUND_BYTES + MAX_JOINT)
            lists = np.empty((4, _ROUND_HOLES + MAX_GROUP), np.int64)
            with self._storing:
                self._readers.append(reading := threading.Lock())
            return _Round(np.zeros(_COUNTERS, np.int64), new_group(), draft, *lists), reading

    def _fill_holes(self, this: _Round, text: Bytes) -> tuple[Strings, Int64s]:
        """The values of the holes' distinct words, and the running total of the bytes that go into the holes."""
        if not (holes := int(this.counters[_HOLES])):
            return Strings(padded(0), np.zeros(1, np.int64)), np.zeros(1, np.int64)
        count = _find_distinct(this, text, np.zeros(2 << holes.bit_length(), np.int32))
        missed = Strings.gather(text, this.begins[:count], this.lengths[:count])
        values = self._translate(missed)
        with self._storing:
            self._make_room(count)
            _store(self._table, this.group, missed.text, missed.offsets, values.text, values.offsets)
        return values, offsets_of(values.lengths[this.words[:holes]])

    def _make_room(self, more: int) -> None:
        old = self._table
        (words, arena_bytes), slots = old.used.tolist(), len(old.slots) // SLOT
        is_crowded = words + more > len(old.order)
        if arena_bytes + 2 * _MAX_STORED + PADDING > len(old.arena) or (is_crowded and slots == self._max_slots):
            with ExitStack() as waiting:  # A new table would need no wait, but fresh pages cost far more.
                for reading in self._readers:
                    waiting.enter_context(reading)
                old.slots[:] = old.used[:] = 0
        elif is_crowded:
            wanted = max(slots * (4 if slots < _MANY_SLOTS else 2), 2 << (words + more).bit_length())
            larger = self._empty_table(min(wanted, self._max_slots))._replace(arena=old.arena, used=old.used)
            _move_by_age(old, larger)
            self._table = larger

    def _empty_table(self, slots: int) -> _Table:
        """Pages are paid for only when touched, so the arena need not grow."""
        arena = padded(self._max_slots * _ARENA_BYTES_PER_SLOT)
        return _Table(new_slots(slots), arena, np.empty(slots // 2, np.int32), np.zeros(2, np.int64))


def _expected_size(size: int, this: _Round, words: Layout) -> int:
    """Of the whole result, if the rest of the text is like the part that gave `size` bytes. That saves copying it."""
    if this.counters[_SECTION] == len(words.begins):
        return size
    times = int(words.ends[-1]) / max(int(this.counters[_POSITION]), 1)
    return int(size * _MARGIN * min(max(times, 1), _MAX_FORESEEN))


@kernel
def _draft(
    slots: Int64s,
    arena: Bytes,
    this: _Round,
    words: Layout,
    joints: Bytes,
    joint_offsets: Int64s,
    ends: Int64s,
    holes_before: Int64s,
) -> None:
    """Drafts from the counters on, until the words end or the round is full.

    For each section that it finishes, `ends` gets the draft's size and `holes_before` the number of holes.
    """
    counters, size = this.counters, 0
    section, position, counters[_HOLES] = counters[_SECTION], counters[_POSITION], 0
    while section < len(words.begins) and size <= _ROUND_BYTES and counters[_HOLES] <= _ROUND_HOLES:
        position = max(position, words.begins[section])
        if position >= words.ends[section]:
            begin, end = joint_offsets[section + 1], joint_offsets[section + 2]
            copy_bytes(this.draft, size, joints, begin, end - begin)
            size += end - begin
            ends[section], holes_before[section] = size, counters[_HOLES]
            section += 1
        else:
            count, position = load_group(words, position, words.ends[section], slots, this.group)
            size = _draft_group(slots, arena, this, words.text, count, size)
    counters[_SECTION], counters[_POSITION], counters[_DRAFTED] = section, position, size


@inline
def _draft_group(slots: Int64s, arena: Bytes, this: _Round, text: Bytes, count: int, size: int) -> int:
    index, size = _draft_from_homes(slots, this.group, 0, count, this.draft, size)
    while index < count:
        group = this.group
        home, low, high = at(group, HOMES + index), at(group, LOWS + index), at(group, HIGHS + index)
        size = _draft_by_search(slots, arena, this, text, at(group, BEGINS + index), home, low, high, size)
        index, size = _draft_from_homes(slots, group, index + 1, count, this.draft, size)
    return size


@inline
def _draft_from_homes(slots: Int64s, group: Int64s, index: int, count: int, draft: Bytes, size: int) -> tuple[int, int]:
    """Goes on while words are at home and have their values in the slots. Returns where it stops, and the new size."""
    while index < count:
        slot = at(group, HOMES + index)
        if rarely(published(slots, slot + HIGH) != at(group, HIGHS + index)):
            break
        if rarely(at(slots, slot + LOW) != at(group, LOWS + index)):
            break
        value_length = load8(slots, 8 * (slot + SECOND) + 7)  # Its top byte, where a mark lies above SHORT.
        if rarely(value_length > SHORT):
            break
        copy16(draft, size, slots, 8 * (slot + FIRST))  # The bytes past the value are overwritten next.
        index, size = index + 1, size + value_length
    return index, size


@inline
def _draft_by_search(
    slots: Int64s, arena: Bytes, this: _Round, text: Bytes, begin: int, home: int, low: int, high: int, size: int
) -> int:
    slot, length = _search(slots, arena, text, begin, home, low, high), key_length(high)
    if slot < 0:
        hole = this.counters[_HOLES]
        this.places[hole], this.begins[hole], this.lengths[hole], this.counters[_HOLES] = size, begin, length, hole + 1
        return size
    first, second = at(slots, slot + FIRST), at(slots, slot + SECOND)
    if second < _IN_ARENA:
        copy16(this.draft, size, slots, 8 * (slot + FIRST))
        return size + (second >> TOP_BYTE)
    for done in range(0, second - _IN_ARENA, 16):
        copy16(this.draft, size + done, arena, first + length + done)
    return size + second - _IN_ARENA


@inline
def _search(slots: Int64s, arena: Bytes, text: Bytes, begin: int, slot: int, low: int, high: int) -> int:
    """The word's slot, searched for from its home; else `~` the empty slot that ended the search."""
    length = key_length(high)
    while True:
        found = published(slots, slot + HIGH)
        if not found:
            return ~slot
        same_key = found == high and at(slots, slot + LOW) == low
        if same_key and (length <= SHORT or same_bytes(arena, at(slots, slot + FIRST), text, begin, length)):
            return slot
        slot = next_slot(slots, slot)


@kernel
def _find_distinct(this: _Round, text: Bytes, seen: Int32s) -> int:
    """Numbers the holes' distinct words, and counts them. `seen` is an empty hash table, for those numbers plus one."""
    count, mask = 0, len(seen) - 1
    for hole in range(this.counters[_HOLES]):
        prefetch(text, this.begins[min(hole + _LOOK_AHEAD, this.counters[_HOLES] - 1)])
        begin, length = this.begins[hole], this.lengths[hole]
        slot = hash_bytes(text, begin, length) & mask
        while seen[unsigned(slot)]:
            word = seen[unsigned(slot)] - 1
            if this.lengths[word] == length and same_bytes(text, this.begins[word], text, begin, length):
                break
            slot = (slot + 1) & mask
        else:
            this.begins[count], this.lengths[count], seen[slot] = begin, length, count + 1
            count += 1
        this.words[hole] = seen[unsigned(slot)] - 1
    return count


@kernel
def _store(table: _Table, group: Int64s, text: Bytes, offsets: Int64s, values: Bytes, value_offsets: Int64s) -> None:
    """Stores words and their values, as far as they fit and no other thread has stored them since they were missed."""
    slots, arena = table.slots, table.arena
    for word in range(min(len(offsets) - 1, len(table.order) - table.used[_WORDS])):
        soon = min(word + 2 * _LOOK_AHEAD, len(offsets) - 2)
        low, high = key_of(group, text, offsets[soon], offsets[soon + 1] - offsets[soon])
        prefetch(slots, 8 * home_of(slots, low, high))
        begin, length = offsets[word], offsets[word + 1] - offsets[word]
        value, value_length = value_offsets[word], value_offsets[word + 1] - value_offsets[word]
        low, high = key_of(group, text, begin, length)
        slot, used = ~_search(slots, arena, text, begin, home_of(slots, low, high), low, high), table.used[_USED_ARENA]
        if slot < 0 or max(length, value_length) > _MAX_STORED or used + length + value_length + PADDING > len(arena):
            continue
        if max(length, value_length) <= SHORT:
            first, second = load_short(values, value, value_length)
            slots[slot + FIRST], slots[slot + SECOND] = first, second | (value_length << TOP_BYTE)
        else:
            copy_bytes(arena, used, text, begin, length)
            copy_bytes(arena, used + length, values, value, value_length)
            slots[slot + FIRST], slots[slot + SECOND] = used, _IN_ARENA + value_length
            table.used[_USED_ARENA] += length + value_length
        slots[slot + LOW], table.order[table.used[_WORDS]] = low, slot
        table.used[_WORDS] += 1
        publish(slots, slot + HIGH, high)


@kernel
def _move_by_age(old: _Table, new: _Table) -> None:
    """Fills a larger table. Frequent words were met first, so in this order they get their homes."""
    words = old.used[_WORDS]
    for age in range(words):
        prefetch(old.slots, 8 * old.order[min(age + 2 * _LOOK_AHEAD, words - 1)])
        soon, source = old.order[min(age + _LOOK_AHEAD, words - 1)], old.order[age]
        prefetch(new.slots, 8 * home_of(new.slots, old.slots[soon + LOW], old.slots[soon + HIGH]))
        new.order[age] = move_slot(old.slots, source, new.slots)


@kernel
def _splice(this: _Round, values: Bytes, offsets: Int64s, piece: Bytes) -> None:
    """Copies the draft to `piece`, with the value of each hole's word in its place."""
    size = copied = 0
    for hole in range(this.counters[_HOLES]):
        place, word = this.places[hole], this.words[hole]
        copy_bytes(piece, size, this.draft, copied, place - copied)
        size += place - copied
        copy_bytes(piece, size, values, offsets[word], offsets[word + 1] - offsets[word])
        size += offsets[word + 1] - offsets[word]
        copied = place
    copy_bytes(piece, size, this.draft, copied, this.counters[_DRAFTED] - copied)
