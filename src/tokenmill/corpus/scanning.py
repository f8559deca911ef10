"""Kernels over raw bytes: checking UTF-8, and cutting at a separator. Every buffer is padded."""

from tokenmill.jit.decorators import inline, kernel, subroutine
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    bytes_equal,
    clear_lowest,
    copy64,
    copy_bytes,
    count_bits,
    load8,
    low_bits,
    lowest_bit,
    shift_right,
)
from tokenmill.text.utf8 import is_continuation
from tokenmill.types import Bytes, Int64s

RETURN = ord("\r")


@subroutine
def is_utf8(text: Bytes, begin: int, end: int) -> bool:
    """Whether `text[begin:end]` is well formed, by table 3-7 of the Unicode standard."""
    owed = 0  # The continuation bytes that the block before calls for.
    for position in range(begin, end, BLOCK):
        inside = low_bits(end - position)
        high = bytes_between(text, position, 0x80, 0xFF) & inside
        if high | owed == 0:
            continue
        tails = bytes_between(text, position, 0x80, 0xBF) & inside
        two = bytes_between(text, position, 0xC2, 0xF4) & inside  # Leads of at least so many bytes.
        three = bytes_between(text, position, 0xE0, 0xF4) & inside
        four = bytes_between(text, position, 0xF0, 0xF4) & inside
        if high != tails | two or tails != owed | two << 1 | three << 2 | four << 3:
            return False
        if three & _out_of_range(text, position):
            return False
        owed = shift_right(two, 63) | shift_right(three, 62) | shift_right(four, 61)
    return owed == 0


@inline
def _out_of_range(text: Bytes, position: int) -> int:
    """The leads of overlong forms, of surrogates, and of code points past U+10FFFF."""
    below_a0 = bytes_between(text, position + 1, 0x80, 0x9F)
    below_90 = bytes_between(text, position + 1, 0x80, 0x8F)
    of_three = bytes_equal(text, position, 0xE0) & below_a0 | bytes_equal(text, position, 0xED) & ~below_a0
    return of_three | bytes_equal(text, position, 0xF0) & below_90 | bytes_equal(text, position, 0xF4) & ~below_90


@kernel
def find_invalid(text: Bytes, offsets: Int64s, invalid: Int64s) -> int:
    """Lists the strings that are not UTF-8, and returns how many they are."""
    count = len(offsets) - 1
    size = offsets[count]
    # Valid text that is cut only between characters is valid in every part.
    sound = is_utf8(text, offsets[0], size)
    for index in range(count):
        if offsets[index] < size and is_continuation(load8(text, offsets[index])):
            sound = False
    found = 0
    if not sound:
        for index in range(count):
            if not is_utf8(text, offsets[index], offsets[index + 1]):
                invalid[found] = index
                found += 1
    return found


@kernel
def count_byte(text: Bytes, size: int, byte: int) -> int:
    count = 0
    for position in range(0, size, BLOCK):
        count += count_bits(bytes_equal(text, position, byte) & low_bits(size - position))
    return count


@inline
def holds_at(text: Bytes, position: int, other: Bytes, begin: int, end: int) -> bool:
    """Whether `other[begin:end]` stands in `text` at `position`."""
    while begin < end and load8(text, position) == load8(other, begin):
        position += 1
        begin += 1
    return begin == end


@kernel
def split_records(raw: Bytes, size: int, separator: Bytes, lines: bool, text: Bytes, offsets: Int64s) -> int:
    """Copies the records of `raw` without their separators, or with `lines` their CRLF. Returns how many there are."""
    width = len(separator)
    count = begin = at = 0
    offsets[0] = 0
    starts = size - width + 1  # A separator can begin only before this.
    for position in range(0, starts, BLOCK):
        marks = bytes_equal(raw, position, load8(separator, 0)) & low_bits(starts - position)
        while marks:
            mark = position + lowest_bit(marks)
            marks = clear_lowest(marks)
            if mark < begin or not holds_at(raw, mark + 1, separator, 1, width):
                continue
            length = mark - begin - (lines and mark > begin and load8(raw, mark - 1) == RETURN)
            if length <= BLOCK:
                copy64(text, at, raw, begin)
            else:
                copy_bytes(text, at, raw, begin, length)
            at += length
            count += 1
            offsets[count] = at
            begin = mark + width
    if begin < size:
        copy_bytes(text, at, raw, begin, size - begin)
        count += 1
        offsets[count] = at + size - begin
    return count
