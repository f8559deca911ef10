r"""The mask scanner for patterns that are fixed words and then runs of classes, as CLIP's `'s|'t|\p{L}+|\p{N}`."""

import re

import numpy as np

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, clear_lowest, low_bits, lowest_bit
from tokenmill.split import unicode
from tokenmill.split.classes import SplitAtClasses
from tokenmill.split.quiet_places import MARKS, WHITESPACE
from tokenmill.split.regex.syntax import Chars, Choice, Node, Repeat, Series
from tokenmill.split.sections import CompiledStep, Words
from tokenmill.text.bits import clear_bit, has_bit, set_bit
from tokenmill.text.hashing import same_bytes
from tokenmill.text.strings import Strings
from tokenmill.types import Bits, Bytes, Int64s

_FIXED_WORD = re.compile(f"(?:(?![{re.escape(MARKS)}])[!-~])+")  # Visible ASCII that spans no quiet place.


def find_run_scanner(tree: Node, *, removes_rest: bool) -> CompiledStep | None:
    """A step that isolates the matches, if the pattern has this shape and its classes share no character."""
    fixed: list[str] = []
    rules = []
    for option in tree.options if isinstance(tree, Choice) else [tree]:
        match option:
            case Chars(ranges):
                rules.append((ranges, "Isolated"))
            case Repeat(Chars(ranges), 1, None, False):
                rules.append((ranges, "Contiguous"))
            case Series(parts) if not rules and _FIXED_WORD.fullmatch(word := "".join(map(_character_of, parts))):
                fixed.append(word)
            case _:
                return None
    firsts, members = unicode.partition([ranges for ranges, _ in rules])
    classes_each = members.sum(axis=0)
    rest = unicode.stretches_of(firsts, classes_each == 0)
    if classes_each.max() > 1 or unicode.holds(rest, list(map(ord, "".join(fixed)))).any():
        return None
    if any(_runs_into_quiet_place(word[-1], ranges) for word in fixed for ranges, _ in rules):
        return None
    by_class = SplitAtClasses(rules + [(rest, "Removed")] * removes_rest)
    return _WithFixedWords(by_class, fixed) if fixed else by_class


def _runs_into_quiet_place(last: str, ranges: unicode.Ranges) -> bool:
    r"""Whether one class holds both the `last` character of a fixed word and a quiet place that can follow it.

    That place would not forget: under `ab|\S+`, the comma starts a word in `abab…ab,` but not in `xabab…ab,`.
    """
    held = unicode.holds(ranges, list(map(ord, last + WHITESPACE + MARKS * last.isalnum())))
    return bool(held[0] and held[1:].any())


def _character_of(node: Node) -> str:
    """A space, which no fixed word has, unless the node is one character."""
    match node:
        case Chars(((first, stop),)) if stop == first + 1:
            return chr(first)
    return " "


class _WithFixedWords:
    def __init__(self, by_class: CompiledStep, fixed: list[str]) -> None:
        self._by_class, self._fixed = by_class, Strings.of(fixed)
        self._first_bytes = np.array(sorted({ord(word[0]) for word in fixed}), np.uint8)

    def __call__(self, words: Words) -> Words:
        split, sections, fixed = self._by_class(words), words.sections, self._fixed
        _take_fixed(
            sections.text, sections.size, words.starts, fixed.text, fixed.offsets, self._first_bytes, split.starts
        )
        return split


@kernel
def _take_fixed(
    text: Bytes, size: int, walls: Bits, fixed: Bytes, offsets: Int64s, first_bytes: Bytes, starts: Bits
) -> None:
    """Mends `starts` for the `fixed` words at `offsets` [n + 1]: one that begins where a word starts is that word.

    The runs after it need no mending, as a run that is begun midway still ends where it did.
    """
    for base in range(0, size, BLOCK):
        candidates = 0
        for byte in first_bytes:
            candidates |= bytes_equal(text, base, byte)
        candidates &= low_bits(size - base)
        while candidates:
            position = base + lowest_bit(candidates)
            if has_bit(starts, position):
                end = position + _fixed_length(text, position, size, walls, fixed, offsets)
                for inner in range(position + 1, end):
                    clear_bit(starts, inner)
                set_bit(starts, end)
            candidates = clear_lowest(candidates)


@inline
def _fixed_length(text: Bytes, position: int, size: int, walls: Bits, fixed: Bytes, offsets: Int64s) -> int:
    """Of the first fixed word that stands at `position`, within one word of `walls`; else 0."""
    for word in range(len(offsets) - 1):
        length: int = offsets[word + 1] - offsets[word]
        if position + length <= size and same_bytes(text, position, fixed, offsets[word], length):
            inner = position + 1
            while inner < position + length and not has_bit(walls, inner):
                inner += 1
            if inner == position + length:
                return length
    return 0
