"""Parses a pattern of Oniguruma, the regex engine of `tokenizers`, into a tree.

The parser only finds where a character class ends. What it holds is asked of the library, so that categories, scripts,
nested and intersected classes and case folding all mean exactly what they mean there.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from tokenmill.errors import TokenmillError
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.unicode import Ranges
from tokenmill.text.strings import CODE_POINTS


class UnsupportedPatternError(Exception):
    """The pattern has something, named in the message, that only the library can match."""


@dataclass(frozen=True)
class Chars:
    """Any one character of a set."""

    ranges: Ranges


@dataclass(frozen=True)
class Series:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    """The first option that lets the rest of the pattern match."""

    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None
    lazy: bool = False


@dataclass(frozen=True)
class Atomic:
    """`(?>body)`: once the body has matched, it is not tried another way. `a++` is `(?>a+)`."""

    body: "Node"


@dataclass(frozen=True)
class Ahead:
    body: "Node"
    negated: bool = False


@dataclass(frozen=True)
class Behind:
    """Looks back at one character."""

    body: Chars
    negated: bool = False


Node = Chars | Series | Choice | Repeat | Atomic | Ahead | Behind

ANY = Chars(((0, CODE_POINTS),))

_NEWLINE = Chars(unicode.only("\n"))
_NOT_NEWLINE = Chars(((0, ord("\n")), (ord("\n") + 1, CODE_POINTS)))
_START, _END = Behind(ANY, negated=True), Ahead(ANY, negated=True)
_ANCHORS: dict[str, Node] = {
    "^": Choice((_START, Series((Behind(_NEWLINE), Ahead(ANY))))),  # No line starts after a last newline.
    "$": Ahead(_NOT_NEWLINE, negated=True),
    r"\A": _START,
    r"\z": _END,
    r"\Z": Ahead(Series((Repeat(_NEWLINE, 0, 1), _END))),
}
_SHORTHANDS = {
    r"\b": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    r"\B": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
    r"\R": r"(?>\r\n|[\n-\r\x{85}\x{2028}\x{2029}])",
}
_CONTROLS = dict(zip("tnrfvae", "\t\n\r\f\v\a\x1b", strict=True))
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_DEEPEST = 50  # Groups inside groups.


def parse(pattern: str) -> Node:
    """The tree of a pattern that the library accepts. `a|bc?` gives Choice(a, Series(b, Repeat(c, 0, 1)))."""
    parser = _Parser(pattern)
    tree = parser.choice(frozenset())
    if parser.position < len(pattern):
        raise UnsupportedPatternError("an unmatched )")
    return tree


def parse_literal(text: str) -> Node:
    return _make_series([Chars(unicode.only(character)) for character in text])


def map_sets(node: Node, change: Callable[[Ranges], Ranges]) -> Node:
    """The same tree with `change` applied to each set of characters."""
    match node:
        case Chars(ranges):
            return Chars(change(ranges))
        case Series(members) | Choice(members):
            return type(node)(tuple(map_sets(member, change) for member in members))
        case Behind(body, negated):
            return Behind(Chars(change(body.ranges)), negated)
    return replace(node, body=map_sets(node.body, change))


def find_min_length(node: Node) -> int:
    """No match has fewer characters."""
    match node:
        case Series(parts):
            return sum(map(find_min_length, parts))
        case Choice(options):
            return min(map(find_min_length, options))
        case Repeat(body, least):
            return least * find_min_length(body)
        case Atomic(body):
            return find_min_length(body)
    return int(isinstance(node, Chars))


def _make_series(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Series(tuple(parts))


class _Parser:
    """Recursive descent. `flags` holds `i` where case is ignored, and `m` where a dot takes newlines too."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self.position = pattern, 0
        self._depth = 0
        self._folded = ""  # The literals so far, in this alternative, whose case is ignored.

    def choice(self, flags: frozenset[str]) -> Node:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise UnsupportedPatternError("groups nested too deeply")
        options = [self._series(flags)]
        while self._take(r"\|"):
            self._folded = ""
            options.append(self._series(flags))
        self._depth -= 1
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _take(self, expected: str) -> re.Match[str] | None:
        found = re.compile(expected, re.DOTALL).match(self._pattern, self.position)
        self.position = found.end() if found else self.position
        return found

    def _series(self, flags: frozenset[str]) -> Node:
        parts = []
        while not self._take(r"(?=[|)])|\Z"):
            if switch := self._take(r"\(\?([im]*)-?([im]*)\)"):  # `a(?i)b|c` is `a(?i:b|c)`.
                parts.append(self.choice(flags.union(switch[1]).difference(switch[2])))
            else:
                parts.append(self._repeats(self._atom(flags)))
        return _make_series(parts)

    def _repeats(self, node: Node) -> Node:
        """Oniguruma reads `a{1,3}+` as `(?:a{1,3})+`, and `a{2}?` as `(?:a{2})?`."""
        while True:
            if sign := self._take(r"([?*+])([?+]?)"):
                node = _make_repeat(node, *_COUNTS[sign[1]], lazy=sign[2] == "?")
                node = Atomic(node) if sign[2] == "+" else node
            elif count := self._take(r"\{([0-9]+)\}"):
                node = _make_repeat(node, int(count[1]), int(count[1]), lazy=False)
            elif span := self._take(r"\{(?!,\})([0-9]*),([0-9]*)\}(\??)"):
                node = _make_repeat(node, int(span[1] or 0), int(span[2]) if span[2] else None, lazy=bool(span[3]))
            else:
                return node

    def _atom(self, flags: frozenset[str]) -> Node:
        if self._take(r"\("):
            return self._group(flags)
        if self._take(r"\."):
            return ANY if "m" in flags else _NOT_NEWLINE
        if anchor := self._take(r"[$^]|\\[AzZbBR]"):
            return _ANCHORS.get(anchor[0]) or parse(_SHORTHANDS[anchor[0]])
        if named := self._take(r"\\[wWdDsShH]|\\[pP]\{[^}]*\}"):
            return _make_class(named[0], flags)
        if self._take(r"(?=\[)"):
            return _make_class(self._brackets(), flags)
        character = self._character()
        if "i" not in flags:
            return Chars(unicode.only(character))
        self._folded += character.casefold()
        for letter, fold in _find_long_folds().items():
            if fold in self._folded:
                raise UnsupportedPatternError(f"{fold!r} under (?i), where it may fold to the one letter {letter}")
        return Chars(unicode.any_case(character))

    def _group(self, flags: frozenset[str]) -> Node:
        kind = ""
        if switch := self._take(r"\?([im]*)-?([im]*):"):
            flags = flags.union(switch[1]).difference(switch[2])
        elif opening := self._take(r"\?(>|<?[=!]|<\w+>)"):
            kind = opening[1]
        elif unknown := self._take(r"[?*].?"):
            raise UnsupportedPatternError(f"a group that opens with `({unknown[0]}`")
        body = self.choice(flags)
        self._take(r"\)")
        if kind in ("<=", "<!"):
            if not isinstance(body, Chars):
                raise UnsupportedPatternError("a lookbehind at more than one character")
            return Behind(body, negated=kind == "<!")
        if kind in ("=", "!"):
            return Ahead(body, negated=kind == "!")
        return Atomic(body) if kind == ">" else body

    def _brackets(self) -> str:
        """The text of a bracketed class. A `]` that comes first in one is a member."""
        begin, depth = self.position, 0
        while token := self._take(r"\[\^?\]?|\\?."):
            if token[0] in (r"\c", r"\C", r"\M"):
                raise UnsupportedPatternError(f"the escape `{token[0]}`")
            depth += token[0].startswith("[") - (token[0] == "]")
            if not depth:
                break
        return self._pattern[begin : self.position]

    def _character(self) -> str:
        if code := self._take(
            r"\\x\{(10[0-9A-Fa-f]{4}|0*[0-9A-Fa-f]{1,5})\}|\\x([0-7][0-9A-Fa-f])|\\u([0-9A-Fa-f]{4})"
        ):
            return chr(int(code[1] or code[2] or code[3], 16))
        if control := self._take(r"\\([tnrfvae])"):
            return _CONTROLS[control[1]]
        if plain := self._take(r"\\[^0-9A-Za-z]|[^\\]"):
            return plain[0][-1]
        raise UnsupportedPatternError(f"the escape `{self._pattern[self.position : self.position + 2]}`")


def _make_repeat(body: Node, least: int, most: int | None, *, lazy: bool) -> Node:
    """Refuses the repeats that Oniguruma gives meanings of its own."""
    if most is not None and least > most:
        raise UnsupportedPatternError("a repeat whose bounds are reversed")
    if most not in (0, 1) and not find_min_length(body):
        raise UnsupportedPatternError("a repeat of what may be empty")
    if isinstance(body, Repeat) and (lazy or body.lazy):
        raise UnsupportedPatternError("a lazy repeat joined to another repeat")
    return Repeat(body, least, most, lazy)


def _make_class(source: str, flags: frozenset[str]) -> Chars:
    try:
        ranges = unicode.matching(f"(?i:{source})" if "i" in flags else source)
    except TokenmillError as error:
        raise UnsupportedPatternError(f"the class `{source}`") from error
    may_fold = "i" in flags and source.startswith("[") and not source.startswith("[^")
    if may_fold and unicode.contains(ranges, list(map(ord, _find_long_folds()))).any():
        raise UnsupportedPatternError("a class with a letter that folds to several, as ß does to ss")
    return Chars(ranges)


@cache
def _find_long_folds() -> dict[str, str]:
    """The characters whose case folds to several, all of which lie in these blocks."""
    codes = (*range(0xDF, 0x588), *range(0x1E96, 0x2000), *range(0xFB00, 0xFB18))
    return {character: fold for character in map(chr, codes) if len(fold := character.casefold()) > 1}
