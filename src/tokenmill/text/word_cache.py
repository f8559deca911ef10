"""Translates words to bytes, asking for each distinct word only once: for its ids, or for its normal form.

One kernel call does a whole batch, in rounds that fit the processor's cache. A round copies the values of the hits to
a buffer, and notes where each miss belongs. The new words are then translated together, stored, and spliced in as the
hits are copied to the result. The kernel comes back to Python only for what is rare: a giant word, an error, a full
table, or a translator that is no kernel.

No thread ever waits for another. A full table is replaced by one thread, while the others go on reading it.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.calls import NO_CALL, Call, run_call
from tokenmill.jit.intrinsics import copy_bytes, shift_right, unsigned
from tokenmill.jit.kernels import inline, kernel, subroutine, uses
from tokenmill.text.hashing import mix, same_bytes
from tokenmill.text.strings import PADDING, NewWords, Strings, padded
from tokenmill.text.word_groups import (
    BEGINS,
    FIRST_PROBES,
    HIGHS,
    LENGTHS,
    LOWS,
    MAX_GROUP,
    SHORT,
    WordLayout,
    at,
    load_group,
    new_group,
)
from tokenmill.text.word_table import (
    ABSENT,
    BYTES_PER_SLOT,
    HEADROOM,
    MAX_STORED,
    Table,
    Word,
    copy_first_probe_hits,
    copy_value,
    is_full,
    reserve_slots,
    store_value,
)
from tokenmill.types import Bytes, Int32s, Int64s

MAX_SEPARATOR_BYTES = MAX_GROUP * MAX_STORED  # The most that one step adds to `hits`.

_FIRST_SLOTS = 1 << 13
_PLANNED_SLOTS = 1 << 20  # A long batch shows that the corpus is large. Its table starts with up to so many.
_ROUND_BYTES, _ROUND_MISSED_BYTES = 128 << 10, 32 << 10
_MAX_MISSES, _ROUND_SECTIONS = HEADROOM, 2048
_NEW_BYTES = 2 * _ROUND_MISSED_BYTES  # A round with more in its new words is left to Python.
_USUAL_RESULT = 1.5  # Bytes for each byte of text.

# What the kernel returns: all is done, the table is full, or the round waits for its values or for a larger result.
DONE, _FULL, _NEEDS_VALUES, _NEEDS_ROOM = range(4)
# The state of a translation. The last five are of its current round.
_SECTION, _POSITION, _SIZE, _FIRST_SECTION, _HIT_BYTES, _MISSES, _MISSED_BYTES, _NEW_SIZE, _COUNTERS = range(9)
# For each miss: its word, its place in `hits`, which new word it is, and the bytes that the misses before it add.
_BEGIN, _LENGTH, _LOW, _HIGH, _PLACE, _NEW_WORD, _ADDED, _FIELDS = range(8)


class Translator(NamedTuple):
    """A call that writes the values of some `NewWords` to `values`. It returns False to leave them to Python."""

    call: Call
    values: Strings
    callees: object = None  # The calls whose frames it runs, which must live as long as it does.


class _Scratch(NamedTuple):
    """One thread's buffers."""

    state: Int64s
    group: Int64s
    hits: Bytes
    misses: Int64s  # [misses + 1, _FIELDS], flat.
    misses_before: Int64s  # By the round's finished sections.
    seen: Int32s  # A hash table of the new words' numbers, plus one.
    firsts: Int64s  # For each new word, the row of its first miss.
    new: NewWords
    frame: Int64s  # The translator's.
    values: Bytes
    value_offsets: Int64s


@uses(Table)
class WordCache:
    """Thread-safe. It grows to `size` bytes, and when that is full it starts afresh: frequent words soon return.

    `translate` takes any words. `bind`, if given, makes each thread's `Translator`, which spares most calls of it.
    """

    generation = 0  # Goes up whenever any cache's table is replaced, which outdates the recordings that hold it.

    def __init__(
        self,
        translate: Callable[[Strings], Strings],
        size: int,
        bind: Callable[[NewWords], Translator | None] | None = None,
    ) -> None:
        self._translate, self._bind = translate, bind
        self._max_slots = 1 << max(size // BYTES_PER_SLOT, _FIRST_SLOTS).bit_length() - 1
        self.table = Table.empty(_FIRST_SLOTS, self._max_slots)
        self._replacing = threading.Lock()  # It is only ever tried, never waited for.
        self._idle: list[tuple[_Scratch, Translator | None]] = []

    def translate(self, words: WordLayout, separators: Strings | None = None) -> Strings:
        """For each section, the values of its words, joined.

        `separators` has a string to go before all, and one to go after each section. None is longer than
        MAX_SEPARATOR_BYTES.
        """
        sections = len(words.begins)
        separators = separators or Strings(padded(0), np.zeros(sections + 2, np.int64))
        size = words.ends.item(-1) if sections else 0
        table = self.table
        if self._bind and table.size < min(size // 2, _PLANNED_SLOTS, self._max_slots):
            self._replace_table(table, min(1 << (size // 2).bit_length(), _PLANNED_SLOTS))
        elif table.is_full:  # A replay filled it. These words are stored by now, so the kernel would not say so.
            self._replace_table(table)
        try:
            scratch, translator = self._idle.pop()
        except IndexError:
            scratch, translator = self._new_scratch()
        result, offsets = padded(int(size * _USUAL_RESULT) + separators.size), np.empty(sections + 1, np.int64)
        given, resume = (scratch, words, separators.text, separators.offsets), False
        while status := translate_words(table := self.table, *given, result, offsets, resume):
            resume = True
            if status != _FULL:
                values = self._translate(_list_new_words(scratch, words.text)) if status == _NEEDS_VALUES else None
                found = (values.text, values.offsets) if values else (scratch.values, scratch.value_offsets)
                while not _finish_round(table, scratch, words.text, *found, result, offsets):
                    result = _enlarge(result, scratch, size)
            if table.is_full:
                self._replace_table(table)
        self._idle.append((scratch, translator))
        return Strings(result, offsets)

    def record(self, words: WordLayout, room: int, separators: Strings | None = None) -> Strings:
        """`translate` for a recording, with `room` bytes for the result. A replay stops where that would need Python.

        It keeps the present table, which stays right when it is replaced, but stops each replay that has a new word.
        """
        with replay.recording(None):
            scratch, translator = self._new_scratch()
        separators = separators or Strings(padded(0), np.zeros(len(words.begins) + 2, np.int64))
        result, offsets = padded(room), np.full(len(words.begins) + 1, room)
        translate_words(self.table, scratch, words, separators.text, separators.offsets, result, offsets, False)
        replay.limit(DONE, keeping=translator)
        return Strings(result, offsets)

    def _new_scratch(self) -> tuple[_Scratch, Translator | None]:
        """The translator must live as long as the scratch space does."""
        new = NewWords(np.zeros(1, np.int64), padded(_NEW_BYTES), np.zeros(_MAX_MISSES + 1, np.int64))
        translator = self._bind(new) if self._bind else None
        values = translator.values if translator else Strings(padded(0), new.offsets)
        scratch = _Scratch(
            np.zeros(_COUNTERS, np.int64),
            new_group(),
            padded(_ROUND_BYTES + MAX_SEPARATOR_BYTES),
            np.empty((_MAX_MISSES + 1) * _FIELDS, np.int64),
            np.empty(_ROUND_SECTIONS, np.int64),
            np.empty(2 << _MAX_MISSES.bit_length(), np.int32),
            np.empty(_MAX_MISSES, np.int64),
            new,
            translator.call.frame if translator else NO_CALL,
            values.text,
            values.offsets,
        )
        return scratch, translator

    def _replace_table(self, old: Table, slots: int | None = None) -> None:
        if not self._replacing.acquire(blocking=False):
            return
        try:
            if self.table is old:
                slots = min(slots or old.size * (4 if old.size < _PLANNED_SLOTS else 2), self._max_slots)
                can_grow = slots > old.size and old.has_arena_room
                self.table = old.grown(slots) if can_grow else Table.empty(old.size, self._max_slots)
                WordCache.generation += 1
        finally:
            self._replacing.release()


def _list_new_words(scratch: _Scratch, text: Bytes) -> Strings:
    rows = scratch.firsts[: scratch.new.filled[0]]
    return Strings.gather(text, scratch.misses[rows + _BEGIN], scratch.misses[rows + _LENGTH])


def _enlarge(result: Bytes, scratch: _Scratch, text_size: int) -> Bytes:
    """Makes room for the waiting round, and for the rest of the text if it is like the part so far."""
    size, needed, position = scratch.state[[_SIZE, _NEW_SIZE, _POSITION]].tolist()
    larger = padded(needed + min(5 * needed * (text_size - position) // max(4 * position, 1), 16 * needed))
    larger[:size] = result[:size]
    return larger


@kernel
def translate_words(
    table: Table,
    scratch: _Scratch,
    words: WordLayout,
    separators: Bytes,
    separator_offsets: Int64s,
    result: Bytes,
    offsets: Int64s,
    resume: bool,
) -> int:
    """Fills `result` and its `offsets` [sections + 1], and returns why it stops. The first separator must fit."""
    state = scratch.state
    if not resume:
        state[_SECTION] = state[_POSITION] = offsets[0] = 0
        state[_SIZE] = separator_offsets[1]
        copy_bytes(result, 0, separators, 0, separator_offsets[1])
    while state[_SECTION] < len(words.begins):
        _copy_hits(table, scratch, words, separators, separator_offsets, offsets)
        fits = _find_new_words(scratch, words.text)
        if state[_MISSES] and not (fits and run_call(scratch.frame)):
            return _NEEDS_VALUES
        if not _finish_round(table, scratch, words.text, scratch.values, scratch.value_offsets, result, offsets):
            return _NEEDS_ROOM
        if state[_MISSES] and is_full(table):
            return _FULL
    return DONE


@subroutine
def _copy_hits(
    table: Table, scratch: _Scratch, words: WordLayout, separators: Bytes, separator_offsets: Int64s, offsets: Int64s
) -> None:
    """Begins a round. For each section that it finishes, `offsets` gets the size of `hits` for the time being."""
    state, size = scratch.state, 0
    section, position = state[_SECTION], state[_POSITION]
    state[_FIRST_SECTION], state[_MISSES], state[_MISSED_BYTES] = section, 0, 0
    stop = min(len(words.begins), section + _ROUND_SECTIONS)
    while section < stop and size <= _ROUND_BYTES:
        position = max(position, words.begins[section])
        if position >= words.ends[section]:
            begin, end = separator_offsets[section + 1], separator_offsets[section + 2]
            copy_bytes(scratch.hits, size, separators, begin, end - begin)
            size += end - begin
            offsets[section + 1], scratch.misses_before[section - state[_FIRST_SECTION]] = size, state[_MISSES]
            section += 1
        elif state[_MISSES] + MAX_GROUP > _MAX_MISSES or state[_MISSED_BYTES] > _ROUND_MISSED_BYTES:
            break
        else:
            count, position = load_group(words, position, words.ends[section], table.slots, scratch.group)
            size = _copy_group_hits(table, scratch, words.text, count, size)
    state[_SECTION], state[_POSITION], state[_HIT_BYTES] = section, position, size


@inline
def _copy_group_hits(table: Table, scratch: _Scratch, text: Bytes, count: int, size: int) -> int:
    group, index = scratch.group, 0
    while True:
        index, size = copy_first_probe_hits(table.slots, group, index, count, scratch.hits, size)
        if index == count:
            return size
        begin, length = at(group, BEGINS + index), at(group, LENGTHS + index)
        word = Word(begin, length, at(group, LOWS + index), at(group, HIGHS + index))
        copied = copy_value(table, text, word, at(group, FIRST_PROBES + index), scratch.hits, size)
        if copied == ABSENT:
            _add_miss(scratch, word, size)
        index, size = index + 1, size + max(copied, 0)


@inline
def _add_miss(scratch: _Scratch, word: Word, place: int) -> None:
    misses, row = scratch.misses, scratch.state[_MISSES] * _FIELDS
    misses[unsigned(row + _BEGIN)], misses[unsigned(row + _LENGTH)] = word.begin, word.length
    misses[unsigned(row + _LOW)], misses[unsigned(row + _HIGH)] = word.low, word.high
    misses[unsigned(row + _PLACE)] = place
    scratch.state[_MISSES] += 1
    scratch.state[_MISSED_BYTES] += word.length


@inline
def _get_missed_word(misses: Int64s, row: int) -> Word:
    return Word(at(misses, row + _BEGIN), at(misses, row + _LENGTH), at(misses, row + _LOW), at(misses, row + _HIGH))


@subroutine
def _find_new_words(scratch: _Scratch, text: Bytes) -> bool:
    """Numbers the distinct words of the misses, and copies them to `new`. Returns whether they all fit there."""
    misses, seen, new, count, size, mask = scratch.misses, scratch.seen, scratch.new, 0, 0, 1
    while mask < 2 * scratch.state[_MISSES]:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        seen[unsigned(slot)] = 0
    for row in range(0, scratch.state[_MISSES] * _FIELDS, _FIELDS):
        word = _get_missed_word(misses, row)
        slot = shift_right(mix(word.low, word.high), 32) & mask
        while seen[slot] and not _is_same(text, word, _get_missed_word(misses, scratch.firsts[seen[slot] - 1])):
            slot = (slot + 1) & mask
        if not seen[slot]:
            if size + word.length <= _NEW_BYTES:
                copy_bytes(new.text, size, text, word.begin, word.length)
            scratch.firsts[count] = row
            count, size = count + 1, size + word.length
            seen[slot], new.offsets[count] = count, size
        misses[row + _NEW_WORD] = seen[slot] - 1
    new.filled[0] = count
    return size <= _NEW_BYTES


@inline
def _is_same(text: Bytes, word: Word, other: Word) -> bool:
    if word.low != other.low or word.high != other.high:
        return False
    return word.length <= SHORT or same_bytes(text, word.begin, text, other.begin, word.length)


@kernel
def _finish_round(
    table: Table, scratch: _Scratch, text: Bytes, values: Bytes, value_offsets: Int64s, result: Bytes, offsets: Int64s
) -> bool:
    """Stores the new words' values, and appends the round to `result`. Does nothing if there is no room for it."""
    state, misses, added = scratch.state, scratch.misses, 0
    for row in range(0, state[_MISSES] * _FIELDS, _FIELDS):
        word, misses[row + _ADDED] = at(misses, row + _NEW_WORD), added
        added += at(value_offsets, word + 1) - at(value_offsets, word)
    misses[state[_MISSES] * _FIELDS + _ADDED] = added
    state[_NEW_SIZE] = state[_SIZE] + state[_HIT_BYTES] + added
    if state[_NEW_SIZE] + PADDING > len(result):
        return False
    for word in range(reserve_slots(table, scratch.new.filled[0]) if state[_MISSES] else 0):
        begin, end = value_offsets[word], value_offsets[word + 1]
        store_value(table, text, _get_missed_word(misses, scratch.firsts[word]), values, begin, end - begin)
    for section in range(state[_FIRST_SECTION], state[_SECTION]):
        row = scratch.misses_before[section - state[_FIRST_SECTION]] * _FIELDS
        offsets[section + 1] += state[_SIZE] + misses[row + _ADDED]
    _splice(scratch, values, value_offsets, result, state[_SIZE])
    state[_SIZE] = state[_NEW_SIZE]
    return True


@inline
def _splice(scratch: _Scratch, values: Bytes, offsets: Int64s, target: Bytes, size: int) -> None:
    """Copies `hits` to `target[size]`, with the value of each miss's word in its place."""
    copied = 0
    for row in range(0, scratch.state[_MISSES] * _FIELDS, _FIELDS):
        place, word = at(scratch.misses, row + _PLACE), at(scratch.misses, row + _NEW_WORD)
        copy_bytes(target, size, scratch.hits, copied, place - copied)
        size += place - copied
        copy_bytes(target, size, values, at(offsets, word), at(offsets, word + 1) - at(offsets, word))
        size += at(offsets, word + 1) - at(offsets, word)
        copied = place
    copy_bytes(target, size, scratch.hits, copied, scratch.state[_HIT_BYTES] - copied)
