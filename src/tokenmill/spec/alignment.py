"""Follows each character through a normalizer, as `tokenizers` 0.x does and 1.0 does not.

The installed library still makes the text. Only where each of its characters came from is worked out here, by the rules
of 0.x. So even the offsets that 0.x gives oddly, as after a removed first character, are the same.
"""

import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from tokenmill.spec.steps import BYTE_CHARACTERS, Other, Prepend, Regex, Replace, Step, Strip

Span = tuple[int, int]
# For each new character: 1 if it is inserted, 0 if it replaces an old one, and -n if n more are removed after that.
Changes = Iterable[int]
Normalize = Callable[[Step, str], str]

WHITE_SPACE = "".join(filter(str.isspace, map(chr, (*range(0x1C), *range(0x20, 0x3001)))))  # As Rust has it.

_WHOLE_GRAPHEME_BYTES = 6  # Precompiled looks up a shorter grapheme as a whole.
_EXTENDERS = frozenset("\u200c\u200d\u0e33\u0eb3\uff9e\uff9f").union(map(chr, range(0x1F3FB, 0x1F400)))  # And marks.


@dataclass
class Aligned:
    """Stands in for the `NormalizedString` of 0.x. `spans` has each character's place in the original text."""

    normalized: str
    spans: list[Span]

    @classmethod
    def of(cls, text: str) -> "Aligned":
        return cls(text, [(at, at + 1) for at in range(len(text))])

    def __getitem__(self, part: slice) -> "Aligned":
        return Aligned(self.normalized[part], self.spans[part])

    def prepend(self, prefix: str) -> "Aligned":
        return Aligned(prefix + self.normalized, self.spans[:1] * len(prefix) + self.spans) if self.spans else self

    def map(self, image_of: Callable[[str], str]) -> "Aligned":
        """Each character becomes any number of others, which share its span."""
        images = list(map(image_of, self.normalized))
        return Aligned("".join(images), [span for span, image in zip(self.spans, images, strict=True) for _ in image])

    def to_byte_level(self) -> "Aligned":
        return self.map(lambda character: "".join(BYTE_CHARACTERS[byte] for byte in character.encode()))

    def transform(self, text: str, changes: Changes) -> "Aligned":
        """An inserted character gets the span of the last old one that was passed."""
        spans, passed, start = [], 0, self.spans[0][0]
        for change in changes:
            spans.append(self.spans[passed] if change < 1 else self.spans[passed - 1] if passed else (start, start))
            passed += 1 - change
        return Aligned(text, spans)


def apply_normalizer(step: Step, string: Aligned, normalize: Normalize, find: Callable[..., list[Span]]) -> Aligned:
    """`normalize` runs a step in the library, and `find` gives the matches of a pattern."""
    text = string.normalized
    if not text:
        return string
    match step:
        case Prepend(prefix):
            return string.prepend(prefix)
        case Strip(left, right):
            first = len(text) - len(text.lstrip(WHITE_SPACE)) if left else 0
            return string[first : len(text.rstrip(WHITE_SPACE)) if right else None]
        case Replace(str() | Regex() as pattern, content):
            return _replace(string, find(pattern, text), content)
        case Other("ByteLevel"):
            return string.to_byte_level()
        case Other("NFC" | "NFD" | "NFKC" | "NFKD"):
            normal = normalize(step, text)
            decompose = cache(partial(normalize, Other("NFKD" if "K" in step.name else "NFD")))
            return string if normal == text else string.transform(normal, _trace_parts(text, normal, decompose))
        case Other("Precompiled"):
            return string.transform(normalize(step, text), _trace_graphemes(text, cache(partial(normalize, step))))
        case Other("BertNormalizer", options) if options["lowercase"] or options["strip_accents"]:
            # Between its two passes over single characters, it decomposes the text.
            first_pass = replace(step, options=options | {"lowercase": False, "strip_accents": False})
            string = apply_normalizer(first_pass, string, normalize, find)
            if options["strip_accents"] is not False:
                string = apply_normalizer(Other("NFD"), string, normalize, find)
            step = replace(step, options=options | {"clean_text": False, "handle_chinese_chars": False})
    return string.map(cache(partial(normalize, step)))


def _replace(string: Aligned, matches: list[Span], content: str) -> Aligned:
    """A replacement gets the span of the last character that it replaces."""
    parts, spans, done = [], [], 0
    for start, stop in matches:
        parts += [string.normalized[done:start], content]
        spans += string.spans[done:start] + [string.spans[stop - 1] if stop else (string.spans[0][0],) * 2] * len(
            content
        )
        done = stop
    return Aligned("".join(parts) + string.normalized[done:], spans + string.spans[done:])


def _trace_parts(text: str, normal: str, decompose: Callable[[str], str]) -> Changes:
    """The first part of a decomposed character replaces it, and the others are inserted. Composing adds these up.

    Under NFC, the parts of "é" give 0 + 1 - 1 = 0, and those of "e" and a separate accent give 0 + 0 - 1 = -1.
    Marks may change their order, but equal ones never do.
    """
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for character in text:
        for at, part in enumerate(decompose(character)):
            waiting[part].append(int(at > 0))
    return [1 + sum(waiting[part].popleft() - 1 for part in decompose(character)) for character in normal]


def _trace_graphemes(text: str, image_of: Callable[[str], str]) -> Changes:
    changes: list[int] = []
    for grapheme in _iter_graphemes(text):
        is_short = len(grapheme.encode()) < _WHOLE_GRAPHEME_BYTES
        is_whole = is_short and image_of(grapheme) != "".join(map(image_of, grapheme))
        for old in [grapheme] if is_whole else grapheme:
            new = len(image_of(old))
            changes += [0] * min(len(old), new) + [1] * (new - len(old))
            if changes and new < len(old):
                changes[-1] -= len(old) - new
    return changes


def _iter_graphemes(text: str) -> Iterator[str]:
    """Hangul letters and flags are not joined, since any two of them are too long to be looked up."""
    start = 0
    for at in range(1, len(text)):
        before, character = text[at - 1], text[at]
        extends = character in _EXTENDERS or unicodedata.category(character).startswith("M")
        is_control = before not in _EXTENDERS and unicodedata.category(before) in ("Cc", "Cf", "Zl", "Zp")
        if (is_control or not extends) and before + character != "\r\n":
            yield text[start:at]
            start = at
    yield text[start:]
