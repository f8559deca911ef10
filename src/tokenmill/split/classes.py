"""Sorts the bytes of a text into character classes, 64 at a time, and splits at the edges of classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import BLOCK, bytes_between, clear_lowest, low_bits, lowest_bit, shift_right, unsigned
from tokenmill.split import unicode
from tokenmill.split.sections import Sections, Words
from tokenmill.text.bits import after, continuations, multibyte_leads, new_bits
from tokenmill.text.utf8 import read_character
from tokenmill.types import Bits, Bytes, Int64s

PLANES = 4  # Masks for each block: one for each of up to three classes, after one that is free for scratch.
_ASCII = 0x80
_STRETCH = 64 * BLOCK  # Is read once for each range, from the nearest cache, while the range stays in registers.

BEHAVIORS = ("Isolated", "Contiguous", "Removed", "MergedWithPrevious", "MergedWithNext")
_ISOLATED, _CONTIGUOUS, _REMOVED, _MERGED_WITH_PREVIOUS, _MERGED_WITH_NEXT = range(len(BEHAVIORS))


class Classifier:
    """Up to three classes that share no character, numbered from 1."""

    def __init__(self, *classes: unicode.Ranges) -> None:
        self._table = unicode.table_of(*classes)
        self._only_ascii = not self._table[_ASCII:].any()
        self._ascii_ranges = np.array(
            [
                (number, first, min(stop, _ASCII) - 1)
                for number, ranges in enumerate(classes, 1)
                for first, stop in ranges
                if first < _ASCII
            ],
            np.int64,
        ).ravel()

    def planes(self, sections: Sections) -> Bits:
        """The masks that `plane` reads. Every byte of a character has the character's class."""
        planes = np.zeros((sections.size // BLOCK + 2) * PLANES, np.int64)
        _classify(sections.text, sections.size, self._ascii_ranges, self._table, self._only_ascii, planes)
        return planes


class SplitAtClasses:
    """A step that splits where characters of some classes stand, each with a behaviour of the library's."""

    def __init__(self, rules: Sequence[tuple[unicode.Ranges, str]]) -> None:
        self._classifier = Classifier(*(ranges for ranges, _ in rules))
        self._behaviors = [BEHAVIORS.index(behavior) for _, behavior in rules]

    def __call__(self, words: Words) -> Words:
        sections, starts, gaps = words.sections, words.starts.copy(), words.gaps
        if _REMOVED in self._behaviors:
            gaps = gaps.copy() if len(gaps) else new_bits(sections.size)
        planes = self._classifier.planes(sections)
        for number, behavior in enumerate(self._behaviors, 1):
            _split_at_class(sections.text, planes, number, behavior, starts, gaps)
        return replace(words, starts=starts, gaps=gaps)


@inline
def plane(planes: Bits, block: int, number: int) -> int:
    """The bytes of a block that are in class `number`."""
    mask: int = planes[unsigned(block * PLANES + number)]
    return mask


@inline
def in_class(planes: Bits, position: int, number: int) -> bool:
    return (plane(planes, position >> 6, number) >> (position & 63)) & 1 == 1


@kernel
def _classify(text: Bytes, size: int, ascii_ranges: Int64s, table: Bytes, only_ascii: bool, planes: Bits) -> None:
    """Fills the zeroed `planes` [blocks, PLANES]: ASCII by `ascii_ranges` [n, (class, low, high)], with vector
    comparisons, and other characters one by one from `table` [CODE_POINTS]."""
    for begin in range(0, size, _STRETCH):
        end = min(begin + _STRETCH, size)
        for entry in range(0, len(ascii_ranges), 3):
            number, low, high = ascii_ranges[entry], ascii_ranges[entry + 1], ascii_ranges[entry + 2]
            for base in range(begin, end, BLOCK):
                planes[unsigned((base >> 6) * PLANES + number)] |= bytes_between(text, base, low, high)
        if not only_ascii:
            for base in range(begin, end, BLOCK):
                _classify_multibyte(text, base, size, table, planes)
    for number in range(PLANES):  # The last block ran past the text.
        planes[(size >> 6) * PLANES + number] &= low_bits(size & 63)


@inline
def _classify_multibyte(text: Bytes, base: int, size: int, table: Bytes, planes: Bits) -> None:
    row, leads = (base >> 6) * PLANES, multibyte_leads(text, base, size)
    while leads:
        bit = lowest_bit(leads)
        code, width = read_character(text, base + bit)
        number = table[unsigned(code)]
        planes[unsigned(row + number)] |= low_bits(width) << bit
        if bit + width > BLOCK:
            planes[row + PLANES + number] |= shift_right(low_bits(width), BLOCK - bit)
        leads = clear_lowest(leads)


@kernel
def _split_at_class(text: Bytes, planes: Bits, number: int, behavior: int, starts: Bits, gaps: Bits) -> None:
    """Adds to `starts` the words that class `number` makes, and to `gaps` the bytes that it removes.

    With commas in "a,,b":  members 0110  follows 0011
    Isolated 0111 a|,|,|b   MergedWithPrevious 0011 a,|,|b   MergedWithNext 0110 a|,|,b   otherwise 0101 a|,,|b
    """
    earlier = 0
    for block in range(len(starts) - 1):
        members = plane(planes, block, number)
        follows = after(members, earlier)
        if behavior == _ISOLATED:
            edges = members | follows
        elif behavior == _MERGED_WITH_PREVIOUS:
            edges = follows
        elif behavior == _MERGED_WITH_NEXT:
            edges = members
        else:
            edges = members ^ follows
        starts[block] |= edges & ~continuations(text, block * BLOCK)
        if behavior == _REMOVED:
            gaps[block] |= members
        earlier = members
