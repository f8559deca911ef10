"""Translates words to bytes, asking for each distinct word only once: for its ids, or for its normal form.

A round copies the values of the cache hits to a buffer, and notes where each miss belongs. The misses are then
translated in one call, stored, and spliced in as the hits are copied to the result.

All threads share one table, and read it while it is written. That is safe because a slot keeps its key and value: one
thread at a time fills empty slots, writing the key last, and a table that must grow is replaced. Only to empty a full
table does a thread wait for all readers.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import copy16, copy_bytes, load8, prefetch, rarely, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.hashing import (
    BEGINS,
    FIRST,
    FIRST_PROBES,
    HIGH,
    HIGHS,
    LOW,
    LOWS,
    MAX_GROUP,
    SECOND,
    SHORT,
    SLOT,
    TOP_BYTE,
    WordLayout,
    at,
    get_key_length,
    hash_bytes,
    hash_to_slot,
    load_acquire,
    load_group,
    load_short,
    make_key,
    move_slot,
    new_group,
    new_slots,
    next_slot,
    same_bytes,
    store_release,
)
from tokenmill.text.strings import PADDING, Strings, offsets_of, padded
from tokenmill.types import Bytes, Int32s, Int64s

# A short word's value of up to 15 bytes fills FIRST and SECOND, with its length in the top byte. For any other word,
# FIRST points into the arena, at the word and then its value, and SECOND is the value's length plus this mark.
_IN_ARENA = (SHORT + 1) << TOP_BYTE

_MAX_STORED = 1024  # The longest word, and the longest value, worth keeping.
MAX_SEPARATOR_BYTES = MAX_GROUP * _MAX_STORED  # The most that one step adds to `hits`.
_FIRST_SLOTS = 1 << 12
_MANY_SLOTS = 1 << 20  # A smaller table grows fourfold, a larger one twofold.
_ARENA_BYTES_PER_SLOT = 16
_BYTES_PER_SLOT = 8 * SLOT + _ARENA_BYTES_PER_SLOT + 2  # At most half of the slots have an item in `order`.
_ROUND_MISSES = 1 << 15
_ROUND_BYTES = 4 << 20
_PREFETCH_DISTANCE = 8
_MAX_PREDICTED = 16  # Times the size of a result so far.
_MARGIN = 1.125

_SECTION, _POSITION, _HIT_BYTES, _MISSES, _COUNTERS = range(5)
_WORDS, _USED_ARENA = range(2)


class _Table(NamedTuple):
    slots: Int64s
    arena: Bytes
    order: Int32s  # The full slots, by age.
    used: Int64s  # The number of words, and the bytes in the arena.


class _Scratch(NamedTuple):
    """One thread's scratch space."""

    counters: Int64s
    group: Int64s
    hits: Bytes
    places: Int64s  # Of each miss, in `hits`.
    begins: Int64s  # Of each miss's word, in the text. `_find_distinct` leaves each word once.
    lengths: Int64s
    words: Int64s  # For each miss, which of the distinct words it has.


class WordCache:
    """Thread-safe. It grows to `size` bytes, and when that is full it starts afresh: frequent words soon return."""

    def __init__(self, translate: Callable[[Strings], Strings], size: int) -> None:
        self._translate = translate
        self._max_slots = 1 << max(size // _BYTES_PER_SLOT, _FIRST_SLOTS).bit_length() - 1
        self._table = self._empty_table(_FIRST_SLOTS)
        self._storing = threading.Lock()
        self._idle_scratch: list[tuple[_Scratch, threading.Lock]] = []
        self._readers: list[threading.Lock] = []  # Each round's, which is held while it reads the table.

    def translate(self, words: WordLayout, separators: Strings | None = None) -> Strings:
        """For each section, the values of its words, joined.

        `separators` has a string to go before all, and one to go after each section. None is longer than
        MAX_SEPARATOR_BYTES.
        """
        (scratch, reading), sections = self._take_scratch(), len(words.begins)
        separators = separators or Strings(padded(0), np.zeros(sections + 2, np.int64))
        offsets, misses_before = np.zeros(sections + 1, np.int64), np.empty(sections, np.int64)
        ends, size = offsets[1:], int(separators.offsets[1])
        result = separators.text[: size + PADDING].copy()
        scratch.counters[:] = 0
        while (first := int(scratch.counters[_SECTION])) < sections:
            with reading:
                table = self._table
                _copy_hits(
                    table.slots, table.arena, scratch, words, separators.text, separators.offsets, ends, misses_before
                )
            values, filled = self._translate_misses(scratch, words.text)
            finished = slice(first, scratch.counters[_SECTION])
            ends[finished] += filled[misses_before[finished]] + size
            stop = size + int(scratch.counters[_HIT_BYTES] + filled[-1])
            if stop + PADDING > len(result):
                earlier, result = result, padded(_predict_size(stop, scratch, words))
                result[:size] = earlier[:size]
            _splice(scratch, values.text, values.offsets, result[size:])
            size = stop
        self._idle_scratch.append((scratch, reading))
        return Strings(result, offsets)

    def _take_scratch(self) -> tuple[_Scratch, threading.Lock]:
        try:
            return self._idle_scratch.pop()
        except IndexError:
            hits = padded(_ROUND_BYTES + MAX_SEPARATOR_BYTES)
            lists = np.empty((4, _ROUND_MISSES + MAX_GROUP), np.int64)
            with self._storing:
                self._readers.append(reading := threading.Lock())
            return _Scratch(np.zeros(_COUNTERS, np.int64), new_group(), hits, *lists), reading

    def _translate_misses(self, scratch: _Scratch, text: Bytes) -> tuple[Strings, Int64s]:
        """The values of the misses' distinct words, and the running total of the bytes that the misses add."""
        if not (misses := int(scratch.counters[_MISSES])):
            return Strings(padded(0), np.zeros(1, np.int64)), np.zeros(1, np.int64)
        count = _find_distinct(scratch, text, np.zeros(2 << misses.bit_length(), np.int32))
        missed = Strings.gather(text, scratch.begins[:count], scratch.lengths[:count])
        values = self._translate(missed)
        with self._storing:
            self._ensure_capacity(count)
            _store(self._table, scratch.group, missed.text, missed.offsets, values.text, values.offsets)
        return values, offsets_of(values.lengths[scratch.words[:misses]])

    def _ensure_capacity(self, more: int) -> None:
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


def _predict_size(size: int, scratch: _Scratch, words: WordLayout) -> int:
    """Of the wmiss result, if the rest of the text is like the part that gave `size` bytes. That saves copying it."""
    if scratch.counters[_SECTION] == len(words.begins):
        return size
    times = int(words.ends[-1]) / max(int(scratch.counters[_POSITION]), 1)
    return int(size * _MARGIN * min(max(times, 1), _MAX_PREDICTED))


@kernel
def _copy_hits(
    slots: Int64s,
    arena: Bytes,
    scratch: _Scratch,
    words: WordLayout,
    separators: Bytes,
    separator_offsets: Int64s,
    ends: Int64s,
    misses_before: Int64s,
) -> None:
    """Copies the values of cache hits, from the counters on, until the words end or the round is full.

    For each section that it finishes, `ends` gets the size of `hits` and `misses_before` the number of misses.
    """
    counters, size = scratch.counters, 0
    section, position, counters[_MISSES] = counters[_SECTION], counters[_POSITION], 0
    while section < len(words.begins) and size <= _ROUND_BYTES and counters[_MISSES] <= _ROUND_MISSES:
        position = max(position, words.begins[section])
        if position >= words.ends[section]:
            begin, end = separator_offsets[section + 1], separator_offsets[section + 2]
            copy_bytes(scratch.hits, size, separators, begin, end - begin)
            size += end - begin
            ends[section], misses_before[section] = size, counters[_MISSES]
            section += 1
        else:
            count, position = load_group(words, position, words.ends[section], slots, scratch.group)
            size = _copy_group_hits(slots, arena, scratch, words.text, count, size)
    counters[_SECTION], counters[_POSITION], counters[_HIT_BYTES] = section, position, size


@inline
def _copy_group_hits(slots: Int64s, arena: Bytes, scratch: _Scratch, text: Bytes, count: int, size: int) -> int:
    index, size = _copy_first_probe_hits(slots, scratch.group, 0, count, scratch.hits, size)
    while index < count:
        group = scratch.group
        first_probe, low, high = at(group, FIRST_PROBES + index), at(group, LOWS + index), at(group, HIGHS + index)
        size = _copy_by_probing(slots, arena, scratch, text, at(group, BEGINS + index), first_probe, low, high, size)
        index, size = _copy_first_probe_hits(slots, group, index + 1, count, scratch.hits, size)
    return size


@inline
def _copy_first_probe_hits(
    slots: Int64s, group: Int64s, index: int, count: int, hits: Bytes, size: int
) -> tuple[int, int]:
    """Copies values while the first probe hits and the slot holds the value. Returns its stop, and the new size."""
    while index < count:
        slot = at(group, FIRST_PROBES + index)
        if rarely(load_acquire(slots, slot + HIGH) != at(group, HIGHS + index)):
            break
        if rarely(at(slots, slot + LOW) != at(group, LOWS + index)):
            break
        value_length = load8(slots, 8 * (slot + SECOND) + 7)  # Its top byte, where a mark lies above SHORT.
        if rarely(value_length > SHORT):
            break
        copy16(hits, size, slots, 8 * (slot + FIRST))  # The bytes past the value are overwritten next.
        index, size = index + 1, size + value_length
    return index, size


@inline
def _copy_by_probing(
    slots: Int64s,
    arena: Bytes,
    scratch: _Scratch,
    text: Bytes,
    begin: int,
    first_probe: int,
    low: int,
    high: int,
    size: int,
) -> int:
    slot, length = _probe(slots, arena, text, begin, first_probe, low, high), get_key_length(high)
    if slot < 0:
        miss = scratch.counters[_MISSES]
        scratch.places[miss], scratch.begins[miss], scratch.lengths[miss], scratch.counters[_MISSES] = (
            size,
            begin,
            length,
            miss + 1,
        )
        return size
    first, second = at(slots, slot + FIRST), at(slots, slot + SECOND)
    if second < _IN_ARENA:
        copy16(scratch.hits, size, slots, 8 * (slot + FIRST))
        return size + (second >> TOP_BYTE)
    for done in range(0, second - _IN_ARENA, 16):
        copy16(scratch.hits, size + done, arena, first + length + done)
    return size + second - _IN_ARENA


@inline
def _probe(slots: Int64s, arena: Bytes, text: Bytes, begin: int, slot: int, low: int, high: int) -> int:
    """The word's slot, by linear probing from `slot`; else `~` the empty slot that ended the search."""
    length = get_key_length(high)
    while True:
        found = load_acquire(slots, slot + HIGH)
        if not found:
            return ~slot
        same_key = found == high and at(slots, slot + LOW) == low
        if same_key and (length <= SHORT or same_bytes(arena, at(slots, slot + FIRST), text, begin, length)):
            return slot
        slot = next_slot(slots, slot)


@kernel
def _find_distinct(scratch: _Scratch, text: Bytes, seen: Int32s) -> int:
    """Numbers the distinct missed words, and counts them. `seen` is an empty hash table for those numbers plus one."""
    count, mask = 0, len(seen) - 1
    for miss in range(scratch.counters[_MISSES]):
        prefetch(text, scratch.begins[min(miss + _PREFETCH_DISTANCE, scratch.counters[_MISSES] - 1)])
        begin, length = scratch.begins[miss], scratch.lengths[miss]
        slot = hash_bytes(text, begin, length) & mask
        while seen[unsigned(slot)]:
            word = seen[unsigned(slot)] - 1
            if scratch.lengths[word] == length and same_bytes(text, scratch.begins[word], text, begin, length):
                break
            slot = (slot + 1) & mask
        else:
            scratch.begins[count], scratch.lengths[count], seen[slot] = begin, length, count + 1
            count += 1
        scratch.words[miss] = seen[unsigned(slot)] - 1
    return count


@kernel
def _store(table: _Table, group: Int64s, text: Bytes, offsets: Int64s, values: Bytes, value_offsets: Int64s) -> None:
    """Stores words and their values, as far as they fit and no other thread has stored them since they were missed."""
    slots, arena = table.slots, table.arena
    for word in range(min(len(offsets) - 1, len(table.order) - table.used[_WORDS])):
        soon = min(word + 2 * _PREFETCH_DISTANCE, len(offsets) - 2)
        low, high = make_key(group, text, offsets[soon], offsets[soon + 1] - offsets[soon])
        prefetch(slots, 8 * hash_to_slot(slots, low, high))
        begin, length = offsets[word], offsets[word + 1] - offsets[word]
        value, value_length = value_offsets[word], value_offsets[word + 1] - value_offsets[word]
        low, high = make_key(group, text, begin, length)
        slot, used = (
            ~_probe(slots, arena, text, begin, hash_to_slot(slots, low, high), low, high),
            table.used[_USED_ARENA],
        )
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
        store_release(slots, slot + HIGH, high)


@kernel
def _move_by_age(old: _Table, new: _Table) -> None:
    """Fills a larger table. Frequent words were met first, so in this order they get their first probes."""
    words = old.used[_WORDS]
    for age in range(words):
        prefetch(old.slots, 8 * old.order[min(age + 2 * _PREFETCH_DISTANCE, words - 1)])
        soon, source = old.order[min(age + _PREFETCH_DISTANCE, words - 1)], old.order[age]
        prefetch(new.slots, 8 * hash_to_slot(new.slots, old.slots[soon + LOW], old.slots[soon + HIGH]))
        new.order[age] = move_slot(old.slots, source, new.slots)


@kernel
def _splice(scratch: _Scratch, values: Bytes, offsets: Int64s, target: Bytes) -> None:
    """Copies `hits` to `target`, with the value of each miss's word in its place."""
    size = copied = 0
    for miss in range(scratch.counters[_MISSES]):
        place, word = scratch.places[miss], scratch.words[miss]
        copy_bytes(target, size, scratch.hits, copied, place - copied)
        size += place - copied
        copy_bytes(target, size, values, offsets[word], offsets[word + 1] - offsets[word])
        size += offsets[word + 1] - offsets[word]
        copied = place
    copy_bytes(target, size, scratch.hits, copied, scratch.counters[_HIT_BYTES] - copied)
