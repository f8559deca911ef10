"""Compiled normalizers: Strip, and those that look no further than a character and its marks, such as NFC."""

from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    clear_lowest,
    copy_bytes,
    load8,
    low_bits,
    lowest_bit,
    unsigned,
)
from tokenmill.jit.kernels import inline, kernel, only_for, subroutine, uses
from tokenmill.jit.replay import replayable
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.sections import Sections, Words, new_text
from tokenmill.spec.library import DAMAGED, explaining_panics
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import Step
from tokenmill.text.bits import mask_continuations, new_bits, set_bit
from tokenmill.text.strings import Strings, character_start, read_character
from tokenmill.text.word_cache import WordCache
from tokenmill.text.word_groups import WordLayout
from tokenmill.types import Bits, Bytes, Int64s

WHITESPACE = 1  # Its number in a table of classes.


# Each with the most that it multiplies the bytes of a text by: the three of "ﷺ" become 33.
LOCAL_NORMALIZERS = {"StripAccents": 1, "Nmt": 1, "Lowercase": 2, "NFC": 3, "NFD": 3, "BertNormalizer": 3}
LOCAL_NORMALIZERS |= {"NFKC": 11, "NFKD": 11, "Precompiled": 11}

# Every character that may compose with, reorder across or share a grapheme with a neighbour, or vanish from between
# two. A unit never ends beside one. Listing too many costs only speed, so unassigned code points are here as well.
_COMBINING = (
    r"[\p{M}\p{C}"
    r"\x{1100}-\x{11FF}\x{3130}-\x{318F}\x{A960}-\x{A97F}\x{D7B0}-\x{D7FF}"  # Hangul letters.
    r"\x{FF9E}-\x{FFDC}"  # Halfwidth voicing marks and Hangul letters.
    r"\x{E33}\x{EB3}\x{16D63}-\x{16D6A}"  # Vowel signs that count as letters.
    r"\x{1F1E6}-\x{1F1FF}\x{1F3FB}-\x{1F3FF}"  # Flags and skin tones.
    r"\x{D4E}\x{111C2}\x{111C3}\x{113D1}\x{1193F}\x{11941}\x{11A3A}\x{11A84}-\x{11A89}\x{11D46}\x{11F02}]"  # Prefixes.
)
_ALONE, _COMBINES, _PLAIN = range(3)
_TAB, _LINE_FEED, _SPACE, _TILDE = b"\t\n ~"
_PLAIN_RANGES = ((_TAB, _LINE_FEED + 1), (_SPACE, _TILDE + 1))
_ASCII = 0x80
_KEEP_CONTROLS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")  # These neither change nor join an ASCII control.
_CACHE_BYTES = 12 << 20
_BYTES_PER_RUN = 8  # Few texts have more runs than that, even in a script of many marks.


class _Runs(NamedTuple):
    """The spans of text that are not plain."""

    begins: Int64s
    ends: Int64s


def _classify_code_points(normalizer: Step) -> Bytes:
    """_ALONE, _COMBINES or _PLAIN for each code point."""
    combining = unicode.matching(_COMBINING)
    plain = unicode.unchanged_by(normalizer.to_json(), unicode.complement(combining)) + _PLAIN_RANGES
    return unicode.build_table(combining, plain + ((0, _ASCII),) * (normalizer.name in _KEEP_CONTROLS))


@replayable
@uses(WordCache)
class LocalNormalizer:
    """NFC and its kin, Lowercase, BertNormalizer, Precompiled and so on.

    Plain text is copied: ASCII through a table, and the characters that the normalizer leaves alone as they are. All
    else falls into units that cannot affect one another, and the library normalises each distinct unit once.
    """

    def __init__(self, normalizer: Step) -> None:
        self._normalize = Spec(normalizer=normalizer).in_library().normalizer.normalize_str
        plain = {byte: self._normalize(chr(byte)).encode() for pair in _PLAIN_RANGES for byte in range(*pair)}
        self.is_supported = all(len(image) == 1 for image in plain.values())
        self._has_own_table = normalizer.name == "Precompiled"  # It comes from the file, and so may be damaged.
        self.growth = LOCAL_NORMALIZERS[normalizer.name]
        self._keeps_plain = all(image == bytes([byte]) for byte, image in plain.items())
        self._plain = np.array([(plain.get(byte) or [byte])[0] for byte in range(256)], np.uint8)
        self._kinds = _classify_code_points(normalizer)
        self._cache = WordCache(self._normalize_units, _CACHE_BYTES)

    def __call__(self, words: Words) -> Words:
        sections = words.sections
        runs, starts = (_record_units if replay.is_recording() else _list_units)(sections, self._kinds)
        if not len(runs.begins) and self._keeps_plain:
            return words
        units = WordLayout(sections.text, runs.begins, runs.ends, starts, np.empty(0, np.int64))
        normal = self._cache.record(units, sections.size) if replay.is_recording() else self._cache.translate(units)
        result = new_text(sections, sections.size + normal.size)
        table = self._plain[:0] if self._keeps_plain else self._plain
        whole = _Runs(sections.begins, sections.ends)
        _assemble(sections.text, whole, runs, table, normal.text, normal.offsets, result.text, result.offsets)
        return Words.whole(sections.rewritten(result))

    def run_lengths(self, sections: Sections) -> Int64s:
        """Of the spans that are not plain: all that can grow, or hold a long unit."""
        runs, _ = _list_units(sections, self._kinds)
        return runs.ends - runs.begins

    def longest_unit(self, sections: Sections) -> int:
        """In bytes. The library takes it whole."""
        runs, starts = _list_units(sections, self._kinds)
        units = Words(replace(sections, begins=runs.begins, ends=runs.ends), starts, np.empty(0, np.int64))
        return int(units.to_strings()[0].lengths.max(initial=0))

    def _normalize_units(self, units: Strings) -> Strings:
        with explaining_panics("the normalizer", DAMAGED) if self._has_own_table else nullcontext():
            return Strings.of(map(self._normalize, units.to_list()))


def _list_units(sections: Sections, kinds: Bytes) -> tuple[_Runs, Bits]:
    starts = new_bits(sections.size)
    scratch = _Runs(*np.empty((2, sections.size // 2 + len(sections.begins)), np.int64))
    count = _find_units(sections.text, sections.begins, sections.ends, kinds, scratch, starts)
    return _Runs(scratch.begins[:count], scratch.ends[:count]), starts


def _record_units(sections: Sections, kinds: Bytes) -> tuple[_Runs, Bits]:
    """A recording has a fixed number of runs. Those that a text does not need are empty, and lie past its end."""
    starts, count = new_bits(sections.size), sections.size // _BYTES_PER_RUN
    runs = _Runs(*(replay.copy(np.full(sections.size // 2 + len(sections.begins), sections.size)) for _ in range(2)))
    _find_units(sections.text, sections.begins, sections.ends, kinds, runs, starts)
    replay.limit(count)
    return _Runs(runs.begins[:count], runs.ends[:count]), starts


@only_for(LocalNormalizer)
@kernel
def _find_units(text: Bytes, begins: Int64s, ends: Int64s, kinds: Bytes, runs: _Runs, starts: Bits) -> int:
    """Lists in `runs` the spans of the sections that are not plain, and returns their number.

    The bit of `starts` is set for each byte at which one of their units begins.
    """
    count = 0
    for section in range(len(begins)):
        position, end = begins[section], ends[section]
        while True:
            found = _skip_plain(text, kinds, position, end)
            if found == end:
                break
            if found > position and kinds[read_character(text, found)[0]] == _COMBINES:
                found = character_start(text, found - 1)
            position = _mark_units(text, kinds, found, end, starts)
            runs.begins[count], runs.ends[count] = found, position
            count += 1
    return count


@inline
def _skip_plain(text: Bytes, kinds: Bytes, position: int, end: int) -> int:
    while position < end:
        plain = bytes_between(text, position, _TAB, _LINE_FEED) | bytes_between(text, position, _SPACE, _TILDE)
        others = ~(plain | mask_continuations(text, position)) & low_bits(end - position)
        while others:
            found = position + lowest_bit(others)
            if kinds[unsigned(read_character(text, found)[0])] != _PLAIN:
                return found
            others = clear_lowest(others)
        position += BLOCK
    return end


@inline
def _mark_units(text: Bytes, kinds: Bytes, position: int, end: int, starts: Bits) -> int:
    """Marks the units from `position` to the next plain character that nothing holds, and returns that place."""
    set_bit(starts, position)
    attached = True
    while position < end:
        code, width = read_character(text, position)
        kind = kinds[unsigned(code)]
        if not attached and kind != _COMBINES:
            if kind == _PLAIN:
                break
            set_bit(starts, position)
        attached = kind == _COMBINES
        position += width
    set_bit(starts, position)
    return position


@only_for(LocalNormalizer)
@kernel
def _assemble(
    text: Bytes,
    sections: _Runs,
    runs: _Runs,
    table: Bytes,
    normal: Bytes,
    normal_offsets: Int64s,
    target: Bytes,
    offsets: Int64s,
) -> None:
    """Writes each section to `target`, with each run replaced by its text in `normal`. Fills `offsets`."""
    run = size = 0
    for section in range(len(sections.begins)):
        position, end = sections.begins[section], sections.ends[section]
        while run < len(runs.begins) and runs.begins[run] < end:
            size = _copy_plain(text, position, runs.begins[run], table, target, size)
            length = normal_offsets[run + 1] - normal_offsets[run]
            copy_bytes(target, size, normal, normal_offsets[run], length)
            size += length
            position = runs.ends[run]
            run += 1
        size = offsets[section + 1] = _copy_plain(text, position, end, table, target, size)


@inline
def _copy_plain(text: Bytes, begin: int, end: int, table: Bytes, target: Bytes, size: int) -> int:
    """Through `table`, unless that is empty."""
    if len(table):
        for step in range(end - begin):
            target[unsigned(size + step)] = load8(table, load8(text, begin + step))
    else:
        copy_bytes(target, size, text, begin, end - begin)
    return size + end - begin


@replayable
class Strip:
    growth = 1

    def __init__(self, *, left: bool, right: bool) -> None:
        self._left, self._right = left, right
        self._classes = unicode.build_table(unicode.whitespace())

    def __call__(self, words: Words) -> Words:
        sections = words.sections
        begins, ends, count = replay.copy(sections.begins), replay.copy(sections.ends), len(sections.begins)
        first_left = int(sections.continued) if self._left else count
        stop_right = count - sections.continues if self._right else 0
        _strip(self._classes, sections.text, begins, ends, first_left, stop_right)
        return Words.whole(replace(sections, begins=begins, ends=ends))


@only_for(Strip)
@kernel
def _strip(classes: Bytes, text: Bytes, begins: Int64s, ends: Int64s, first_left: int, stop_right: int) -> None:
    """Trims in place `begins` [sections] from `first_left` on, and `ends` [sections] short of `stop_right`."""
    for section in range(first_left, len(begins)):
        begins[section] = strip_forward(classes, text, begins[section], ends[section])
    for section in range(stop_right):
        ends[section] = strip_back(classes, text, begins[section], ends[section])


@subroutine
def strip_back(classes: Bytes, text: Bytes, begin: int, end: int) -> int:
    """`end`, moved back over whitespace."""
    while end > begin:
        previous = character_start(text, end - 1)
        if classes[read_character(text, previous)[0]] != WHITESPACE:
            break
        end = previous
    return end


@subroutine
def strip_forward(classes: Bytes, text: Bytes, begin: int, end: int) -> int:
    """`begin`, moved on over whitespace."""
    while begin < end:
        code, width = read_character(text, begin)
        if classes[code] != WHITESPACE:
            break
        begin += width
    return begin
