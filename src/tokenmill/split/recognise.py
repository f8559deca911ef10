"""Turns the normalizer and pre-tokenizer of a tokenizer.json into compiled steps, where there are exact ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tokenmill.spec import patterns
from tokenmill.spec.spelling import AS_IS, BYTE_LEVEL, Spelling, with_marker
from tokenmill.split import unicode
from tokenmill.split.classes import SplitAtClasses
from tokenmill.split.normalize import LOCAL_NORMALIZERS, LocalNormalizer
from tokenmill.split.regex.o200k import split_o200k
from tokenmill.split.regex.scanners import split_gpt2, split_llama3
from tokenmill.split.rewrite import BARE_FIRST_WORD, BARE_WORDS, EVERY_WORD, NO_WORD, Rewrite
from tokenmill.split.sections import Sections, Words
from tokenmill.split.strip import Strip
from tokenmill.types import Json

Normalizer = Callable[[Sections], Sections]
Splitter = Callable[[Words], Words]

MARKER = "▁"

_SCANNERS: dict[str, Splitter] = {
    patterns.GPT2: split_gpt2,
    patterns.LLAMA3: split_llama3,
    patterns.QWEN2: partial(split_llama3, single_digits=True),
    patterns.O200K: split_o200k,
}
_PREFIXED = {"always": BARE_WORDS, "first": BARE_FIRST_WORD, "never": NO_WORD}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARKER}
_BLIND_TO_MARKERS = ("Digits", "Punctuation")  # These treat a space and the marker alike.
_KEEP_FIRST_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")


class UnknownStep(Exception):
    """The pipeline has a step, named in the message, that only the library can run."""


@dataclass
class Steps:
    normalizers: list[Normalizer] = field(default_factory=list)
    splitters: list[Splitter] = field(default_factory=list)
    spelling: Spelling = AS_IS
    marks_early: bool = False  # Spaces stand for markers as soon as the normalizers are done.


def recognise(spec: Json) -> Steps:
    normalizers, splitters = patterns.flatten(spec.get("normalizer")), patterns.flatten(spec.get("pre_tokenizer"))
    steps = Steps()
    if normalizers[-1:] == [_MARK_SPACES] and all(map(_works_on_marked_text, splitters)):
        steps.normalizers = [
            *map(_normalizer, normalizers[:-1]),
            Rewrite(pattern=MARKER.encode(), content=b" ").sections,
        ]
        steps.spelling, steps.marks_early = with_marker(MARKER), True
    else:
        steps.normalizers = list(map(_normalizer, normalizers))
    for place, splitter in enumerate(splitters):
        if steps.spelling == BYTE_LEVEL or not (steps.spelling == AS_IS or _works_on_marked_text(splitter)):
            raise UnknownStep(f"{splitter['type']} after {splitters[place - 1]['type']}")
        # The library asks whether a word began the original text, which other steps may have shortened or split.
        if splitter.get("prepend_scheme") == "first" and (
            place or any(step["type"] not in _KEEP_FIRST_CHARACTER and step != _MARK_SPACES for step in normalizers)
        ):
            raise UnknownStep("Metaspace with prepend_scheme 'first' after other steps")
        _add_splitter(steps, splitter)
    return steps


def _works_on_marked_text(splitter: Json) -> bool:
    if splitter["type"] == "Metaspace":
        return bool(splitter["replacement"] == MARKER)
    return splitter["type"] in _BLIND_TO_MARKERS or _delimiter_of(splitter) == " "


def _delimiter_of(splitter: Json) -> str | None:
    """The one character at which a step splits, if it is such a step."""
    if splitter["type"] == "CharDelimiterSplit":
        return str(splitter["delimiter"])
    if splitter["type"] == "Split" and not splitter["invert"] and len(splitter["pattern"].get("String", "")) == 1:
        return str(splitter["pattern"]["String"])
    return None


def _normalizer(step: Json) -> Normalizer:
    kind = step["type"]
    if kind in LOCAL_NORMALIZERS and (local := LocalNormalizer(step)).is_supported:
        return local
    if kind == "Strip":
        return Strip(left=step["strip_left"], right=step["strip_right"])
    if kind == "Prepend":
        return Rewrite(prefix=step["prepend"].encode(), on=EVERY_WORD).sections
    if kind == "Replace" and step["pattern"].get("String"):
        return Rewrite(pattern=step["pattern"]["String"].encode(), content=step["content"].encode()).sections
    raise UnknownStep("Replace with a regex" if kind == "Replace" else kind)


def _add_splitter(steps: Steps, step: Json) -> None:
    kind, add = step["type"], steps.splitters.append
    if kind == "ByteLevel":
        if step["add_prefix_space"]:
            add(Rewrite(prefix=b" ", on=BARE_WORDS).words)
        if step.get("use_regex", True):
            add(split_gpt2)
        steps.spelling = BYTE_LEVEL
    elif kind == "Metaspace" and step["replacement"] == MARKER:
        add(Rewrite(pattern=MARKER.encode(), content=b" ", prefix=b" ", on=_PREFIXED[step["prepend_scheme"]]).words)
        if step.get("split", True):
            add(SplitAtClasses([(_only(" "), "MergedWithNext")]))
        steps.spelling = with_marker(MARKER)
    elif delimiter := _delimiter_of(step):
        if steps.spelling == AS_IS:  # Marked text has no spaces left to split at.
            add(SplitAtClasses([(_only(delimiter), step.get("behavior", "Removed"))]))
    elif kind == "Split":
        add(_scanner(step))
    else:
        add(SplitAtClasses(_class_rules(step)))


def _scanner(step: Json) -> Splitter:
    """The known patterns match all of any text, so keeping only their matches is the same as isolating them."""
    keeps_matches = step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"])
    if not keeps_matches or step["pattern"].get("Regex") not in _SCANNERS:
        raise UnknownStep("Split with this pattern")
    return _SCANNERS[step["pattern"]["Regex"]]


def _class_rules(step: Json) -> list[tuple[unicode.Ranges, str]]:
    match step["type"]:
        case "WhitespaceSplit":
            return [(unicode.whitespace(), "Removed")]
        case "Whitespace":
            return [(unicode.whitespace(), "Removed"), (unicode.word_characters(), "Contiguous")]
        case "BertPreTokenizer":
            return [(unicode.whitespace(), "Removed"), (unicode.punctuation(), "Isolated")]
        case "Punctuation":
            return [(unicode.punctuation(), step["behavior"])]
        case "Digits":
            return [(unicode.numeric(), "Isolated" if step["individual_digits"] else "Contiguous")]
    raise UnknownStep(step["type"])


def _only(character: str) -> unicode.Ranges:
    return [[ord(character), ord(character) + 1]]
