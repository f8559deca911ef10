"""The one splitter that serves training and encoding.

It turns the added tokens, the normalizer and the pre-tokenizer of a tokenizer.json into compiled steps. A step that has
no exact compiled form runs in the library, between the others.
"""

from functools import partial
from typing import Any

from tokenmill import progress
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.added import AddedTokens
from tokenmill.pretokenize.classes import SplitAtClasses
from tokenmill.pretokenize.fallback import LibraryPreTokenizer, LibrarySteps
from tokenmill.pretokenize.normalize import LOCAL_NORMALIZERS, LocalNormalizer, Strip
from tokenmill.pretokenize.regex import syntax
from tokenmill.pretokenize.regex.steps import ReplaceMatches, build_split_step
from tokenmill.pretokenize.regex.syntax import UnsupportedPatternError
from tokenmill.pretokenize.rewrite import (
    BARE_FIRST_WORD,
    BARE_WORDS,
    EVERY_WORD,
    NO_WORD,
    ByteMapper,
    Rewrite,
    to_compact_class,
)
from tokenmill.pretokenize.sections import CompiledStep, Normalizer, Sections, UnboundedStep, Words
from tokenmill.pretokenize.word_rules import split_by_word_rules
from tokenmill.spec import library
from tokenmill.spec import steps as given
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import (
    AS_IS,
    BYTE_LEVEL,
    GPT2,
    SPACE,
    ByteLevel,
    Metaspace,
    Other,
    Regex,
    Replace,
    Split,
    Step,
    chain,
    flatten,
    map_space_to,
)
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

_PREFIXED = {"always": BARE_WORDS, "first": BARE_FIRST_WORD, "never": NO_WORD}
_MARK_SPACES = Replace(" ", SPACE)
_BLIND_TO_MARKERS = ("Digits", "Punctuation")  # These treat a space and the marker alike.
_KEEP_FIRST_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")

_PROBE = "one two three"


def never_splits(components: Any) -> bool:
    """Whether the library's normalizer and pre-tokenizer leave a sentence as one word."""
    return len(library.split_words(components, _PROBE)) == 1


class Pipeline:
    """Added tokens, normalizer and pre-tokenizer of a tokenizer.json, as a list of `steps`. Thread-safe.

    `live` is a library tokenizer whose components, written in Python, stand in for those of `spec`. With `word_rules`,
    words are split further by the rules of `--split auto`.
    """

    def __init__(self, spec: Spec, *, parse_special: bool, word_rules: bool = False, live: Any = None) -> None:
        components = live or spec.text_steps().in_library()
        compiled = _StepCompiler(spec, components, parse_special=parse_special, is_live=live is not None)
        self.steps, self.normalizers, self.byte_map = compiled.steps, compiled.normalizers, compiled.byte_map
        self.is_compiled = compiled.is_compiled  # No step runs in the library.
        self.splits = not never_splits(components)
        has_unbounded_step = any(isinstance(step, UnboundedStep) for step in self.steps)
        if word_rules:
            first = library.split_words(components, _PROBE)[0]
            if has_unbounded_step and self.byte_map == AS_IS and SPACE in first and " " not in first:
                self.refine(Rewrite(pattern=SPACE.encode(), content=b" "))  # The rules look for spaces.
                self.byte_map = map_space_to(SPACE)
            self.refine(split_by_word_rules)
        replaces = [step for step in flatten(spec.normalizer) if isinstance(step, Replace)]
        # The strings that some step looks for.
        self.literals = compiled.token_texts | {
            step.pattern.encode() for step in replaces if isinstance(step.pattern, str) and step.pattern
        }
        # A Replace may undo a cut candidate for the steps after it: without commas, "1,234,567" is one run of digits.
        undoes_cut_candidates = any(not {step.pattern, step.content} <= {" ", SPACE} for step in replaces)
        # Then a cut candidate alone does not make a cut safe.
        self.has_unbounded_context = has_unbounded_step or undoes_cut_candidates
        self.byte_mapper = ByteMapper(self.byte_map)

    @property
    def uses(self) -> list[Any]:
        """For `find_kernels`."""
        return [self.steps, Words, Strings, ByteMapper]

    def refine(self, step: CompiledStep) -> None:
        """Adds a last step."""
        self.steps.append(step)

    def split(self, batch: Batch, as_text: Int64s | None = None) -> Words:
        """No added token that is cut out of raw text is found across a byte at one of the places `as_text`."""
        words, steps = Words.whole(Sections.of(batch)), self.steps
        if as_text is not None and steps and isinstance(steps[0], AddedTokens):
            text = batch.documents.text
            kept, text[as_text] = text[as_text], 0
            words, steps = steps[0](words), steps[1:]
            text[as_text] = kept
        for step in steps:
            words = step(words)
        return words

    def map_bytes(self, words: Strings) -> Strings:
        """Words that `split` found, after the byte map: as the library and a vocabulary have them."""
        return self.byte_mapper.strings(words)


class _StepCompiler:
    """Makes `steps`. `components` is the library's form of `spec`; if it `is_live`, it has a part written in Python."""

    def __init__(self, spec: Spec, components: Any, *, parse_special: bool, is_live: bool) -> None:
        self.steps: list[CompiledStep] = []
        self.normalizers: list[Normalizer] = []  # Those of `steps` that are.
        self.byte_map = AS_IS  # Of the text after the steps so far.
        self.token_texts: set[bytes] = set()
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
                normalizers[-1], self.byte_map = Replace(SPACE, " "), map_space_to(SPACE)  # Spaces stand for markers.
            elif normalizers[-1:] == [Other("ByteLevel")] and not any(token.normalized for token in spec.added_tokens):
                normalizers, self.byte_map = normalizers[:-1], BYTE_LEVEL
            self.normalizers = list(map(self._normalizer, normalizers))
            self.steps += [*self.normalizers, *filter(None, [added(normalized=True)])]
        for splitter in splitters[together:]:
            self._add_splitter(splitter)

    def _added_tokens(self, spec: Spec, normalizer: Any, parse: bool, *, normalized: bool) -> AddedTokens | None:
        """The step for the tokens that are cut out of the raw text, or else of the normalized text."""
        is_marked, tokens = self.byte_map != AS_IS, []
        user_defined = set(spec.sentencepiece.user_defined if spec.sentencepiece else ())
        for token in spec.added_tokens:
            if (token.normalized or token.content in user_defined) == normalized:
                content = normalizer.normalize_str(token.content) if token.normalized and normalizer else token.content
                if content:
                    tokens.append(((content.replace(SPACE, " ") if is_marked else content).encode(), token))
        self.token_texts |= {text for text, _ in tokens}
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
                    return ReplaceMatches(_parse_pattern(pattern), content)
                except UnsupportedPatternError as unsupported:
                    name = _describe_unsupported(step, unsupported)
            case _ if step.name in LOCAL_NORMALIZERS and (local := LocalNormalizer(step)).is_supported:
                return local
        self._note_library(name)
        return LibrarySteps(name, Spec(normalizer=step).in_library().normalizer)

    def _add_splitter(self, step: Step) -> None:
        match step:
            case ByteLevel(add_prefix_space=prefix, use_regex=use_regex):
                self._apply_byte_map()
                if prefix:
                    self.steps.append(Rewrite(prefix=b" ", on=BARE_WORDS))
                if use_regex:
                    self._add_splitter(Split(Regex(GPT2)))
                self.byte_map = BYTE_LEVEL
            case Metaspace(marker, scheme, splits):
                if self.byte_map != map_space_to(marker):
                    self._apply_byte_map()
                self.steps.append(Rewrite(pattern=marker.encode(), content=b" ", prefix=b" ", on=_PREFIXED[scheme]))
                self.byte_map = map_space_to(marker)
                if splits:
                    self.steps.append(SplitAtClasses([(unicode.only(" "), "MergedWithNext")]))
            case Other("CharDelimiterSplit", {"delimiter": delimiter}):
                self._add_splitter(Split(delimiter, "Removed"))
            case Other("FixedLength", {"length": length}) if length:
                self._add_splitter(Split(Regex(f"(?m:.){{1,{length}}}")))
            case Split(pattern, behavior, invert):
                try:
                    tree = syntax.map_sets(_parse_pattern(pattern), self._compact)
                    if invert or tree != syntax.Chars(()):  # Gemma splits at spaces when none is left.
                        self.steps.append(
                            build_split_step(tree, behavior, invert, bytewise=self.byte_map == BYTE_LEVEL)
                        )
                except UnsupportedPatternError as unsupported:
                    self._add_in_library(step, _describe_unsupported(step, unsupported))
            case _ if rules := _get_class_rules(step):
                rules = [(self._compact(ranges), behavior) for ranges, behavior in rules]
                self.steps.append(SplitAtClasses(rules, bytewise=self.byte_map == BYTE_LEVEL))
            case _:
                self._add_in_library(step, step.name)

    def _compact(self, ranges: unicode.Ranges) -> unicode.Ranges:
        return to_compact_class(self.byte_map, ranges)

    def _apply_byte_map(self) -> None:
        if self.byte_map != AS_IS:
            self.steps.append(ByteMapper(self.byte_map).words)
            self.byte_map = AS_IS

    def _add_in_library(self, step: Step, name: str) -> None:
        self._apply_byte_map()
        self._use_library(LibraryPreTokenizer(name, Spec(pre_tokenizer=step).in_library().pre_tokenizer))

    def _use_library(self, step: LibrarySteps | LibraryPreTokenizer) -> None:
        self._note_library(step.name)
        self.steps.append(step)

    def _note_library(self, name: str) -> None:
        self.is_compiled = False
        progress.note(f"no compiled form of {name}: the tokenizers library does that part, which is far slower")


def _describe_unsupported(step: Split | Replace, unsupported: UnsupportedPatternError) -> str:
    text = step.pattern.text if isinstance(step.pattern, Regex) else step.pattern
    return f"the {step.name} at {library.quote_pattern(text)}, which has {unsupported}"


def _parse_pattern(pattern: str | Regex) -> syntax.Node:
    return syntax.parse(pattern.text) if isinstance(pattern, Regex) else syntax.parse_literal(pattern)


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


def _get_class_rules(step: Step) -> list[tuple[unicode.Ranges, str]]:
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
