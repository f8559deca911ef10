"""Sorts the bytes of a text into character classes, 64 at a time, and splits at the edges of classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_above,
    bytes_between,
    clear_lowest,
    low_bits,
    lowest_bit,
    read_ahead,
    shift_right,
    unsigned,
)
from tokenmill.jit.kernels import inline, kernel, only_for
from tokenmill.jit.replay import replayable
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.sections import Sections, Words
from tokenmill.text.bits import after, mask_continuations, mask_multibyte_leads, new_bits
from tokenmill.text.strings import read_character
from tokenmill.types import Bits, Bytes, Int64s

_ASCII, _BYTE_VALUES = 0x80, 0x100
_TILE = 64 * BLOCK  # Is read once for each pass, from the nearest cache, while its ranges stay in registers.
_PASS_FIELDS = 5

BEHAVIORS = ("Isolated", "Contiguous", "Removed", "MergedWithPrevious", "MergedWithNext")
_ISOLATED, _CONTIGUOUS, _REMOVED, _MERGED_WITH_PREVIOUS, _MERGED_WITH_NEXT = range(len(BEHAVIORS))


class Planes(NamedTuple):
    """A bitmap for each class, after one that is free for scratch. Every byte of a character has its class."""

    masks: Bits  # [1 + classes, blocks], flat.
    blocks: int


class Classifier:
    """Classes that share no character, numbered from 1. With `bytewise`, each byte counts as a character."""

    def __init__(self, *classes: unicode.Ranges, bytewise: bool = False) -> None:
        limit = _BYTE_VALUES if bytewise else _ASCII
        self._count = 1 + len(classes)
        self._table = unicode.build_table(*classes)
        self._only_bytes = not self._table[limit:].any()
        passes = [row for number, ranges in enumerate(classes, 1) for row in _plan_passes(number, ranges, limit)]
        self._passes = np.array(passes, np.int64).ravel()

    def planes(self, sections: Sections) -> Planes:
        blocks = sections.size // BLOCK + 2
        planes = Planes(replay.zeros(self._count * blocks), blocks)
        _classify(sections.text, sections.size, self._passes, self._table, self._only_bytes, planes)
        return planes


def _plan_passes(number: int, ranges: unicode.Ranges, limit: int) -> list[tuple[int, ...]]:
    """A pass tests for two of a class's ranges of bytes. Its row has the class, then a shift and a floor for each.

    AVX2 compares only signed bytes, so a range is shifted to end at 127: "0" to "9", plus 70, are the bytes above 117.
    A range of all 256 would have no floor, so ranges are cut at 128.
    """
    halves = ((max(first, low), min(stop, low + _ASCII)) for first, stop in ranges for low in range(0, limit, _ASCII))
    tests = [(_ASCII - stop, _ASCII - 1 - (stop - first)) for first, stop in halves if first < stop]
    return [(number, *tests[at], *tests[min(at + 1, len(tests) - 1)]) for at in range(0, len(tests), 2)]


@replayable
class SplitAtClasses:
    """A step that splits where characters of some classes stand, each with a behaviour of the library's."""

    def __init__(self, rules: Sequence[tuple[unicode.Ranges, str]], *, bytewise: bool = False) -> None:
        self._classifier = Classifier(*(ranges for ranges, _ in rules), bytewise=bytewise)
        self._behaviors = [BEHAVIORS.index(behavior) for _, behavior in rules]
        self._bytewise = bytewise

    def __call__(self, words: Words) -> Words:
        sections, starts, gaps = words.sections, replay.copy(words.starts), words.gaps
        if _REMOVED in self._behaviors:
            gaps = replay.copy(gaps) if len(gaps) else new_bits(sections.size)
        planes = self._classifier.planes(sections)
        for number, behavior in enumerate(self._behaviors, 1):
            _split_at_class(sections.text, planes, number, behavior, self._bytewise, starts, gaps)
        return replace(words, starts=starts, gaps=gaps)


@inline
def get_plane(planes: Planes, block: int, number: int) -> int:
    """The bytes of a block that are in class `number`."""
    mask: int = planes.masks[unsigned(number * planes.blocks + block)]
    return mask


@inline
def add_to_plane(planes: Planes, block: int, number: int, mask: int) -> None:
    planes.masks[unsigned(number * planes.blocks + block)] |= mask


@inline
def is_in_class(planes: Planes, position: int, number: int) -> bool:
    return (get_plane(planes, position >> 6, number) >> (position & 63)) & 1 == 1


@kernel
def _classify(text: Bytes, size: int, passes: Int64s, table: Bytes, only_bytes: bool, planes: Planes) -> None:
    """Fills the zeroed `planes`: single bytes by the rows of `passes`, with vector comparisons, and other characters
    one by one from `table` [CODE_POINTS]."""
    for begin in range(0, size, _TILE):
        end = min(begin + _TILE, size)
        for row in range(0, len(passes), _PASS_FIELDS):
            number, shift, floor = passes[row], passes[row + 1], passes[row + 2]
            other_shift, other_floor = passes[row + 3], passes[row + 4]
            for block in range(begin >> 6, (end + BLOCK - 1) >> 6):
                mask = bytes_above(text, block * BLOCK, shift, floor)
                add_to_plane(planes, block, number, mask | bytes_above(text, block * BLOCK, other_shift, other_floor))
        if not only_bytes:
            for base in range(begin, end, BLOCK):
                read_ahead(text, base + _TILE // 2)
                if bytes_between(text, base, _ASCII, _BYTE_VALUES - 1):
                    _classify_multibyte(text, base, size, table, planes)
    for last in range(size >> 6, len(planes.masks), planes.blocks):  # The last block ran past the text.
        planes.masks[last] &= low_bits(size & 63)


@inline
def _classify_multibyte(text: Bytes, base: int, size: int, table: Bytes, planes: Planes) -> None:
    leads = mask_multibyte_leads(text, base, size)
    while leads:
        bit = lowest_bit(leads)
        code, width = read_character(text, base + bit)
        number = table[unsigned(code)]
        add_to_plane(planes, base >> 6, number, low_bits(width) << bit)
        if bit + width > BLOCK:
            add_to_plane(planes, (base >> 6) + 1, number, shift_right(low_bits(width), BLOCK - bit))
        leads = clear_lowest(leads)


@only_for(SplitAtClasses)
@kernel
def _split_at_class(
    text: Bytes, planes: Planes, number: int, behavior: int, bytewise: bool, starts: Bits, gaps: Bits
) -> None:
    """Adds to `starts` the words that class `number` makes, and to `gaps` the bytes that it removes.

    With commas in "a,,b":  members 0110  follows 0011
    Isolated 0111 a|,|,|b   MergedWithPrevious 0011 a,|,|b   MergedWithNext 0110 a|,|,b   otherwise 0101 a|,,|b
    """
    earlier = 0
    for block in range(len(starts) - 1):
        members = get_plane(planes, block, number)
        follows = after(members, earlier)
        if behavior == _ISOLATED:
            edges = members | follows
        elif behavior == _MERGED_WITH_PREVIOUS:
            edges = follows
        elif behavior == _MERGED_WITH_NEXT:
            edges = members
        else:
            edges = members ^ follows
        starts[block] |= edges if bytewise else edges & ~mask_continuations(text, block * BLOCK)
        if behavior == _REMOVED:
            gaps[block] |= members
        earlier = members
