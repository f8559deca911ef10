"""One thread's counts: a hash table from words to 64-bit counts."""

from collections.abc import Callable

import numpy as np

from tokenmill.jit.intrinsics import copy16, copy_bytes, prefetch, rarely, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.hashing import (
    BEGINS,
    FIRST,
    FIRST_PROBES,
    HIGH,
    HIGHS,
    LONG_KEY,
    LOW,
    LOWS,
    MAX_GROUP,
    SECOND,
    SLOT,
    SLOT_BYTES,
    at,
    get_key_length,
    hash_to_slot,
    load_group,
    move_slot,
    new_group,
    new_slots,
    next_slot,
    same_bytes,
)
from tokenmill.text.strings import PADDING, Strings, padded
from tokenmill.text.word_groups import WordLayout
from tokenmill.types import Bytes, Int64s

_COUNT, _ARENA_PLACE = FIRST, SECOND  # Only a long word has a place in the arena.
_SECTION, _POSITION, _WORDS, _WORD_BYTES, _USED_ARENA, _WANTED_ARENA, _COUNTERS = range(7)
_MIN_SLOTS = 4 * MAX_GROUP
_FIRST_SLOTS = 1 << 15
_FIRST_ARENA = 1 << 20
_PREFETCH_DISTANCE = 16 * SLOT


class WordTable:
    """Grows to about `size` bytes. Then, and on `flush`, it hands its words and counts to `spill` and starts again."""

    def __init__(self, size: int, spill: Callable[[Strings, Int64s], None]) -> None:
        self._size, self._spill = size, spill
        self._counters = np.zeros(_COUNTERS, np.int64)
        self._slots = new_slots(_FIRST_SLOTS if size > _FIRST_SLOTS * SLOT_BYTES else _MIN_SLOTS)
        self._arena = padded(min(size, _FIRST_ARENA))
        self._group = new_group()

    def add(self, words: WordLayout) -> None:
        self._counters[[_SECTION, _POSITION]] = 0
        while not _count(self._slots, self._arena, self._counters, words, self._group):
            self._ensure_capacity()

    def flush(self) -> None:
        count, size = self._counters[[_WORDS, _WORD_BYTES]].tolist()
        if count:
            words, counts = Strings(padded(size), np.zeros(count + 1, np.int64)), np.empty(count, np.int64)
            _move_out(self._slots, self._arena, words.text, words.offsets, counts)
            self._counters[[_WORDS, _WORD_BYTES, _USED_ARENA]] = 0
            self._spill(words, counts)

    def _ensure_capacity(self) -> None:
        used, wanted = self._counters[[_USED_ARENA, _WANTED_ARENA]].tolist()
        if wanted > len(self._arena):
            if self._slots.nbytes + wanted > self._size and used:
                self.flush()
            else:
                arena = padded(2 * wanted)
                arena[:used] = self._arena[:used]
                self._arena = arena
        elif 2 * self._slots.nbytes + used > self._size:
            self.flush()
        else:
            old, self._slots = self._slots, new_slots(2 * len(self._slots) // SLOT)
            _rehash(old, self._slots)


@kernel
def _count(slots: Int64s, arena: Bytes, counters: Int64s, words: WordLayout, group: Int64s) -> bool:
    """Counts `words` from the counters on. Long words are kept in `arena`. Returns False if it runs out of space."""
    section, position = counters[_SECTION], counters[_POSITION]
    while section < len(words.begins):
        position = max(position, words.begins[section])
        if position >= words.ends[section]:
            section += 1
            continue
        count, stop = load_group(words, position, words.ends[section], slots, group)
        counters[_WANTED_ARENA] = counters[_USED_ARENA] + stop - position + PADDING
        if counters[_WANTED_ARENA] > len(arena) or 2 * SLOT * counters[_WORDS] > len(slots):
            counters[_SECTION], counters[_POSITION] = section, position
            return False
        for index in range(count):
            slot, low, high = at(group, FIRST_PROBES + index), at(group, LOWS + index), at(group, HIGHS + index)
            if rarely((at(slots, slot + LOW) ^ low) | (at(slots, slot + HIGH) ^ high) or high >= LONG_KEY):
                slot = _find_or_add(slots, arena, counters, words.text, at(group, BEGINS + index), slot, low, high)
            slots[unsigned(slot + _COUNT)] += 1
        position = stop
    return True


@inline
def _find_or_add(
    slots: Int64s, arena: Bytes, counters: Int64s, text: Bytes, begin: int, slot: int, low: int, high: int
) -> int:
    length = get_key_length(high)
    while slots[unsigned(slot + HIGH)]:
        same_key = slots[unsigned(slot + LOW)] == low and slots[unsigned(slot + HIGH)] == high
        if same_key and (high < LONG_KEY or same_bytes(arena, slots[slot + _ARENA_PLACE], text, begin, length)):
            return slot
        slot = next_slot(slots, slot)
    slots[slot + LOW], slots[slot + HIGH] = low, high
    counters[_WORDS] += 1
    counters[_WORD_BYTES] += length
    if high >= LONG_KEY:
        slots[slot + _ARENA_PLACE] = counters[_USED_ARENA]
        copy_bytes(arena, counters[_USED_ARENA], text, begin, length)
        counters[_USED_ARENA] += length
    return slot


@kernel
def _rehash(old: Int64s, slots: Int64s) -> None:
    """Fills a larger table. Of two words with the same first probe, the commoner gets that slot."""
    for source in range(0, len(old), SLOT):
        if old[source + HIGH]:
            slot, first_probe = (
                move_slot(old, source, slots),
                hash_to_slot(slots, old[source + LOW], old[source + HIGH]),
            )
            if slots[slot + _COUNT] > slots[first_probe + _COUNT]:
                for field in range(SLOT):
                    slots[slot + field], slots[first_probe + field] = slots[first_probe + field], slots[slot + field]


@kernel
def _move_out(slots: Int64s, arena: Bytes, text: Bytes, offsets: Int64s, counts: Int64s) -> None:
    """Empties the table into a list of strings and their counts."""
    word = size = 0
    for slot in range(0, len(slots), SLOT):
        prefetch(arena, slots[((slot + _PREFETCH_DISTANCE) & (len(slots) - SLOT)) + _ARENA_PLACE])
        high = slots[slot + HIGH]
        if high:
            if high >= LONG_KEY:
                copy_bytes(text, size, arena, slots[slot + _ARENA_PLACE], get_key_length(high))
            else:
                copy16(text, size, slots, slot * 8)
            size += get_key_length(high)
            counts[word], offsets[word + 1] = slots[slot + _COUNT], size
            word += 1
            slots[slot + HIGH] = slots[slot + _COUNT] = 0
