r"""The mask scanner for the patterns of o200k and Tekken, which part words by case. See `masks` for the terms.

Their words of letters are `prefix? upper* lower+ contraction?`, or failing that `prefix? upper+ lower* contraction?`.
Letters without case, and marks, count as both upper and lower. Marks count as punctuation too.
"""

from dataclasses import replace

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, clear_lowest, low_bits, lowest_bit, shift_right
from tokenmill.split.classes import Classifier, Planes, in_class, plane
from tokenmill.split.regex.masks import (
    APOSTROPHE,
    LETTER,
    NUMBER,
    SPACE,
    WHITESPACE,
    classes_of,
    contraction_length,
    newlines,
    start_groups,
    start_whitespace,
)
from tokenmill.split.sections import Words
from tokenmill.text.bits import after, continuations, has_bit, runs_from, set_bit
from tokenmill.types import Bits, Bytes

_UPPER, _LOWER, _MARK = range(WHITESPACE + 1, WHITESPACE + 4)  # Planes. LETTER has only the letters without case.
_SLASH = ord("/")


def split_cased(classifier: Classifier, most_digits: int, contractions: bool, words: Words) -> Words:
    """The classes are letters without case, numbers, whitespace, upper case, lower case and marks."""
    starts, planes = words.starts.copy(), classifier.planes(words.sections)
    _scan_cased(words.sections.text, planes, words.starts, most_digits, contractions, starts)
    return replace(words, starts=starts)


@kernel
def _scan_cased(text: Bytes, planes: Planes, walls: Bits, most_digits: int, contractions: bool, starts: Bits) -> None:
    """Adds the pattern's words to `starts`.

    text     . a B C d 中 E ' s f
    suffix   0 0 0 0 0 0  0 1 1 0
    lowered  0 1 0 0 1 1  0 0 0 0     Where `lower+` has begun, so that upper case ends the word.
    starts   1 0 1 0 0 0  1 0 0 1     ".a", "BCd中", "E's", "f"
    """
    old_letter = old_prefix = old_lowered = old_caseless = spilled = 0
    old_symbols, old_white = (0, 0, 0, 0), (0, 0, 0)
    for block in range(len(walls) - 1):
        base, joined = block * BLOCK, ~walls[block]
        caseless, _, _, other = classes_of(planes, block)
        upper, lower, mark = plane(planes, block, _UPPER), plane(planes, block, _LOWER), plane(planes, block, _MARK)
        symbols = _symbols(text, base, other & ~(upper | lower | mark), mark, joined, old_symbols)
        symbol, space, _, absorbed = symbols
        caseless |= mark & ~symbol
        letter, suffix = upper | lower | caseless, 0
        if contractions:
            suffix, spilled = _suffixes(text, walls, base, after(letter, old_letter) & joined, spilled)
            letter, upper, lower = letter & ~suffix, upper & ~suffix, lower & ~suffix
        punctuation = symbol & ~suffix & ~(after(symbol | space, old_symbols[0] | old_symbols[1]) & joined)
        prefix = punctuation | runs_from(after(punctuation, old_prefix), continuations(text, base))  # All its bytes.
        white = start_whitespace(text, planes, walls, block, absorbed, old_white, starts)
        prefix |= white[0]
        lowered = lower | runs_from(after(lower, old_lowered), caseless & joined)
        starts[block] |= (
            punctuation  # ` ?[^\s\p{L}\p{N}]+`, unless the space starts it.
            | letter & ~after(letter | prefix, old_letter | old_prefix)  # The first word in a run of letters.
            | upper & after(lowered, old_lowered)  # The later ones.
        )
        _start_last_capitals(planes, walls, base, upper & after(caseless, old_caseless), starts)
        start_groups(text, planes, walls, block, NUMBER, most_digits, starts)  # \p{N}{1,3}
        old_letter, old_prefix, old_lowered, old_caseless = letter, prefix, lowered, caseless
        old_symbols, old_white = symbols, white


@inline
def _symbols(
    text: Bytes, base: int, other: int, mark: int, joined: int, old: tuple[int, int, int, int]
) -> tuple[int, int, int, int]:
    r"""For ` ?[^\s\p{L}\p{N}]+[\r\n/]*`: its symbols, the spaces, the symbols that are no prefix, and its `[\r\n/]*`.

    A mark after one symbol is a letter with a prefix. After two, or after a space and one, it is one more symbol: the
    run is `sure`. It may then absorb a newline and slashes, which decides what is a first symbol after those. Each bit
    depends only on earlier ones, so repeating the arithmetic settles them all, and without marks once is enough.
    """
    old_symbol, old_space, old_sure, old_absorbed = old
    space, newline = bytes_equal(text, base, SPACE), newlines(text, base)
    absorbable, leads = (newline | bytes_equal(text, base, _SLASH)) & joined, ~continuations(text, base)
    sure = 0
    while True:
        absorbed = runs_from(newline & after(other | sure, old_symbol) | after(0, old_absorbed), absorbable)
        free, assumed = other & ~absorbed, sure
        seeds = free & leads & after(free | space, old_symbol | old_space) | after(0, old_sure)
        sure = runs_from(seeds, (free | mark) & joined)
        if not (sure ^ assumed) & mark:
            return free | sure, space, sure, absorbed


@inline
def _suffixes(text: Bytes, walls: Bits, base: int, after_letter: int, suffix: int) -> tuple[int, int]:
    """The bytes of the contractions that end words, in this block and in the next. `suffix` came from the last."""
    apostrophes, spilled = bytes_equal(text, base, APOSTROPHE) & after_letter, 0
    while apostrophes:
        bit = lowest_bit(apostrophes)
        if not (after(suffix, 0) >> bit) & 1:  # A word takes only one.
            taken = low_bits(contraction_length(text, walls, base + bit, True))
            suffix |= taken << bit
            spilled = shift_right(shift_right(taken, 1), BLOCK - 1 - bit)
        apostrophes = clear_lowest(apostrophes)
    return suffix, spilled


@inline
def _start_last_capitals(planes: Planes, walls: Bits, base: int, capitals: int, starts: Bits) -> None:
    """`capitals` follow a letter without case. If no letter follows their run, `lower+` backtracks to that one.

    So "中ABc" is one word, but "中AB" is two.
    """
    while capitals:
        first = end = base + lowest_bit(capitals)
        while in_class(planes, end, _UPPER) and not has_bit(walls, end):
            end += 1
        goes_on = in_class(planes, end, _LOWER) or in_class(planes, end, LETTER) or in_class(planes, end, _MARK)
        if has_bit(walls, end) or not goes_on:
            set_bit(starts, first)
        capitals = clear_lowest(capitals)
