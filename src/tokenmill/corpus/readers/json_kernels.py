"""Kernels that check JSON, copy out its text, and find its other fields. What they doubt, Python decides.

Their input is padded and ends with a newline. No JSON token can hold one, so it stops every loop here. They are our own
because PyArrow's reader refuses very long rows, and orjson holds the GIL.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.corpus.scanning import holds_at, is_utf8
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    bytes_equal,
    copy64,
    copy_bytes,
    load8,
    load64,
    low_bits,
    lowest_bit,
    read_ahead,
    store64,
)
from tokenmill.jit.kernels import inline, kernel, subroutine
from tokenmill.types import Bytes, Int64s

DOUBT = -1
MISSING = -1
MAX_DEPTH = 62  # The open brackets are the bits of one number.

TAB, NEWLINE, RETURN, SPACE, QUOTE, BACKSLASH, COMMA, COLON = b'\t\n\r "\\,:'
OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = b"[]{}"
PLUS, MINUS, POINT, ZERO, NINE, LETTER_E, LETTER_U = b"+-.09eu"
LOWER_CASE = 0x20  # The bit that turns E into e, and also [ into { and ] into }.
SPACES = 1 << SPACE | 1 << TAB | 1 << RETURN  # A set of bytes: bit 9 stands for a tab.
UNICODE_ESCAPE = BACKSLASH | LETTER_U << 8
NULL, TRUE, FALSE, NAN, INFINITY = (int.from_bytes(word, "little") for word in b"null true false NaN Infinity".split())
NO_VALUE, STRING, BOOLEAN, INTEGER, FLOAT, LONG_INTEGER, OTHER = range(7)  # The kinds of values. OTHER needs Python.
INT64_TENTH = (1 << 63) // 10  # The first 18 of the 19 digits of the largest int64.

_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1, np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


class Keys(NamedTuple):
    """A tree of keys: node `i` has the name `names[offsets[i]:offsets[i + 1]]`. Node 0 is the row, and has none.

    For `id` and `meta.score`, the names are "", "id", "meta" and "score", and the `parents` are 0, 0, 0 and 2.
    """

    names: Bytes
    offsets: Int64s
    parents: Int64s


@kernel
def read_rows(
    raw: Bytes, position: int, size: int, path: Keys, text: Bytes, offsets: Int64s, count: int, least: int
) -> tuple[int, int]:
    """Appends one string from each line of `raw[position:size]` to the `count` strings in `text` and `offsets`.

    `path` holds the nested keys that lead to it. `text` needs as much room as `raw`, and `offsets` one more than the
    lines. Returns where it stopped, at `size` or at a line in doubt, and the new count.
    A line is in doubt too if its string is missing, null, or shorter than `least`.
    """
    return _read_lines(raw, position, size, path, text, offsets, count, least, path, offsets, False)


@kernel
def read_rows_and_fields(
    raw: Bytes,
    position: int,
    size: int,
    path: Keys,
    text: Bytes,
    offsets: Int64s,
    count: int,
    least: int,
    fields: Keys,
    starts: Int64s,
) -> tuple[int, int]:
    """`read_rows`, which also notes in `starts[lines * nodes]` where the last value of each node of `fields` begins."""
    return _read_lines(raw, position, size, path, text, offsets, count, least, fields, starts, True)


@inline
def _read_lines(
    raw: Bytes,
    position: int,
    size: int,
    path: Keys,
    text: Bytes,
    offsets: Int64s,
    count: int,
    least: int,
    fields: Keys,
    starts: Int64s,
    with_fields: bool,
) -> tuple[int, int]:
    """`with_fields` is a constant in each caller, so the compiler leaves out what it guards."""
    while position < size:
        first = _skip_spaces(raw, position)
        if load8(raw, first) == NEWLINE:
            position = first + 1
            continue
        row = count * len(fields.parents)
        stop, end = _read_row(raw, first, path, text, offsets[count], fields, starts, row, with_fields)
        if stop == DOUBT or end < offsets[count] + least or not is_utf8(raw, position, stop):
            break
        count += 1
        offsets[count] = end
        position = stop
    return position, count


@inline
def _read_row(
    raw: Bytes,
    position: int,
    path: Keys,
    text: Bytes,
    start: int,
    fields: Keys,
    starts: Int64s,
    row: int,
    with_fields: bool,
) -> tuple[int, int]:
    """Writes the wanted string at `text[start]`. Returns the next line's position and the string's end.

    `objects` is a stack of the open brackets, with a 1 for each `{`: inside `{"a": [{` it is 0b101.
    """
    levels = len(path.parents) - 1
    depth = objects = matched = 0  # `matched` of the open keys are in `path`.
    node = reach = 0  # `reach` of them lead to this node of `fields`.
    end = MISSING
    at_key = False
    while True:
        position = _skip_spaces(raw, position)
        byte = load8(raw, position)
        wanted = not at_key and depth == levels and matched == levels
        if byte == QUOTE:
            at = start if wanted else max(start, end)  # Other strings are checked by unescaping them into spare room.
            position, stop = _unescape(raw, position + 1, text, at, wanted)
            if load8(raw, position) != QUOTE:
                return DOUBT, end
            position += 1
            if at_key:
                matched = min(matched, depth - 1)
                if matched == depth - 1 < levels and _is_name(text, at, stop, path, matched + 1):
                    matched, end = depth, MISSING  # Of two equal keys, the last counts.
                position = _skip_spaces(raw, position)
                if load8(raw, position) != COLON:
                    return DOUBT, end
                position, at_key = position + 1, False
                if with_fields:
                    while reach >= depth:
                        node, reach = fields.parents[node], reach - 1
                    child = _find_child(text, at, stop, fields, node) if reach == depth - 1 else 0
                    if child:
                        starts[row + child] = position
                        node, reach = child, depth
                continue
            end = stop if wanted else end
        elif at_key or wanted or depth == MAX_DEPTH:
            return DOUBT, end
        elif byte | LOWER_CASE == OPEN_OBJECT:  # Or OPEN_ARRAY.
            position = _skip_spaces(raw, position + 1)
            if load8(raw, position) != byte + CLOSE_OBJECT - OPEN_OBJECT:
                at_key = byte == OPEN_OBJECT
                depth, objects = depth + 1, objects << 1 | at_key
                continue
            position += 1
        else:
            position = _skip_literal(raw, position)
            if position == DOUBT:
                return DOUBT, end
        position = _skip_spaces(raw, position)
        while depth and load8(raw, position) == (CLOSE_OBJECT if objects & 1 else CLOSE_ARRAY):
            position, depth, objects = _skip_spaces(raw, position + 1), depth - 1, objects >> 1
        if load8(raw, position) != (COMMA if depth else NEWLINE):
            return DOUBT, end
        if depth == 0:
            return position + 1, end
        position, at_key = position + 1, objects & 1 == 1


@inline
def _is_name(text: Bytes, begin: int, end: int, keys: Keys, node: int) -> bool:
    first, last = keys.offsets[node], keys.offsets[node + 1]
    return end - begin == last - first and holds_at(text, begin, keys.names, first, last)


@inline
def _find_child(text: Bytes, begin: int, end: int, keys: Keys, node: int) -> int:
    """The child of `node` that is named `text[begin:end]`, or 0."""
    for child in range(node + 1, len(keys.parents)):
        if keys.parents[child] == node and _is_name(text, begin, end, keys, child):
            return child
    return 0


@kernel
def read_values(raw: Bytes, starts: Int64s, kinds: Bytes, text: Bytes, offsets: Int64s) -> None:
    """Copies the checked values at `starts[n]` to `text` and `offsets[n + 1]`, and notes their `kinds[n]`.

    A start of 0 is a missing value. `text` needs as much room as `raw`. Only strings are unescaped.
    """
    for row in range(len(starts)):
        kind, end = NO_VALUE, offsets[row]
        position = _skip_spaces(raw, starts[row]) if starts[row] else 0
        if position and load8(raw, position) == QUOTE:
            position, end = _unescape(raw, position + 1, text, end, True)
            kind = STRING if load8(raw, position) == QUOTE else OTHER
        elif position:
            stop = _skip_literal(raw, position)
            kind = OTHER if stop == DOUBT else _kind_of_literal(raw, position, stop)
            if NO_VALUE < kind < OTHER:
                copy_bytes(text, end, raw, position, stop - position)
                end += stop - position
        kinds[row], offsets[row + 1] = kind, end


@inline
def _kind_of_literal(raw: Bytes, position: int, stop: int) -> int:
    word = load64(raw, position)
    if word & low_bits(32) == NULL or word & low_bits(24) == NAN:
        return NO_VALUE
    if word & low_bits(32) == TRUE or word & low_bits(40) == FALSE:
        return BOOLEAN
    position += load8(raw, position) == MINUS
    digits_end = _skip_digits(raw, position)
    if digits_end != stop:
        return OTHER if digits_end == DOUBT else FLOAT
    if stop - position != 19:
        return INTEGER if stop - position < 19 else LONG_INTEGER if stop - position <= 38 else OTHER
    tenth = 0
    for at in range(position, stop - 1):
        tenth = 10 * tenth + load8(raw, at) - ZERO
    return INTEGER if tenth < INT64_TENTH else LONG_INTEGER if tenth > INT64_TENTH else OTHER


@inline
def _skip_spaces(raw: Bytes, position: int) -> int:
    byte = load8(raw, position)
    while byte <= SPACE and SPACES >> byte & 1:
        position += 1
        byte = load8(raw, position)
    return position


@kernel
def unescape_string(raw: Bytes, text: Bytes) -> tuple[int, int]:
    """Copies the inside of a string from `raw` to `text`, which is as large. Returns the bytes read and written."""
    return _unescape(raw, 0, text, 0, True)


@inline
def _unescape(raw: Bytes, position: int, text: Bytes, at: int, wanted: bool) -> tuple[int, int]:
    """Copies a string to `text[at]`, up to its closing quote or a fault. Returns that position, and the copy's end."""
    while True:
        block = position
        read_ahead(raw, block)
        read_ahead(text, at)
        marks = bytes_equal(raw, block, BACKSLASH) | bytes_equal(raw, block, QUOTE) | bytes_between(raw, block, 0, 0x1F)
        while marks:
            mark = block + lowest_bit(marks)
            copy64(text, at, raw, position)  # What it copies from the mark on is overwritten next.
            at += mark - position
            if load8(raw, mark) != BACKSLASH:
                return mark, at
            plain = load8(_ESCAPED, load8(raw, mark + 1))
            if plain:
                store64(text, at, plain)
                position, at = mark + 2, at + 1
            else:
                position, at = _unescape_characters(raw, mark, text, at, wanted)
                if position == mark:
                    return mark, at
            marks &= ~low_bits(position - block)
        if position < block + BLOCK:
            copy64(text, at, raw, position)
            at += block + BLOCK - position
            position = block + BLOCK


@inline
def _unescape_characters(raw: Bytes, position: int, text: Bytes, at: int, wanted: bool) -> tuple[int, int]:
    """Converts a run of Unicode escapes. A lone surrogate stops it only in the string that is wanted.

    The halves of a pair give ten bits each: D83D and DE00 are 0x10000 + (0x03D << 10 | 0x200), which is U+1F600.
    """
    code = _escaped_unit(raw, position)
    while code >= 0:
        following = _escaped_unit(raw, position + 6)
        if code >> 10 == 0xD800 >> 10 and following >> 10 == 0xDC00 >> 10:
            code = 0x10000 + ((code & 0x3FF) << 10 | following & 0x3FF)
            position += 6
            following = _escaped_unit(raw, position + 6)
        elif wanted and code >> 11 == 0xD800 >> 11:
            break
        at += _write_character(text, at, code)
        position, code = position + 6, following
    return position, at


@inline
def _escaped_unit(raw: Bytes, position: int) -> int:
    """The value of the Unicode escape at `position`. A byte that is no digit gives -1, which makes it all negative."""
    six = load64(raw, position)
    if six & 0xFFFF != UNICODE_ESCAPE:
        return DOUBT
    return _digit(six >> 16) << 12 | _digit(six >> 24) << 8 | _digit(six >> 32) << 4 | _digit(six >> 40)


@inline
def _digit(byte: int) -> int:
    return load64(_HEX, 8 * (byte & 0xFF))


@inline
def _write_character(text: Bytes, at: int, code: int) -> int:
    """Stores UTF-8, the first byte lowest, and returns its width. U+00E9 is 0x80C0 | 0x03 | 0x29 << 8, or C3 A9."""
    if code < 0x80:
        store64(text, at, code)
        return 1
    if code < 0x800:
        store64(text, at, 0x80C0 | code >> 6 | (code & 0x3F) << 8)
        return 2
    last_two = code >> 6 & 0x3F | (code & 0x3F) << 8
    if code < 0x10000:
        store64(text, at, 0x8080E0 | code >> 12 | last_two << 8)
        return 3
    store64(text, at, 0x808080F0 | code >> 18 | (code >> 12 & 0x3F) << 8 | last_two << 16)
    return 4


@subroutine
def _skip_literal(raw: Bytes, position: int) -> int:
    """Passes a number or a word. Python writes NaN and Infinity, so they are words too."""
    word = load64(raw, position)
    if word & low_bits(32) == NULL or word & low_bits(32) == TRUE:
        return position + 4
    if word & low_bits(40) == FALSE:
        return position + 5
    if word & low_bits(24) == NAN:
        return position + 3
    position += load8(raw, position) == MINUS
    if load64(raw, position) == INFINITY:
        return position + 8
    position = position + 1 if load8(raw, position) == ZERO else _skip_digits(raw, position)
    if position != DOUBT and load8(raw, position) == POINT:
        position = _skip_digits(raw, position + 1)
    if position != DOUBT and load8(raw, position) | LOWER_CASE == LETTER_E:
        signed = load8(raw, position + 1) == PLUS or load8(raw, position + 1) == MINUS
        position = _skip_digits(raw, position + 1 + signed)
    return position


@inline
def _skip_digits(raw: Bytes, position: int) -> int:
    """Passes one digit or more."""
    end = position
    while ZERO <= load8(raw, end) <= NINE:
        end += 1
    return end if end > position else DOUBT
