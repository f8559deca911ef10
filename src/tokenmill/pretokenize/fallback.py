"""Steps that run in the `tokenizers` library, for want of a compiled form.

`explaining_panics` lets one thread in at a time. The library holds the GIL, so more would only take more memory.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tokenmill.pretokenize.added import AddedTokens
from tokenmill.pretokenize.sections import Sections, Words
from tokenmill.spec import library
from tokenmill.spec.library import explaining_panics
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Int64s


class LibraryPreTokenizer:
    """One of the library's pre-tokenizers, which splits each word on its own."""

    def __init__(self, name: str, pre_tokenizer: Any) -> None:
        self.name, self._pre_tokenizer = name, pre_tokenizer

    def __call__(self, words: Words) -> Words:
        strings, firsts = words.to_strings()
        with explaining_panics(self.name):
            split = [library.pre_tokenize(self._pre_tokenizer, word) for word in strings.to_list()]
            pieces, first_pieces = _flatten_words(split)
        return Words.of_strings(words.sections, pieces, first_pieces[firsts])

    def apply_to_excerpt(self, words: Words) -> Words:
        """The words that are whole."""
        return self(words.narrowed(*words.inner_starts() or (0, 0)))


class LibrarySteps:
    """The library's normalizer, and perhaps its pre-tokenizer; `added` cuts tokens out between the two."""

    growth = 4  # Not known. That of the library's ByteLevel is 2.

    def __init__(self, name: str, normalizer: Any, pre_tokenizer: Any = None, added: AddedTokens | None = None) -> None:
        self.name, self._normalizer, self._pre_tokenizer = name, normalizer, pre_tokenizer
        self._added = added

    def __call__(self, words: Words) -> Words:
        with explaining_panics(self.name):
            return self._split(words.sections)

    def apply_to_excerpt(self, words: Words) -> Words:
        """Nothing is known of how far these steps look."""
        return words.narrowed(0, 0)

    def _split(self, sections: Sections) -> Words:
        contents = Strings.gather(sections.text, sections.begins, sections.ends - sections.begins).to_list()
        if not library.IS_0X and self._pre_tokenizer is None:  # Then no step asks where a word began.
            texts = Strings.of(text and self._normalizer.normalize_str(text) for text in contents)
            return Words.whole(sections.rewritten(texts))
        normal = [self._normalize(text, leading) for text, leading in zip(contents, sections.leading, strict=True)]
        parts, followers, firsts, left_as_text = self._cut_added(normal, sections)
        spellings = sections.special_spellings + np.diff(offsets_of(left_as_text)[sections.documents])
        cut = replace(sections, followers=followers, documents=firsts[sections.documents], special_spellings=spellings)
        return Words.of_strings(cut, *_flatten_words([_pre_tokenize(self._pre_tokenizer, part) for part in parts]))

    def _normalize(self, text: str, leading: bool) -> Any:
        """The library's string remembers where it began, which Metaspace's `first` asks."""
        new = library.new_aligned_string
        string = new(text) if leading or not text else new(" " + text)[1:]
        if self._normalizer is not None and text:
            self._normalizer.normalize(string)
            if string.normalized:
                return string[:]  # Slicing moves that place past whatever the normalizer removed.
        return string

    def _cut_added(self, normal: list[Any], sections: Sections) -> tuple[list[Any], Any, Any, Any]:
        if self._added is None:
            return normal, sections.followers, np.arange(len(normal) + 1), np.zeros(len(normal), np.int64)
        texts = Strings.of(string.normalized for string in normal)
        cut = self._added.cut(replace(Sections.of(Batch(texts)), followers=sections.followers))
        return list(_slice_sections(normal, texts, cut)), cut.followers, cut.documents, cut.special_spellings


def _pre_tokenize(pre_tokenizer: Any, string: Any) -> list[str]:
    if string is None or not string.normalized:
        return []
    return [string.normalized] if pre_tokenizer is None else library.pre_tokenize_aligned(pre_tokenizer, string)


def _flatten_words(lists: list[list[str]]) -> tuple[Strings, Int64s]:
    """All words, and the index of each list's first."""
    return Strings.of(chain.from_iterable(lists)), offsets_of(np.array([len(words) for words in lists], np.int64))


def _slice_sections(normal: list[Any], texts: Strings, cut: Sections) -> Iterator[Any]:
    """The library's string for each section of `cut`; None for an empty one."""
    for index, string in enumerate(normal):
        position, characters = texts.offsets[index], 0
        for section in range(cut.documents[index], cut.documents[index + 1]):
            begin, end = cut.begins[section], cut.ends[section]
            first = characters + len(texts.text[position:begin].tobytes().decode())
            position, characters = end, first + len(texts.text[begin:end].tobytes().decode())
            yield string[first:characters] if end > begin else None
