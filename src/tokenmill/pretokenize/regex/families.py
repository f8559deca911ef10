"""Finds the mask scanner for a pattern, if it belongs to a family that has one.

A family is a template, in which a capital letter stands for any set of characters and `{1,63}` for any such count. A
pattern's tree must fit the template's, and its sets must then lie to one another as the scanner assumes. So Qwen 3.5,
which counts marks as letters and takes digits singly, gets Llama 3's scanner with other classes.
"""

import string
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.classes import Classifier
from tokenmill.pretokenize.regex.scanners import (
    split_cased,
    split_deepseek,
    split_gpt2,
    split_groups,
    split_llama3,
    split_spaced,
)
from tokenmill.pretokenize.regex.syntax import Ahead, Atomic, Chars, Choice, Node, Repeat, Series, parse
from tokenmill.pretokenize.sections import CUT_PUNCTUATION, CompiledStep
from tokenmill.pretokenize.unicode import Ranges

_Set = NDArray[np.bool_]  # Over the intervales of a `unicode.partition`.

_MOST_DIGITS = 63
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CASE = "C"  # In a template: those contractions in any case, however they are written.
_CASES = {"'": "'", "s": "sSſ"} | {letter: letter + letter.upper() for letter in "tremvld"}
_ANY_CASE_MATCHES = {
    "".join(letters) for word in _CONTRACTIONS.split("|") for letters in product(*map(_CASES.__getitem__, word))
}
# Scanners and safe cuts know these characters by value, and take them for what they usually are.
_KNOWN = {
    "upper": string.ascii_uppercase,
    "lower": string.ascii_lowercase + "ſ",
    "punctuation": string.punctuation + CUT_PUNCTUATION,
    "newline": "\r\n",
    "slash": "/",
    "ascii": "".join(map(chr, range(0x80))),
}


class Scanner(NamedTuple):
    split: CompiledStep  # Isolates the matches.
    matches_all: bool  # No text lies between them.


def find_scanner(tree: Node) -> Scanner | None:
    tree = _drop_redundant_possessives(tree)
    for template, make, matches_all in _FAMILIES:
        for variant in _parse_template(template):
            fit = _TemplateMatch()
            if fit.fits(variant, tree) and (split := make(_Sets(fit.ranges), fit.most_digits)):
                return Scanner(split, matches_all)
    return None


@cache
def _parse_template(template: str) -> set[Node]:
    return {parse(template), parse(template.replace("W*R+", "W*R"))}  # Either backtracks to the last newline.


class _TemplateMatch:
    """What the capitals and the count of a template stand for in one pattern."""

    def __init__(self) -> None:
        self.ranges: dict[str, Ranges] = {}
        self.most_digits = 1

    def fits(self, template: Node, node: Node) -> bool:
        match template, node:
            case Chars(((code, _),)), _ if chr(code) == _ANY_CASE:
                return _list_matches(node) == _ANY_CASE_MATCHES
            case Chars(((code, _),)), Chars(ranges) if chr(code).isupper():
                return self.ranges.setdefault(chr(code), ranges) == ranges
            case Repeat(body, 1, most), Chars() if most == _MOST_DIGITS:
                return self.fits(body, node)
            case Repeat(body, 1, most), Repeat(other, 1, int(count), False) if most == _MOST_DIGITS >= count:
                self.most_digits = count
                return self.fits(body, other)
            case Repeat(body, least, most), Repeat(other, other_least, other_most, False):
                return (least, most) == (other_least, other_most) and self.fits(body, other)
            case Ahead(body, True), Ahead(other, True):
                return self.fits(body, other)
            case (Series(members), Series(others)) | (Choice(members), Choice(others)):
                return len(members) == len(others) and all(map(self.fits, members, others))
        return template == node


def _list_matches(node: Node) -> set[str] | None:
    """All that a node matches, if that is no more than the contractions."""
    found = None
    if isinstance(node, Chars) and sum(stop - first for first, stop in node.ranges) <= len(_ANY_CASE_MATCHES):
        found = {chr(code) for pair in node.ranges for code in range(*pair)}
    elif isinstance(node, Series | Choice):
        found = {""} if isinstance(node, Series) else set()
        for member in node.parts if isinstance(node, Series) else node.options:
            if (more := _list_matches(member)) is None or len(found) > len(_ANY_CASE_MATCHES):
                return None
            found = {head + tail for head in found for tail in more} if isinstance(node, Series) else found | more
    return found


def _drop_redundant_possessives(tree: Node) -> Node:
    """In a whole alternative, `a++b*` is `a+b*`, as nothing after can fail; `a?+b+` is `a?b+` if no `a` is a `b`."""
    match tree:
        case Choice(options):
            return Choice(tuple(map(_drop_redundant_possessives, options)))
        case Atomic(Repeat(Chars()) as repeat):
            return repeat
        case Series(parts):
            rest: tuple[Node, ...] = ()
            for part in reversed(parts):
                is_idle = isinstance(part, Atomic) and _never_backtracks(part.body, rest)
                rest = (part.body if isinstance(part, Atomic) and is_idle else part, *rest)
            return Series(rest)
    return tree


def _never_backtracks(repeat: Node, rest: tuple[Node, ...]) -> bool:
    match repeat, rest:
        case Repeat(Chars(taken), lazy=False), (Repeat(Chars(needed), 1), *_):
            return not unicode.partition([taken, needed])[1].all(axis=0).any()
    return all(isinstance(part, Repeat) and part.least == 0 for part in rest)


class _Sets(dict[str, _Set]):
    """A fit's sets by their capitals, and the _KNOWN ones by name, in a form to compute with."""

    def __init__(self, ranges: dict[str, Ranges]) -> None:
        known = {name: unicode.only(characters) for name, characters in _KNOWN.items()}
        ranges = ranges | known | {"white": unicode.matching(r"\s"), "surrogate": ((0xD800, 0xE000),)}
        firsts, members = unicode.partition(list(ranges.values()))
        real = ~members[-1]
        self._firsts = firsts[real]  # Surrogates are in no text, so they may as well join the interval before.
        super().__init__(zip(ranges, members[:, real], strict=True))

    def classifier(self, *classes: _Set) -> Classifier:
        return Classifier(*(unicode.join_intervals(self._firsts, members) for members in classes))

    def are_usual(self, letter: _Set, number: _Set, other: _Set) -> bool:
        """Whether these and whitespace share nothing, and hold the _KNOWN characters that their names suggest."""
        return (
            _is_same(self["W"], self["white"])
            and _is_same(self["V"], ~self["white"])
            and _is_same(self.get("R", self["newline"]), self["newline"])
            and np.sum([letter, number, other, self["white"]], axis=0).max() == 1
            and _is_subset(self["upper"] | self["lower"], letter)
            and _is_subset(self["punctuation"], other)
        )


def _is_same(one: _Set, other: _Set) -> bool:
    return np.array_equal(one, other)


def _is_subset(part: _Set, whole: _Set) -> bool:
    return bool(whole[part].all())


def _build_gpt2(sets: _Sets, _: int) -> CompiledStep | None:
    letter, number, white, other = map(sets.__getitem__, "LNWO")
    if not (sets.are_usual(letter, number, other) and _is_same(other, ~(letter | number | white))):
        return None
    return partial(split_gpt2, sets.classifier(letter, number, white))


def _build_llama3(sets: _Sets, most_digits: int) -> CompiledStep | None:
    """A prefix that is itself a letter changes nothing."""
    prefix, letter, number, white, other = map(sets.__getitem__, "PLNWO")
    is_whole = _is_same(other, ~(letter | number | white)) and _is_same(prefix | letter, ~(number | sets["newline"]))
    if not (sets.are_usual(letter, number, other) and is_whole):
        return None
    return partial(split_llama3, sets.classifier(letter, number, white), most_digits)


def _build_cased(sets: _Sets, most_digits: int, *, contractions: bool) -> CompiledStep | None:
    prefix, upper, lower, number, white, symbol = map(sets.__getitem__, "PULNWO")
    letter, mark = upper | lower, upper & lower & symbol
    if not (
        sets.are_usual(letter, number, symbol & ~mark)
        and _is_same(symbol, ~(letter | number | white) | mark)
        and _is_same(prefix, symbol | white & ~sets["newline"])
        and _is_same(sets["T"], sets["newline"] | sets["slash"])
        and _is_subset(sets["upper"], ~lower)
        and _is_subset(sets["lower"], ~upper)
    ):
        return None
    classifier = sets.classifier(upper & lower & ~mark, number, white, upper & ~lower, lower & ~upper, mark)
    return partial(split_cased, classifier, most_digits, contractions)


def _build_deepseek(sets: _Sets, _: int) -> CompiledStep | None:
    prefix, letter, white, symbol = map(sets.__getitem__, "PLWO")
    if not (
        sets.are_usual(letter, ~(letter | white | symbol), symbol)
        and _is_same(prefix | letter, ~(symbol | sets["newline"]))
        and _is_same(sets["A"], symbol & sets["ascii"])
        and _is_same(sets["B"], letter & sets["ascii"])
    ):
        return None
    return partial(split_deepseek, sets.classifier(letter, symbol, white))


def _build_groups(sets: _Sets, most_digits: int) -> CompiledStep | None:
    if not _is_subset(sets["N"], ~(sets["white"] | sets["punctuation"])):
        return None
    return partial(split_groups, sets.classifier(sets["N"]), most_digits)


def _build_spaced(sets: _Sets, _: int) -> CompiledStep | None:
    return partial(split_spaced, sets.classifier(sets["O"])) if _is_subset(sets["O"], ~sets["white"]) else None


_FAMILIES: tuple[tuple[str, Callable[[_Sets, int], CompiledStep | None], bool], ...] = (
    (_CONTRACTIONS + "| ?L+| ?N+| ?O+|W+(?!V)|W+", _build_gpt2, True),
    ("C|P?L+|N{1,63}| ?O+R*|W*R+|W+(?!V)|W+", _build_llama3, True),
    ("P?U*L+C?|P?U+L*C?|N{1,63}| ?O+T*|W*R+|W+(?!V)|W+", partial(_build_cased, contractions=True), True),
    ("P?U*L+|P?U+L*|N{1,63}| ?O+T*|W*R+|W+(?!V)|W+", partial(_build_cased, contractions=False), True),
    ("AB+|P?L+| ?O+R*|W*R+|W+(?!V)|W+", _build_deepseek, False),
    ("N{1,63}", _build_groups, False),
    (" ?O+", _build_spaced, False),
)
