"""The GPT-2, Llama-3 and Qwen2 patterns, as arithmetic on the class masks of 64 bytes at a time.

A scanner splits each word of its input on its own: `walls` are those words' starts, and nothing looks across one. What
is too rare or too far-reaching for masks is put right afterwards, one place at a time.

`walls` and `starts` have a mask for each block, and `planes` has PLANES of them. `old_x` is `x` of the block before.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from tokenmill.jit.decorators import inline, kernel, subroutine
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, clear_lowest, load8, low_bits, lowest_bit, shift_right
from tokenmill.split import unicode
from tokenmill.split.classes import PLANES, Classifier, in_class, plane
from tokenmill.split.sections import Words
from tokenmill.text.bits import after, before, clear_bit, continuations, has_bit, runs_from, set_bit
from tokenmill.text.utf8 import character_start, character_width
from tokenmill.types import Bits, Bytes

ABSORBED, LETTER, NUMBER, WHITESPACE = range(PLANES)
SPACE, LINE_FEED, CARRIAGE_RETURN, APOSTROPHE = b" \n\r'"

_S, _T, _M, _D, _R, _V, _L, _E = b"stmdrvle"
_LONG_S_LEAD, _LONG_S_TAIL = "ſ".encode()  # The one character outside ASCII that folds to a letter of a contraction.
_LOWER_CASE_BIT = 0x20


@cache
def _classifier() -> Classifier:
    return Classifier(unicode.matching(r"\p{L}"), unicode.matching(r"\p{N}"), unicode.matching(r"\s"))


def split_gpt2(words: Words) -> Words:
    text, starts = words.sections.text, np.zeros_like(words.starts)
    _scan_gpt2(text, _classifier().planes(words.sections), words.starts, starts)
    _end_contractions(text, words.sections.size, words.starts, False, starts)
    return replace(words, starts=starts)


def split_llama3(words: Words, *, single_digits: bool = False) -> Words:
    text, starts = words.sections.text, np.zeros_like(words.starts)
    _scan_llama3(text, _classifier().planes(words.sections), words.starts, single_digits, starts)
    _end_contractions(text, words.sections.size, words.starts, True, starts)
    return replace(words, starts=starts)


@kernel
def _scan_gpt2(text: Bytes, planes: Bits, walls: Bits, starts: Bits) -> None:
    """Fills `starts` by GPT-2's pattern, but for contractions. A word starts wherever none goes on.

    text     a b _ _ c 1
    goes_on  0 1 0 1 1 0
    starts   1 0 1 1 0 1     The last space before "c" is then given back: "ab", " ", " c", "1".
    """
    old_letter = old_number = old_white = old_other = old_space = 0
    for block in range(len(walls) - 1):
        letter, number, white, other = classes_of(planes, block)
        space = bytes_equal(text, block * BLOCK, SPACE)
        goes_on = (
            letter & after(letter, old_letter)  # \p{L}+
            | number & after(number, old_number)  # \p{N}+
            | other & after(other, old_other)  # [^\s\p{L}\p{N}]+
            | white & after(white, old_white)  # \s+
            | after(space, old_space)  # The ` ?` before each of the first three.
        )
        starts[block] = ~goes_on | walls[block]
        _start_characters(text, block, white & before_visible(planes, walls, block), starts)  # \s+(?!\S)
        old_letter, old_number, old_white, old_other, old_space = letter, number, white, other, space


@kernel
def _scan_llama3(text: Bytes, planes: Bits, walls: Bits, single_digits: bool, starts: Bits) -> None:
    """Fills the zeroed `starts` by Llama 3's pattern, but for contractions. With N for a newline:

    text         ( a ) ; N _ _ b
    punctuation  1 0 1 0 0 0 0 0     The first of each run, which is the prefix if a letter follows.
    absorbed     0 0 0 0 1 0 0 0
    loose        0 0 0 0 0 1 1 0
    starts       1 0 1 0 0 1 1 0     "(a", ");N", " ", " b"
    """
    old_letter = old_number = old_other = old_space = old_blank = old_newline = old_absorbed = old_prefix = 0
    for block in range(len(walls) - 1):
        base, joined = block * BLOCK, ~walls[block]
        letter, number, white, other = classes_of(planes, block)
        space, tails = bytes_equal(text, base, SPACE), continuations(text, base)
        newline = (bytes_equal(text, base, LINE_FEED) | bytes_equal(text, base, CARRIAGE_RETURN)) & white
        blank = white & ~newline
        absorbed = runs_from(after(other, old_other | old_absorbed), newline & joined)  # The [\r\n]* after punctuation.
        punctuation = other & ~(after(other | space, old_other | old_space) & joined)
        prefix = punctuation | runs_from(after(punctuation, old_prefix), tails)  # All of that character's bytes.
        loose = white & ~absorbed
        numbers = number & ~(after(number, old_number) & joined)
        planes[block * PLANES + ABSORBED] = absorbed
        starts[block] |= (
            walls[block]
            | punctuation  # ` ?[^\s\p{L}\p{N}]+`, unless the space starts it.
            | letter & ~after(letter | blank | prefix, old_letter | old_blank | old_prefix)  # [^\r\n\p{L}\p{N}]?\p{L}+
            | (number & ~tails if single_digits else numbers)  # \p{N}, or the first group of \p{N}{1,3}
            | loose & ~after(loose, old_blank | old_newline & ~old_absorbed)  # \s+
            | blank & after(newline, old_newline)  # The end of \s*[\r\n]+, unless a later newline undoes it.
        )
        _start_characters(text, block, blank & before_visible(planes, walls, block), starts)  # \s+(?!\S)
        _join_blank_lines(text, planes, walls, block, newline & after(blank, old_blank) & joined, starts)
        if not single_digits:
            _group_digits(text, planes, walls, block, numbers, starts)
        old_letter, old_number, old_other, old_space = letter, number, other, space
        old_blank, old_newline, old_absorbed, old_prefix = blank, newline, absorbed, prefix


@inline
def classes_of(planes: Bits, block: int) -> tuple[int, int, int, int]:
    """Letters, numbers, whitespace and everything else."""
    letter, number, white = plane(planes, block, LETTER), plane(planes, block, NUMBER), plane(planes, block, WHITESPACE)
    return letter, number, white, ~(letter | number | white)


@inline
def before_visible(planes: Bits, walls: Bits, block: int) -> int:
    """The bytes that something other than whitespace follows."""
    here = plane(planes, block, WHITESPACE) | walls[block]
    return before(~here, ~(plane(planes, block + 1, WHITESPACE) | walls[block + 1]))


@inline
def _start_characters(text: Bytes, block: int, last_bytes: int, starts: Bits) -> None:
    """Starts a word at each character that ends with one of `last_bytes`."""
    tails = last_bytes & continuations(text, block * BLOCK)
    starts[block] |= last_bytes & ~tails
    while tails:
        set_bit(starts, character_start(text, block * BLOCK + lowest_bit(tails)))
        tails = clear_lowest(tails)


@inline
def _join_blank_lines(text: Bytes, planes: Bits, walls: Bits, block: int, line_ends: int, starts: Bits) -> None:
    """Blanks after a newline start a word, unless another newline follows them: `\\s*[\\r\\n]+` takes the last one."""
    while line_ends:
        first = block * BLOCK + lowest_bit(line_ends) - 1
        while not has_bit(walls, first) and in_class(planes, first - 1, WHITESPACE):
            if is_newline(load8(text, first - 1)):
                if not in_class(planes, first - 1, ABSORBED):
                    clear_bit(starts, first)
                break
            first -= 1
        line_ends = clear_lowest(line_ends)


@inline
def _group_digits(text: Bytes, planes: Bits, walls: Bits, block: int, numbers: int, starts: Bits) -> None:
    """Starts a word at every third character of each number."""
    # Three bytes on, a long number still goes on, or has left this block.
    numbers &= ~shift_right(~plane(planes, block, NUMBER), 3)
    while numbers:
        position, digits = block * BLOCK + lowest_bit(numbers), 0
        while True:
            position += character_width(load8(text, position))
            digits += 1
            if has_bit(walls, position) or not in_class(planes, position, NUMBER):
                break
            if digits == 3:
                set_bit(starts, position)
                digits = 0
        numbers = clear_lowest(numbers)


@inline
def is_newline(byte: int) -> bool:
    return (byte == LINE_FEED) | (byte == CARRIAGE_RETURN)


@kernel
def _end_contractions(text: Bytes, size: int, walls: Bits, any_case: bool, starts: Bits) -> None:
    """Mends `starts` for `'s|'t|'re|'ve|'m|'ll|'d`.

    Contractions are the patterns' first choice, so one that begins where a word starts is that whole word.
    """
    for base in range(0, size, BLOCK):
        apostrophes = bytes_equal(text, base, APOSTROPHE) & starts[base >> 6] & low_bits(size - base)
        while apostrophes:
            position = base + lowest_bit(apostrophes)
            length = contraction_length(text, walls, position, any_case)
            if length:
                clear_bit(starts, position + 1)
                set_bit(starts, position + length)
            apostrophes = clear_lowest(apostrophes)


@subroutine
def contraction_length(text: Bytes, walls: Bits, apostrophe: int, any_case: bool) -> int:
    """The bytes in the 's, 't, 'm, 'd, 're, 've or 'll that starts at `apostrophe`; else 0."""
    if has_bit(walls, apostrophe + 1):
        return 0
    first, second = load8(text, apostrophe + 1), load8(text, apostrophe + 2)
    if any_case:
        if first == _LONG_S_LEAD and second == _LONG_S_TAIL:
            return 3
        first, second = first | _LOWER_CASE_BIT, second | _LOWER_CASE_BIT
    if first in (_S, _T, _M, _D):
        return 2
    two_letters = (first in (_R, _V) and second == _E) or (first == _L and second == _L)
    return 3 if two_letters and not has_bit(walls, apostrophe + 2) else 0
