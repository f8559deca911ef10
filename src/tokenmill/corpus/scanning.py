"""Kernels over raw bytes: checking UTF-8, and cutting at a separator. Buffers are padded, unless one says otherwise."""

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
    read_ahead,
    shift_right,
)
from tokenmill.jit.kernels import inline, kernel, subroutine
from tokenmill.text.strings import is_continuation
from tokenmill.types import Bytes, Int64s

RETURN = ord("\r")


@subroutine
def is_utf8(text: Bytes, begin: int, end: int) -> bool:
    """Whether `text[begin:end]` is well formed, by table 3-7 of the Unicode standard.

    Continuation bytes must stand just where the leads call for them. For `aé€`, lowest bit first:

        bytes  61 C3 A9 E2 82 AC
        two     0  1  0  1  0  0    leads of at least two bytes
        three   0  0  0  1  0  0
        tails   0  0  1  0  1  1    which is two << 1 | three << 2
    """
    owed = 0  # The continuation bytes that the block before calls for.
    for position in range(begin, end, BLOCK):
        read_ahead(text, position)
        inside = low_bits(end - position)
        high = bytes_between(text, position, 0x80, 0xFF) & inside
        if high | owed == 0:
            continue
        tails = bytes_between(text, position, 0x80, 0xBF) & inside
        two = bytes_between(text, position, 0xC2, 0xF4) & inside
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
    """The leads of overlong forms (E0 80, F0 80), of surrogates (ED A0), and of code points past U+10FFFF (F4 90)."""
    below_a0 = bytes_between(text, position + 1, 0x80, 0x9F)
    below_90 = bytes_between(text, position + 1, 0x80, 0x8F)
    of_three = (bytes_equal(text, position, 0xE0) & below_a0) | (bytes_equal(text, position, 0xED) & ~below_a0)
    return of_three | (bytes_equal(text, position, 0xF0) & below_90) | (bytes_equal(text, position, 0xF4) & ~below_90)


@kernel
def find_invalid(text: Bytes, offsets: Int64s, invalid: Int64s) -> int:
    """Lists in `invalid[n]` which of the strings that `offsets[n + 1]` bound are not UTF-8. Returns how many."""
    count = len(offsets) - 1
    size = offsets[count]
    # Valid text that is cut only between characters is valid in every part.
    sound = is_utf8(text, offsets[0], size)
    for index in range(count):
        if offsets[index] < size and is_continuation(load8(text, offsets[index])):
            sound = False
    found = 0
    for index in range(0 if sound else count):
        if not is_utf8(text, offsets[index], offsets[index + 1]):
            invalid[found] = index
            found += 1
    return found


@kernel
def count_byte(text: Bytes, byte: int) -> int:
    """How often `byte` occurs in all of `text`, which needs no padding."""
    count, whole_blocks = 0, len(text) - len(text) % BLOCK
    for position in range(0, whole_blocks, BLOCK):
        read_ahead(text, position)
        count += count_bits(bytes_equal(text, position, byte))
    for position in range(whole_blocks, len(text)):
        count += load8(text, position) == byte
    return count


@inline
def holds_at(text: Bytes, position: int, other: Bytes, begin: int, end: int) -> bool:
    """Whether `other[begin:end]` stands in `text` at `position`."""
    while begin < end and load8(text, position) == load8(other, begin):
        position += 1
        begin += 1
    return begin == end


@kernel
def find_separators(raw: Bytes, size: int, separator: Bytes, found: Int64s) -> int:
    """Lists where `bytes.split` would find `separator` in `raw[:size]`, until `found` is full. Returns how often."""
    width = len(separator)
    count = free = 0  # What lies before `free` belongs to an earlier record or separator.
    for position in range(0, size - width + 1, BLOCK):
        read_ahead(raw, position)
        marks = bytes_equal(raw, position, load8(separator, 0)) & low_bits(size - width + 1 - position)
        while marks:
            mark = position + lowest_bit(marks)
            marks = clear_lowest(marks)
            if mark >= free and holds_at(raw, mark + 1, separator, 1, width):
                found[count] = mark
                count, free = count + 1, mark + width
                if count == len(found):
                    return count
    return count


@kernel
def copy_records(raw: Bytes, size: int, ends: Int64s, width: int, lines: bool, text: Bytes, offsets: Int64s) -> None:
    """Copies the records that stop at `ends[n]` to `text` and `offsets[n + 1]`, without the separators between them.

    A separator has `width` bytes. With `lines`, a carriage return before one is left out too.
    """
    offsets[0] = begin = at = 0
    for index in range(len(ends)):
        end = ends[index]
        length = end - begin - (lines and begin < end < size and load8(raw, end - 1) == RETURN)
        if length <= BLOCK:
            copy64(text, at, raw, begin)  # What it copies too much is overwritten next.
        else:
            copy_bytes(text, at, raw, begin, length)
        begin, at = end + width, at + length
        offsets[index + 1] = at
