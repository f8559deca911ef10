"""Turns the added tokens, the normalizer and the pre-tokenizer of a tokenizer.json into compiled steps.

A step that has no exact compiled form runs in the library, between the others.
"""

from functools import partial
from typing import Any

from tokenmill import progress
from tokenmill.spec import library, patterns
from tokenmill.spec import steps as given
from tokenmill.spec.spec import Spec
from tokenmill.spec.spelling import AS_IS, BYTE_LEVEL, with_marker
from tokenmill.spec.steps import SPACE, ByteLevel, Metaspace, Other, Regex, Replace, Split, Step, chain, flatten
from tokenmill.split import unicode
from tokenmill.split.added import AddedTokens
from tokenmill.split.classes import SplitAtClasses
from tokenmill.split.fallback import LibraryPreTokenizer, LibrarySteps
from tokenmill.split.normalize import LOCAL_NORMALIZERS, LocalNormalizer
from tokenmill.split.regex import syntax
from tokenmill.split.regex.steps import ReplaceMatches, split_step
from tokenmill.split.regex.syntax import UnsupportedPatternError
from tokenmill.split.rewrite import BARE_FIRST_WORD, BARE_WORDS, EVERY_WORD, NO_WORD, Rewrite
from tokenmill.split.sections import CompiledStep, Normalizer
from tokenmill.split.spell import Speller, in_compact_text
from tokenmill.split.strip import Strip

_PREFIXED = {"always": BARE_WORDS, "first": BARE_FIRST_WORD, "never": NO_WORD}
_MARK_SPACES = Replace(" ", SPACE)
_BLIND_TO_MARKERS = ("Digits", "Punctuation")  # These treat a space and the marker alike.
_KEEP_FIRST_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")


class Compiler:
    """Makes `steps`. `components` is the library's form of `spec`; if it `is_live`, it has a part written in Python."""

    def __init__(self, spec: Spec, components: Any, *, parse_special: bool, is_live: bool) -> None:
        self.steps: list[CompiledStep] = []
        self.normalizers: list[Normalizer] = []  # Those of `steps` that are.
        self.spelling = AS_IS  # Of the text after the steps so far.
        self.token_spellings: set[bytes] = set()
        self.is_compiled = True
        added = partial(self._added_tokens, spec, components.normalizer, parse_special)
        normalizers, splitters = flatten(spec.normalizer), flatten(spec.pre_tokenizer)
        self.steps += filter(None, [added(normalized=False)])
        together = _needs_offsets([Other("Python")] if is_live else normalizers, splitters)
        if is_live:  # `spec` lacks the parts in Python, so a pre-tokenizer that it has is the library's own.
            together = len(splitters) if together else 0
            pre_tokenizer = None if splitters and not together else components.pre_tokenizer
            name = "a component written in Python"
            self._use_library(LibrarySteps(name, components.normalizer, pre_tokenizer, added(normalized=True)))
        elif together:
            head = Spec(pre_tokenizer=chain("pretokenizers", *splitters[:together])).in_library().pre_tokenizer
            name = "the steps up to a Metaspace with prepend_scheme 'first'"
            self._use_library(LibrarySteps(name, components.normalizer, head, added(normalized=True)))
        else:
            if normalizers[-1:] == [_MARK_SPACES] and all(map(_works_on_marked_text, splitters)):
                normalizers[-1], self.spelling = Replace(SPACE, " "), with_marker(SPACE)  # Spaces stand for markers.
            elif normalizers[-1:] == [Other("ByteLevel")] and not any(token.normalized for token in spec.added_tokens):
                normalizers, self.spelling = normalizers[:-1], BYTE_LEVEL
            self.normalizers = list(map(self._normalizer, normalizers))
            self.steps += [*self.normalizers, *filter(None, [added(normalized=True)])]
        for splitter in splitters[together:]:
            self._add_splitter(splitter)

    def _added_tokens(self, spec: Spec, normalizer: Any, parse: bool, *, normalized: bool) -> AddedTokens | None:
        """The step for the tokens that are cut out of the raw text, or else of the normalized text."""
        is_marked, tokens = self.spelling != AS_IS, []
        user_defined = set(spec.sentencepiece.user_defined if spec.sentencepiece else ())
        for token in spec.added_tokens:
            if (token.normalized or token.content in user_defined) == normalized:
                content = normalizer.normalize_str(token.content) if token.normalized and normalizer else token.content
                if content:
                    tokens.append(((content.replace(SPACE, " ") if is_marked else content).encode(), token))
        self.token_spellings |= {spelling for spelling, _ in tokens}
        return AddedTokens(tokens, parse_special=parse, space_is_marker=is_marked) if tokens else None

    def _normalizer(self, step: Step) -> Normalizer:
        name = f"the normalizer {step.name}"
        match step:
            case given.Strip(left, right):
                return Strip(left=left, right=right)
            case given.Prepend(text):
                return Rewrite(prefix=text.encode(), on=EVERY_WORD)
            case Replace(str(text), content) if text:
                return Rewrite(pattern=text.encode(), content=content.encode())
            case Replace(pattern, content):
                try:
                    return ReplaceMatches(_tree_of(pattern), content)
                except UnsupportedPatternError as unsupported:
                    name = _named_by_pattern(step, unsupported)
            case _ if step.name in LOCAL_NORMALIZERS and (local := LocalNormalizer(step)).is_supported:
                return local
        self._note_library(name)
        return LibrarySteps(name, Spec(normalizer=step).in_library().normalizer)

    def _add_splitter(self, step: Step) -> None:
        match step:
            case ByteLevel(add_prefix_space=prefix, use_regex=use_regex):
                self._spell_out()
                if prefix:
                    self.steps.append(Rewrite(prefix=b" ", on=BARE_WORDS))
                if use_regex:
                    self._add_splitter(Split(Regex(patterns.GPT2)))
                self.spelling = BYTE_LEVEL
            case Metaspace(marker, scheme, splits):
                if self.spelling != with_marker(marker):
                    self._spell_out()
                self.steps.append(Rewrite(pattern=marker.encode(), content=b" ", prefix=b" ", on=_PREFIXED[scheme]))
                self.spelling = with_marker(marker)
                if splits:
                    self.steps.append(SplitAtClasses([(unicode.only(" "), "MergedWithNext")]))
            case Other("CharDelimiterSplit", {"delimiter": delimiter}):
                self._add_splitter(Split(delimiter, "Removed"))
            case Other("FixedLength", {"length": length}) if length:
                self._add_splitter(Split(Regex(f"(?m:.){{1,{length}}}")))
            case Split(pattern, behavior, invert):
                try:
                    tree = syntax.map_sets(_tree_of(pattern), self._compact)
                    if invert or tree != syntax.Chars(()):  # Gemma splits at spaces when none is left.
                        self.steps.append(split_step(tree, behavior, invert, bytewise=self.spelling == BYTE_LEVEL))
                except UnsupportedPatternError as unsupported:
                    self._add_in_library(step, _named_by_pattern(step, unsupported))
            case _ if rules := _class_rules(step):
                rules = [(self._compact(ranges), behavior) for ranges, behavior in rules]
                self.steps.append(SplitAtClasses(rules, bytewise=self.spelling == BYTE_LEVEL))
            case _:
                self._add_in_library(step, step.name)

    def _compact(self, ranges: unicode.Ranges) -> unicode.Ranges:
        return in_compact_text(self.spelling, ranges)

    def _spell_out(self) -> None:
        if self.spelling != AS_IS:
            self.steps.append(Speller(self.spelling).words)
            self.spelling = AS_IS

    def _add_in_library(self, step: Step, name: str) -> None:
        self._spell_out()
        self._use_library(LibraryPreTokenizer(name, Spec(pre_tokenizer=step).in_library().pre_tokenizer))

    def _use_library(self, step: LibrarySteps | LibraryPreTokenizer) -> None:
        self._note_library(step.name)
        self.steps.append(step)

    def _note_library(self, name: str) -> None:
        self.is_compiled = False
        progress.note(f"no compiled form of {name}: the tokenizers library does that part, which is far slower")


def _named_by_pattern(step: Split | Replace, unsupported: UnsupportedPatternError) -> str:
    text = step.pattern.text if isinstance(step.pattern, Regex) else step.pattern
    return f"the {step.name} at {library.quoted(text)}, which has {unsupported}"


def _tree_of(pattern: str | Regex) -> syntax.Node:
    return syntax.parse(pattern.text) if isinstance(pattern, Regex) else syntax.literal(pattern)


def _needs_offsets(normalizers: list[Step], splitters: list[Step]) -> int:
    """How many of `splitters` must run in the library together with the normalizers; mostly none.

    Metaspace's `first` asks whether a word began the original text, which earlier steps may have shortened or split.
    """
    keeps_first = all(step.name in _KEEP_FIRST_CHARACTER or step == _MARK_SPACES for step in normalizers)
    asking = (
        place + 1
        for place, step in enumerate(splitters)
        if isinstance(step, Metaspace) and step.prepend_scheme == "first" and (place or not keeps_first)
    )
    return max(asking, default=0)


def _works_on_marked_text(splitter: Step) -> bool:
    match splitter:
        case Metaspace(replacement):
            return replacement == SPACE
        case Other("CharDelimiterSplit", {"delimiter": " "}) | Split(" ", invert=False):
            return True
    return splitter.name in _BLIND_TO_MARKERS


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
    return []
