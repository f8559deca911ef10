"""The one splitter that serves training and encoding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import load8, load64, store64
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.spelling import AS_IS, Spelling, with_marker
from tokenmill.spec.steps import SPACE, Replace, flatten
from tokenmill.split.added import AddedTokens
from tokenmill.split.fallback import LibrarySplitter
from tokenmill.split.recognise import CompiledSteps, Splitter, UnknownStep, recognise
from tokenmill.split.sections import Sections, Words
from tokenmill.split.word_rules import split_by_word_rules
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bytes, Int64s

_PROBE = "one two three"


def never_splits(components: Any) -> bool:
    """Whether the library's normalizer and pre-tokenizer leave a sentence as one word."""
    return len(_probe(components)) == 1


def _probe(components: Any) -> list[str]:
    text = components.normalizer.normalize_str(_PROBE) if components.normalizer else _PROBE
    return [word for word, _ in components.pre_tokenizer.pre_tokenize_str(text)] if components.pre_tokenizer else [text]


class Pipeline:
    """Added tokens, normalizer and pre-tokenizer of a tokenizer.json. Thread-safe.

    `live` is a library tokenizer whose components, written in Python, stand in for those of `spec`. With `word_rules`,
    words are split further by the rules of `--split auto`.
    """

    def __init__(self, spec: Spec, *, parse_special: bool, word_rules: bool = False, live: Any = None) -> None:
        components = live or spec.text_steps().in_library()
        self.splits = not never_splits(components)
        self._steps, self.is_compiled = _choose_steps(spec, live)
        raw = [(token.content.encode(), token) for token in spec.added_tokens if not token.normalized]
        normal = [(self._normal_form(token, components), token) for token in spec.added_tokens if token.normalized]
        normal = [(content, token) for content, token in normal if content]
        self._cut_raw = AddedTokens(raw, parse_special=parse_special, space_is_marker=False) if raw else None
        self._cut_normal = None
        if normal:
            self._cut_normal = AddedTokens(normal, parse_special=parse_special, space_is_marker=self._steps.marks_early)
        self._into_words: Callable[[Sections], Words] = self._compiled_words
        if not self.is_compiled:
            first = _probe(components)[0] if word_rules else ""
            unmark = SPACE if SPACE in first and " " not in first else None
            self._into_words = LibrarySplitter(components, self._cut_normal, unmark=unmark)
            self._steps.spelling = with_marker(SPACE) if unmark else AS_IS
        if word_rules:
            self.refine(split_by_word_rules)
        replaced = (step.pattern for step in flatten(spec.normalizer) if isinstance(step, Replace))
        # The strings that some step looks for.
        self.literals = {content for content, _ in raw + normal} | {
            at.encode() for at in replaced if isinstance(at, str) and at
        }
        self._spelled = np.array([int.from_bytes(piece, "little") for piece in self.spelling], np.int64)
        self._spelled_lengths = np.array([len(piece) for piece in self.spelling], np.uint8)

    @property
    def spelling(self) -> Spelling:
        return self._steps.spelling

    def refine(self, splitter: Splitter) -> None:
        """Adds a last step."""
        self._steps.splitters.append(splitter)

    def split(self, batch: Batch) -> Words:
        sections = Sections.of(batch)
        words = self._into_words(self._cut_raw(sections) if self._cut_raw else sections)
        for splitter in self._steps.splitters:
            words = splitter(words)
        return words

    def spell(self, words: Strings) -> Strings:
        """Words that `split` found, as the library and a vocabulary spell them."""
        if self.spelling == AS_IS:
            return words
        spelled = Strings(padded(words.size * int(self._spelled_lengths.max())), np.zeros_like(words.offsets))
        _spell(words.text, words.offsets, self._spelled, self._spelled_lengths, spelled.text, spelled.offsets)
        return spelled

    def _compiled_words(self, sections: Sections) -> Words:
        for normalizer in self._steps.normalizers:
            sections = normalizer(sections)
        return Words.whole(self._cut_normal(sections) if self._cut_normal else sections)

    def _normal_form(self, token: AddedToken, components: Any) -> bytes:
        content: str = components.normalizer.normalize_str(token.content) if components.normalizer else token.content
        return (content.replace(SPACE, " ") if self._steps.marks_early else content).encode()


def _choose_steps(spec: Spec, live: Any) -> tuple[CompiledSteps, bool]:
    unknown = "a component written in Python"
    if live is None:
        try:
            return recognise(spec), True
        except UnknownStep as step:
            unknown = str(step)
    progress.note(f"no compiled step for {unknown}: the tokenizers library splits the text, alike but far slower")
    return CompiledSteps(), False


@kernel
def _spell(text: Bytes, offsets: Int64s, pieces: Int64s, lengths: Bytes, target: Bytes, new_offsets: Int64s) -> None:
    """Copies words to `target`, each byte as its `lengths[byte]` first bytes of `pieces[byte]`. Fills `new_offsets`."""
    size = 0
    for word in range(len(offsets) - 1):
        for position in range(offsets[word], offsets[word + 1]):
            byte = load8(text, position)
            store64(target, size, load64(pieces, byte * 8))
            size += load8(lengths, byte)
        new_offsets[word + 1] = size
