"""The o200k pattern. Its letter classes overlap and backtrack, so it is matched a character at a time."""

from dataclasses import replace
from functools import cache

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import load8
from tokenmill.split import unicode
from tokenmill.split.regex.scanners import APOSTROPHE, SPACE, contraction_length, is_newline
from tokenmill.split.sections import Words
from tokenmill.text.bits import next_bit, set_bit
from tokenmill.text.utf8 import read_character
from tokenmill.types import Bits, Bytes

# A character may be several of these: a combining mark is upper, lower and a symbol.
_UPPER, _LOWER, _NUMBER, _WHITESPACE, _SYMBOL = (1 << bit for bit in range(5))
_SLASH = ord("/")


@cache
def _kinds() -> Bytes:
    patterns = {
        _UPPER: r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        _LOWER: r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
        _NUMBER: r"\p{N}",
        _WHITESPACE: r"\s",
        _SYMBOL: r"[^\s\p{L}\p{N}]",
    }
    kinds = unicode.table_of()
    for kind, pattern in patterns.items():
        kinds |= unicode.table_of(unicode.matching(pattern)) * kind
    return kinds


def split_o200k(words: Words) -> Words:
    starts, sections = words.starts.copy(), words.sections
    if len(sections.begins):
        _scan(sections.text, int(sections.begins[0]), sections.size, _kinds(), words.starts, starts)
    return replace(words, starts=starts)


@kernel
def _scan(text: Bytes, position: int, size: int, kinds: Bytes, walls: Bits, starts: Bits) -> None:
    """Adds to `starts` the matches in each word of `walls`. `kinds` [CODE_POINTS] has each character's classes."""
    while position < size:
        end = next_bit(walls, position)
        while position < end:
            position = _match(text, kinds, walls, position, end)
            set_bit(starts, position)


@inline
def _match(text: Bytes, kinds: Bytes, walls: Bits, start: int, end: int) -> int:
    """The end of the word that begins at `start`."""
    code, width = read_character(text, start)
    kind = kinds[code]
    if kind & _NUMBER:  # \p{N}{1,3}
        return _skip(text, kinds, _NUMBER, start, end, 3)
    if not is_newline(code):  # prefix? upper* lower+ contraction? | prefix? upper+ lower* contraction?
        body = start + width if kind & (_SYMBOL | _WHITESPACE) else start
        stop, ends_lower = _letters(text, kinds, body, end)
        if kind & _LOWER and not ends_lower:
            stop = body  # A mark that fails as the prefix of the first alternative matches it alone.
        if stop > body or kind & _LOWER:
            if stop < end and load8(text, stop) == APOSTROPHE:
                stop += contraction_length(text, walls, stop, True)
            return stop
    body = start + (code == SPACE)  # ` ?[^\s\p{L}\p{N}]+[\r\n/]*`
    stop = _skip(text, kinds, _SYMBOL, body, end, end)
    if stop == body:
        return _whitespace(text, kinds, start, end)  # \s*[\r\n]+|\s+(?!\S)|\s+
    while stop < end and (is_newline(load8(text, stop)) or load8(text, stop) == _SLASH):
        stop += 1
    return stop


@inline
def _skip(text: Bytes, kinds: Bytes, kind: int, position: int, end: int, most: int) -> int:
    while position < end and most:
        code, width = read_character(text, position)
        if not kinds[code] & kind:
            break
        position += width
        most -= 1
    return position


@inline
def _letters(text: Bytes, kinds: Bytes, position: int, end: int) -> tuple[int, bool]:
    """The end of `upper* lower+` and True; failing that, the end of `upper*` and False."""
    last_lower = 0
    while position < end:
        code, width = read_character(text, position)
        kind = kinds[code]
        if not kind & _UPPER:
            if kind & _LOWER:
                return _skip(text, kinds, _LOWER, position, end, end), True
            break
        position += width
        if kind & _LOWER:
            last_lower = position
    return (last_lower, True) if last_lower else (position, False)


@inline
def _whitespace(text: Bytes, kinds: Bytes, start: int, end: int) -> int:
    """Up to the last newline; without one, all but a last character that the next word may take."""
    position = last = start
    after_newline = 0
    while position < end:
        code, width = read_character(text, position)
        if not kinds[code] & _WHITESPACE:
            break
        last = position
        position += width
        if is_newline(code):
            after_newline = position
    if after_newline:
        return after_newline
    return last if position < end and last > start else position
