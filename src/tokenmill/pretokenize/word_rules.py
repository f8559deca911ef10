"""The rules of `--split auto`, for training on a pipeline that never splits.

A word is letters of one script, or punctuation with the newlines and tabs after it, either with the space before it;
or one digit; or a run of whitespace.
"""

from dataclasses import replace
from functools import cache

from tokenmill.jit.intrinsics import BLOCK, bytes_between, bytes_equal, clear_lowest, load8, lowest_bit
from tokenmill.jit.kernels import kernel, uses
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.classes import Classifier, Planes, is_in_class
from tokenmill.pretokenize.regex.masks import CARRIAGE_RETURN, LETTER, LINE_FEED, SPACE, get_classes
from tokenmill.pretokenize.sections import Words
from tokenmill.pretokenize.unicode import NO_SCRIPT
from tokenmill.text.bits import after, before, extend_runs, has_bit, mask_continuations, mask_multibyte_leads, set_bit
from tokenmill.text.strings import read_character
from tokenmill.types import Bits, Bytes

MAX_TOKEN_LENGTH = 16

_TAB = ord("\t")
_ASCII = 0x80


@cache
def _build_classifier() -> Classifier:
    return Classifier(unicode.matching(r"[\p{L}\p{M}]"), unicode.matching(r"\p{N}"), unicode.matching(r"\s"))


@uses(Classifier)
def split_by_word_rules(words: Words) -> Words:
    text, starts, planes = words.sections.text, words.starts.copy(), _build_classifier().planes(words.sections)
    _scan(text, planes, words.starts, starts)
    _split_scripts(text, words.sections.size, planes, words.starts, unicode.scripts(), starts)
    return replace(words, starts=starts)


@kernel
def _scan(text: Bytes, planes: Planes, boundaries: Bits, starts: Bits) -> None:
    """Adds to `starts` the words of all rules but that of scripts. The arrays and masks are as in `regex.masks`."""
    old_letter = old_other = old_space = old_absorbed = old_loose = 0
    for block in range(len(boundaries) - 1):
        base = block * BLOCK
        letter, number, white, other = get_classes(planes, block)
        next_letter, _, _, next_other = get_classes(planes, block + 1)
        space = bytes_equal(text, base, SPACE)
        layout = bytes_between(text, base, _TAB, LINE_FEED) | bytes_equal(text, base, CARRIAGE_RETURN)
        absorbed = extend_runs(after(other, old_other | old_absorbed), layout & ~boundaries[block])
        loose = white & ~absorbed
        starts[block] |= (
            letter & ~after(letter | space, old_letter | old_space)  # Letters, unless a space took them.
            | other & ~after(other | space, old_other | old_space)  # Punctuation, likewise.
            | number & ~mask_continuations(text, base)  # Each digit.
            | loose & ~after(loose, old_loose)  # Whitespace that no punctuation absorbed.
            | space & before((letter | other) & ~boundaries[block], (next_letter | next_other) & ~boundaries[block + 1])
        )
        old_letter, old_other, old_space, old_absorbed, old_loose = letter, other, space, absorbed, loose


@kernel
def _split_scripts(text: Bytes, size: int, planes: Planes, boundaries: Bits, scripts: Bytes, starts: Bits) -> None:
    """Adds to `starts` each place between letters of two `scripts` [CODE_POINTS].

    ASCII letters are all Latin, so a script can change only beside another character. Marks inherit theirs.
    """
    script, script_end = NO_SCRIPT, 0
    for base in range(0, size, BLOCK):
        leads = mask_multibyte_leads(text, base, size) & get_classes(planes, base >> 6)[0]
        while leads:
            position = base + lowest_bit(leads)
            code, width = read_character(text, position)
            if position == 0 or has_bit(boundaries, position) or not is_in_class(planes, position - 1, LETTER):
                script = NO_SCRIPT
            elif position != script_end:
                script = scripts[load8(text, position - 1)]
            if scripts[code] != NO_SCRIPT:
                if script != NO_SCRIPT and script != scripts[code]:
                    set_bit(starts, position)
                script = scripts[code]
            script_end = position + width
            following = load8(text, script_end)
            if following < _ASCII and script != NO_SCRIPT and scripts[following] not in (NO_SCRIPT, script):
                set_bit(starts, script_end)
            leads = clear_lowest(leads)
