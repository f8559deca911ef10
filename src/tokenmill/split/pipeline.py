"""The one splitter that serves training and encoding."""

from typing import Any

from tokenmill.spec import library
from tokenmill.spec.spec import Spec
from tokenmill.spec.spelling import AS_IS, with_marker
from tokenmill.spec.steps import SPACE, Replace, flatten
from tokenmill.split.added import AddedTokens
from tokenmill.split.recognise import Compiler
from tokenmill.split.rewrite import Rewrite
from tokenmill.split.sections import CompiledStep, FarReaching, Sections, Words
from tokenmill.split.spell import Speller
from tokenmill.split.word_rules import split_by_word_rules
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

_PROBE = "one two three"


def never_splits(components: Any) -> bool:
    """Whether the library's normalizer and pre-tokenizer leave a sentence as one word."""
    return len(library.words_of(components, _PROBE)) == 1


class Pipeline:
    """Added tokens, normalizer and pre-tokenizer of a tokenizer.json, as a list of `steps`. Thread-safe.

    `live` is a library tokenizer whose components, written in Python, stand in for those of `spec`. With `word_rules`,
    words are split further by the rules of `--split auto`.
    """

    def __init__(self, spec: Spec, *, parse_special: bool, word_rules: bool = False, live: Any = None) -> None:
        components = live or spec.text_steps().in_library()
        compiled = Compiler(spec, components, parse_special=parse_special, is_live=live is not None)
        self.steps, self.normalizers, self.spelling = compiled.steps, compiled.normalizers, compiled.spelling
        self.is_compiled = compiled.is_compiled  # No step runs in the library.
        self.splits = not never_splits(components)
        has_far_step = any(isinstance(step, FarReaching) for step in self.steps)
        if word_rules:
            first = library.words_of(components, _PROBE)[0]
            if has_far_step and self.spelling == AS_IS and SPACE in first and " " not in first:
                self.refine(Rewrite(pattern=SPACE.encode(), content=b" "))  # The rules look for spaces.
                self.spelling = with_marker(SPACE)
            self.refine(split_by_word_rules)
        replaces = [step for step in flatten(spec.normalizer) if isinstance(step, Replace)]
        # The strings that some step looks for.
        self.literals = compiled.token_spellings | {
            step.pattern.encode() for step in replaces if isinstance(step.pattern, str) and step.pattern
        }
        # A Replace may undo a quiet place for the steps after it: without commas, "1,234,567" is one run of digits.
        undoes_quiet_places = any(not {step.pattern, step.content} <= {" ", SPACE} for step in replaces)
        self.reaches_far = has_far_step or undoes_quiet_places  # Then a quiet place alone does not make a cut safe.
        self._speller = Speller(self.spelling)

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

    def spell(self, words: Strings) -> Strings:
        """Words that `split` found, as the library and a vocabulary spell them."""
        return self._speller.strings(words)
