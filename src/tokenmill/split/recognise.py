"""Turns the normalizer and pre-tokenizer of a tokenizer.json into compiled steps, where there are exact ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tokenmill.spec import patterns
from tokenmill.spec import steps as given
from tokenmill.spec.spec import Spec
from tokenmill.spec.spelling import AS_IS, BYTE_LEVEL, Spelling, with_marker
from tokenmill.spec.steps import SPACE, ByteLevel, Metaspace, Other, Regex, Replace, Split, Step, flatten
from tokenmill.split import unicode
from tokenmill.split.classes import SplitAtClasses
from tokenmill.split.normalize import LOCAL_NORMALIZERS, LocalNormalizer
from tokenmill.split.regex.o200k import split_o200k
from tokenmill.split.regex.scanners import split_gpt2, split_llama3
from tokenmill.split.rewrite import BARE_FIRST_WORD, BARE_WORDS, EVERY_WORD, NO_WORD, Rewrite
from tokenmill.split.sections import Sections, Words
from tokenmill.split.strip import Strip

Normalizer = Callable[[Sections], Sections]
Splitter = Callable[[Words], Words]

_SCANNERS: dict[str, Splitter] = {
    patterns.GPT2: split_gpt2,
    patterns.LLAMA3: split_llama3,
    patterns.QWEN2: partial(split_llama3, single_digits=True),
    patterns.O200K: split_o200k,
}
_PREFIXED = {"always": BARE_WORDS, "first": BARE_FIRST_WORD, "never": NO_WORD}
_MARK_SPACES = Replace(" ", SPACE)
_BLIND_TO_MARKERS = ("Digits", "Punctuation")  # These treat a space and the marker alike.
_KEEP_FIRST_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")


class UnknownStep(Exception):
    """The pipeline has a step, named in the message, that only the library can run."""


@dataclass
class CompiledSteps:
    normalizers: list[Normalizer] = field(default_factory=list)
    splitters: list[Splitter] = field(default_factory=list)
    spelling: Spelling = AS_IS
    marks_early: bool = False  # Spaces stand for markers as soon as the normalizers are done.


def recognise(spec: Spec) -> CompiledSteps:
    normalizers, splitters = flatten(spec.normalizer), flatten(spec.pre_tokenizer)
    steps = CompiledSteps()
    if normalizers[-1:] == [_MARK_SPACES] and all(map(_works_on_marked_text, splitters)):
        unmark = Rewrite(pattern=SPACE.encode(), content=b" ")
        steps.normalizers = [*map(_normalizer, normalizers[:-1]), unmark.sections]
        steps.spelling, steps.marks_early = with_marker(SPACE), True
    else:
        steps.normalizers = list(map(_normalizer, normalizers))
    for place, splitter in enumerate(splitters):
        if steps.spelling == BYTE_LEVEL or not (steps.spelling == AS_IS or _works_on_marked_text(splitter)):
            raise UnknownStep(f"{splitter.name} after {splitters[place - 1].name}")
        # The library asks whether a word began the original text, which other steps may have shortened or split.
        moved = place or any(step.name not in _KEEP_FIRST_CHARACTER and step != _MARK_SPACES for step in normalizers)
        if moved and isinstance(splitter, Metaspace) and splitter.prepend_scheme == "first":
            raise UnknownStep("Metaspace with prepend_scheme 'first' after other steps")
        _add_splitter(steps, splitter)
    return steps


def _works_on_marked_text(splitter: Step) -> bool:
    if isinstance(splitter, Metaspace):
        return splitter.replacement == SPACE
    return splitter.name in _BLIND_TO_MARKERS or _delimiter_of(splitter) == " "


def _delimiter_of(splitter: Step) -> str | None:
    """The one character at which a step splits, if it is such a step."""
    match splitter:
        case Other("CharDelimiterSplit", {"delimiter": str(text)}) | Split(str(text), invert=False) if len(text) == 1:
            return text
    return None


def _normalizer(step: Step) -> Normalizer:
    if step.name in LOCAL_NORMALIZERS and (local := LocalNormalizer(step)).is_supported:
        return local
    match step:
        case given.Strip(left, right):
            return Strip(left=left, right=right)
        case given.Prepend(text):
            return Rewrite(prefix=text.encode(), on=EVERY_WORD).sections
        case Replace(str(pattern), content) if pattern:
            return Rewrite(pattern=pattern.encode(), content=content.encode()).sections
    raise UnknownStep("Replace with a regex" if isinstance(step, Replace) else step.name)


def _add_splitter(steps: CompiledSteps, step: Step) -> None:
    add = steps.splitters.append
    if isinstance(step, ByteLevel):
        if step.add_prefix_space:
            add(Rewrite(prefix=b" ", on=BARE_WORDS).words)
        if step.use_regex:
            add(split_gpt2)
        steps.spelling = BYTE_LEVEL
    elif isinstance(step, Metaspace) and step.replacement == SPACE:
        add(Rewrite(pattern=SPACE.encode(), content=b" ", prefix=b" ", on=_PREFIXED[step.prepend_scheme]).words)
        if step.split:
            add(SplitAtClasses([(_only(" "), "MergedWithNext")]))
        steps.spelling = with_marker(SPACE)
    elif delimiter := _delimiter_of(step):
        if steps.spelling == AS_IS:  # Marked text has no spaces left to split at.
            add(SplitAtClasses([(_only(delimiter), step.behavior if isinstance(step, Split) else "Removed")]))
    else:
        add(_scanner(step) if isinstance(step, Split) else SplitAtClasses(_class_rules(step)))


def _scanner(step: Split) -> Splitter:
    """The known patterns match all of any text, so keeping only their matches is the same as isolating them."""
    keeps_matches = step.behavior == "Isolated" or (step.behavior == "Removed" and step.invert)
    if not keeps_matches or not isinstance(step.pattern, Regex) or step.pattern.text not in _SCANNERS:
        raise UnknownStep("Split with this pattern")
    return _SCANNERS[step.pattern.text]


def _class_rules(step: Step) -> list[tuple[unicode.Ranges, str]]:
    match step:
        case Other("WhitespaceSplit"):
            return [(unicode.whitespace(), "Removed")]
        case Other("Whitespace"):
            return [(unicode.whitespace(), "Removed"), (unicode.word_characters(), "Contiguous")]
        case Other("BertPreTokenizer"):
            return [(unicode.whitespace(), "Removed"), (unicode.punctuation(), "Isolated")]
        case Other("Punctuation", {"behavior": behavior}):
            return [(unicode.punctuation(), behavior)]
        case Other("Digits", {"individual_digits": singly}):
            return [(unicode.numeric(), "Isolated" if singly else "Contiguous")]
    raise UnknownStep(step.name)


def _only(character: str) -> unicode.Ranges:
    return [[ord(character), ord(character) + 1]]
