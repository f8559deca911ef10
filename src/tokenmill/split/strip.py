"""Trimming whitespace, for the Strip normalizer and for added tokens."""

from dataclasses import replace

from tokenmill.jit.decorators import kernel, subroutine
from tokenmill.split import unicode
from tokenmill.split.sections import Words
from tokenmill.text.utf8 import character_start, read_character
from tokenmill.types import Bytes, Int64s

WHITESPACE = 1  # Its number in a table of classes.


class Strip:
    growth = 1

    def __init__(self, *, left: bool, right: bool) -> None:
        self._left, self._right = left, right
        self._classes = unicode.table_of(unicode.whitespace())

    def __call__(self, words: Words) -> Words:
        sections = words.sections
        begins, ends, count = sections.begins.copy(), sections.ends.copy(), len(sections.begins)
        first_left = int(sections.continued) if self._left else count
        stop_right = count - sections.continues if self._right else 0
        _strip(self._classes, sections.text, begins, ends, first_left, stop_right)
        return Words.whole(replace(sections, begins=begins, ends=ends))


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
