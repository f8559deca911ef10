"""One thread's counts: a hash table from words to 64-bit counts."""

from collections.abc import Callable

import numpy as np

from tokenmill.jit.intrinsics import copy16, copy_bytes, prefetch, rarely, store64, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.hashing import same_bytes
from tokenmill.text.strings import PADDING, Strings, padded
from tokenmill.text.word_groups import (
    BEGINS,
    FIRST,
    FIRST_PROBES,
    HIGH,
    HIGHS,
    LENGTHS,
    LOW,
    LOWS,
    MAX_GROUP,
    SECOND,
    SLOT,
    SLOT_BYTES,
    WordLayout,
    at,
    hash_to_slot,
    is_long,
    load_group,
    new_group,
    new_slots,
    next_slot,
)
from tokenmill.types import Bytes, Int64s

_COUNT, _PLACE = FIRST, SECOND  # A long word's place in the arena, or a short word's length.
_SECTION, _POSITION, _WORDS, _WORD_BYTES, _USED_ARENA, _WANTED_ARENA, _COUNTERS = range(7)
_MIN_SLOTS = 4 * MAX_GROUP
_FIRST_SLOTS = 1 << 16
_QUADRUPLED_SLOTS = 1 << 18  # Up to this size a table grows fourfold, which saves rehashing and touching pages.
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
            old, count = self._slots, len(self._slots) // SLOT
            growth = 4 if count <= _QUADRUPLED_SLOTS and 4 * old.nbytes + used <= self._size else 2
            self._slots = new_slots(growth * count)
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
            if rarely((at(slots, slot + LOW) ^ low) | (at(slots, slot + HIGH) ^ high) or is_long(low)):
                slot = _find_or_add(slots, arena, counters, words.text, group, index)
            slots[unsigned(slot + _COUNT)] += 1
        position = stop
    counters[_SECTION] = counters[_POSITION] = 0
    return True


@inline
def _find_or_add(slots: Int64s, arena: Bytes, counters: Int64s, text: Bytes, group: Int64s, index: int) -> int:
    slot, low, high = at(group, FIRST_PROBES + index), at(group, LOWS + index), at(group, HIGHS + index)
    begin, length, first_probe = at(group, BEGINS + index), at(group, LENGTHS + index), slot
    while at(slots, slot + LOW):
        same_key = at(slots, slot + LOW) == low and at(slots, slot + HIGH) == high
        if same_key and (not is_long(low) or same_bytes(arena, at(slots, slot + _PLACE), text, begin, length)):
            return _promote(slots, slot, first_probe)
        slot = next_slot(slots, slot)
    slots[slot + LOW], slots[slot + HIGH], slots[slot + _PLACE] = low, high, length
    counters[_WORDS] += 1
    counters[_WORD_BYTES] += length
    if is_long(low):
        slots[slot + _PLACE] = counters[_USED_ARENA]
        copy_bytes(arena, counters[_USED_ARENA], text, begin, length)
        counters[_USED_ARENA] += length
    return slot


@inline
def _promote(slots: Int64s, slot: int, first_probe: int) -> int:
    """Gives a word its first probe if it is commoner than the word there, and returns its slot.

    The other word is still found, as there is no empty slot between the two.
    """
    if at(slots, slot + _COUNT) <= at(slots, first_probe + _COUNT):
        return slot
    for field in range(SLOT):
        own, other = unsigned(slot + field), unsigned(first_probe + field)
        slots[own], slots[other] = slots[other], slots[own]
    return first_probe


@kernel
def _rehash(old: Int64s, slots: Int64s) -> None:
    """Fills a larger table."""
    for source in range(0, len(old), SLOT):
        if at(old, source + LOW):
            slot = hash_to_slot(slots, at(old, source + LOW), at(old, source + HIGH))
            while at(slots, slot + LOW):
                slot = next_slot(slots, slot)
            copy16(slots, 8 * (slot + LOW), old, 8 * (source + LOW))
            copy16(slots, 8 * (slot + FIRST), old, 8 * (source + FIRST))


@kernel
def _move_out(slots: Int64s, arena: Bytes, text: Bytes, offsets: Int64s, counts: Int64s) -> None:
    """Empties the table into a list of strings and their counts."""
    word = size = 0
    for slot in range(0, len(slots), SLOT):
        prefetch(arena, at(slots, ((slot + _PREFETCH_DISTANCE) & (len(slots) - SLOT)) + _PLACE))
        low, high = at(slots, slot + LOW), at(slots, slot + HIGH)
        if low:
            if is_long(low):
                copy_bytes(text, size, arena, slots[slot + _PLACE], high)
                size += high
            else:
                store64(text, size, ~low)
                store64(text, size + 8, ~high)
                size += slots[slot + _PLACE]
            counts[word], offsets[word + 1] = slots[slot + _COUNT], size
            word += 1
            slots[slot + LOW] = slots[slot + _COUNT] = 0
