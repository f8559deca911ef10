"""What the mask scanners share: whitespace, groups of digits and contractions.

A scanner finds the words of one family of patterns by arithmetic on the class masks of 64 bytes at a time. It splits
each word of its input on its own: `boundaries` are those words' starts, and nothing looks across one. What is too rare
or too far-reaching for masks is put right one place at a time. `boundaries` and `starts` have a mask for each block,
and `old_x` is `x` of the block before.
"""

from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    bytes_equal,
    clear_lowest,
    load8,
    low_bits,
    lowest_bit,
    rarely,
    shift_right,
)
from tokenmill.jit.kernels import inline, subroutine
from tokenmill.pretokenize.classes import Planes, get_plane, is_in_class
from tokenmill.text.bits import after, before, clear_bit, has_bit, mask_continuations, set_bit
from tokenmill.text.strings import character_start, character_width
from tokenmill.types import Bits, Bytes

ABSORBED, LETTER, NUMBER, WHITESPACE = range(4)  # Planes. The first has what punctuation takes after it.
SPACE, LINE_FEED, CARRIAGE_RETURN, APOSTROPHE = b" \n\r'"

_S, _T, _M, _D, _R, _V, _L, _E = b"stmdrvle"
_LONG_S_LEAD, _LONG_S_TAIL = "ſ".encode()  # The one character outside ASCII that folds to a letter of a contraction.
_LOWER_CASE_BIT = 0x20


@inline
def get_classes(planes: Planes, block: int) -> tuple[int, int, int, int]:
    """Letters, numbers, whitespace and everything else."""
    letter, number, white = (
        get_plane(planes, block, LETTER),
        get_plane(planes, block, NUMBER),
        get_plane(planes, block, WHITESPACE),
    )
    return letter, number, white, ~(letter | number | white)


@inline
def mask_newlines(text: Bytes, base: int) -> int:
    return bytes_equal(text, base, LINE_FEED) | bytes_equal(text, base, CARRIAGE_RETURN)


@inline
def mask_before_visible(planes: Planes, boundaries: Bits, block: int) -> int:
    """The bytes that something other than whitespace follows."""
    here = get_plane(planes, block, WHITESPACE) | boundaries[block]
    return before(~here, ~(get_plane(planes, block + 1, WHITESPACE) | boundaries[block + 1]))


@inline
def start_characters(text: Bytes, block: int, last_bytes: int, starts: Bits) -> None:
    """Starts a word at each character that ends with one of `last_bytes`."""
    tails = last_bytes & mask_continuations(text, block * BLOCK)
    starts[block] |= last_bytes & ~tails
    while rarely(tails):
        set_bit(starts, character_start(text, block * BLOCK + lowest_bit(tails)))
        tails = clear_lowest(tails)


@inline
def start_whitespace(
    text: Bytes, planes: Planes, boundaries: Bits, block: int, absorbed: int, old: tuple[int, int, int], starts: Bits
) -> tuple[int, int, int]:
    r"""Starts the words of `\s*[\r\n]+|\s+(?!\S)|\s+` in the whitespace that no punctuation has `absorbed`.

    Returns the block's blanks, newlines and loose whitespace, which are `old` for the next. With N for a newline:

    text    a _ N _ N _ _ b
    starts  . 1 0 0 0 1 1 .     " N N", " ", " b"
    """
    old_blank, old_newline, old_loose = old
    white = get_plane(planes, block, WHITESPACE)
    newline = mask_newlines(text, block * BLOCK) & white
    blank, loose = white & ~newline, white & ~absorbed
    planes.masks[ABSORBED * planes.blocks + block] = absorbed
    starts[block] |= (
        loose & ~after(loose, old_loose)  # \s+
        | blank & after(newline, old_newline)  # The end of \s*[\r\n]+, unless a later newline undoes it.
    )
    start_characters(text, block, blank & mask_before_visible(planes, boundaries, block), starts)  # \s+(?!\S)
    _join_blank_lines(text, planes, boundaries, block, newline & after(blank, old_blank) & ~boundaries[block], starts)
    return blank, newline, loose


@inline
def _join_blank_lines(text: Bytes, planes: Planes, boundaries: Bits, block: int, line_ends: int, starts: Bits) -> None:
    r"""Blanks after a newline start a word, unless another newline follows them: `\s*[\r\n]+` takes the last one."""
    while rarely(line_ends):
        first = block * BLOCK + lowest_bit(line_ends) - 1
        while not has_bit(boundaries, first) and is_in_class(planes, first - 1, WHITESPACE):
            if load8(text, first - 1) in (LINE_FEED, CARRIAGE_RETURN):
                if not is_in_class(planes, first - 1, ABSORBED):
                    clear_bit(starts, first)
                break
            first -= 1
        line_ends = clear_lowest(line_ends)


@inline
def start_groups(
    text: Bytes, planes: Planes, boundaries: Bits, block: int, number: int, most: int, starts: Bits
) -> None:
    r"""Starts the words of `\p{N}{1,most}`, with the class `number` for the digits. `most` is below 64."""
    digits = get_plane(planes, block, number)
    if most == 1:
        starts[block] |= digits & ~mask_continuations(text, block * BLOCK)
        return
    firsts = digits & ~(after(digits, get_plane(planes, block - 1, number) if block else 0) & ~boundaries[block])
    starts[block] |= firsts
    firsts = _start_narrow_groups(text, block, digits & ~boundaries[block], firsts, most, starts)
    while firsts:
        position, count = block * BLOCK + lowest_bit(firsts), 0
        while True:
            position += character_width(load8(text, position))
            count += 1
            if has_bit(boundaries, position) or not is_in_class(planes, position, number):
                break
            if count == most:
                set_bit(starts, position)
                count = 0
        firsts = clear_lowest(firsts)


@inline
def _start_narrow_groups(text: Bytes, block: int, joined: int, firsts: int, most: int, starts: Bits) -> int:
    """Steps through all of a block's numbers at once, `most` bytes at a time. Returns the groups that it leaves undone.

    Those may reach into the next block. If some digit here is wider than a byte, it leaves them all.

        text    1 2 3 4 5 6 7 _ 8 9
        long    1 1 1 1 0 0 0 0 0 0     Three more digits follow.
        firsts  1 0 0 0 0 0 0 0 1 0     Of these the long one goes on, to bits 3 and 6.
    """
    if not firsts or (joined | firsts) & bytes_between(text, block * BLOCK, 0x80, 0xFF):
        return firsts
    long, undone = -1, 0
    for step in range(1, most + 1):
        long &= ~shift_right(~joined, step)  # Whatever lies past the block counts as a digit.
    firsts &= long
    while firsts:
        undone |= firsts & ~low_bits(BLOCK - most)
        starts[block] |= firsts << most
        firsts = firsts << most & long
    return undone


@subroutine
def measure_contraction(text: Bytes, boundaries: Bits, apostrophe: int, any_case: bool) -> int:
    """The bytes in the 's, 't, 'm, 'd, 're, 've or 'll that starts at `apostrophe`; else 0."""
    if has_bit(boundaries, apostrophe + 1):
        return 0
    first, second = load8(text, apostrophe + 1), load8(text, apostrophe + 2)
    if any_case:
        if first == _LONG_S_LEAD and second == _LONG_S_TAIL:
            return 3
        first, second = first | _LOWER_CASE_BIT, second | _LOWER_CASE_BIT
    if first in (_S, _T, _M, _D):
        return 2
    two_letters = (first in (_R, _V) and second == _E) or (first == _L and second == _L)
    return 3 if two_letters and not has_bit(boundaries, apostrophe + 2) else 0
