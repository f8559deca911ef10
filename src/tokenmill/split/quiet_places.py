"""Quiet places: those at which most steps forget all text that came before, such as one space between two letters."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import islice

WHITESPACE = " \t\r\n"
MARKS = '",.:;+-/、。\uff0c\uff01\uff1f'

# Unless a literal touches it, one whitespace character between two others is a quiet place.
_LONE_WHITESPACE = re.compile(rb"(?<=[!-~\x80-\xbf])(?:[ \t\n]|\r\n)(?=[!-~\xc2-\xf4])")
# So is a mark after a letter or a digit, which serves for Chinese, Japanese, minified text, numbers and base64.
_PUNCTUATION = re.compile(
    rb"(?<=[A-Za-z0-9\x80-\xbf])(?:%b)(?=[!-~\xc2-\xf4])" % "|".join(map(re.escape, MARKS)).encode()
)
# So is a run of whitespace that a trial sees whole, which serves for aligned tables and lists with blank lines.
_SHORT_RUN = re.compile(rb"(?<=[!-~\x80-\xbf])[ \t\r\n]{2,48}(?=[!-~\xc2-\xf4])")
KINDS = (_LONE_WHITESPACE, _PUNCTUATION, _SHORT_RUN)

_SOLID_CATEGORIES = ("L", "N", "P", "Sm", "Sc", "So")
_VANISHING_SYMBOLS = "\u2581\ufffd"  # Normalizers make spaces of these, or remove them.
_WIDEST_CHARACTER = 4
_MOST_LOOKED_AT = 1 << 12


def quiet_places(
    literals: Collection[bytes], text: bytearray, kind: re.Pattern[bytes], start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """The begin and end of each place of one of the KINDS. `literals` are the strings that some step looks for.

    It searches a copy: while a search lives, as under Dask's profiler, the array that it searches cannot grow.
    """
    origin = max(start - _WIDEST_CHARACTER, 0)
    for match in islice(kind.finditer(text[origin:stop], start - origin), _MOST_LOOKED_AT):
        begin, end = origin + match.start(), origin + match.end()
        left = text[max(begin - _WIDEST_CHARACTER, 0) : begin].decode(errors="ignore")[-1:]
        right = text[end : end + _WIDEST_CHARACTER].decode(errors="ignore")[:1]
        if (
            _is_solid(left)
            and _is_solid(right)
            and (kind is not _PUNCTUATION or left.isalpha() or left.isascii())
            and not any(_touches(literal, text, begin, end) for literal in literals)
        ):
            yield begin, end


def _is_solid(character: str) -> bool:
    """Whether it is sure to be neither whitespace nor removed."""
    if not character or character in _VANISHING_SYMBOLS:
        return False
    return character.isascii() or unicodedata.category(character).startswith(_SOLID_CATEGORIES)


def _touches(literal: bytes, text: bytearray, begin: int, end: int) -> bool:
    """Whether `literal` overlaps the place or ends just before it.

    The second matters too: whether `aa` is found at the end of `aaa…a` depends on where that run began.
    """
    return len(literal) > 1 and text.find(literal, max(begin - len(literal), 0), end + len(literal) - 1) >= 0
