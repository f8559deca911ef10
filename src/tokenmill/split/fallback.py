"""Runs a normalizer and a pre-tokenizer in the `tokenizers` library, for pipelines that have no compiled steps."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.spec import library
from tokenmill.split.added import AddedTokens
from tokenmill.split.sections import Sections, Words, mark_all
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, offsets_of


class LibrarySplitter:
    """`components` has the library's `normalizer` and `pre_tokenizer`; `added` cuts tokens out between the two."""

    def __init__(self, components: Any, added: AddedTokens | None, *, unmark: str | None = None) -> None:
        self._normalizer, self._pre_tokenizer = components.normalizer, components.pre_tokenizer
        self._added = added
        self._unmark = unmark
        self._turn = threading.Lock()  # The library holds the GIL, so more threads would only take more memory.

    def __call__(self, sections: Sections) -> Words:
        with self._turn:
            return self._split(sections)

    def _split(self, sections: Sections) -> Words:
        contents = Strings.gather(sections.text, sections.begins, sections.ends - sections.begins).to_list()
        normal = [self._normalize(text, leading) for text, leading in zip(contents, sections.leading, strict=True)]
        parts, followers, firsts, left_as_text = self._cut_added(normal, sections)
        split = [self._pre_tokenize(part) for part in parts]
        words = Strings.of(word for part in split for word in part)
        offsets = words.offsets[offsets_of(np.array([len(part) for part in split], np.int64))]
        result = Words.whole(
            replace(
                sections.rewritten(Strings(words.text, offsets)),
                followers=followers,
                documents=firsts[sections.documents],
                special_spellings=sections.special_spellings + np.diff(offsets_of(left_as_text)[sections.documents]),
            )
        )
        mark_all(result.starts, words.offsets)
        return result

    def _normalize(self, text: str, leading: bool) -> Any:
        """The library's string remembers where it began, which Metaspace's `first` asks."""
        string = library.NormalizedString(text) if leading or not text else library.NormalizedString(" " + text)[1:]
        if self._normalizer is not None and text:
            self._normalizer.normalize(string)
            if string.normalized:
                return string[:]  # Slicing moves that place past whatever the normalizer removed.
        return string

    def _cut_added(self, normal: list[Any], sections: Sections) -> tuple[list[Any], Any, Any, Any]:
        if self._added is None:
            return normal, sections.followers, np.arange(len(normal) + 1), np.zeros(len(normal), np.int64)
        texts = Strings.of(string.normalized for string in normal)
        cut = self._added(replace(Sections.of(Batch(texts)), followers=sections.followers))
        return list(_slices(normal, texts, cut)), cut.followers, cut.documents, cut.special_spellings

    def _pre_tokenize(self, string: Any) -> list[str]:
        if string is None or not string.normalized:
            return []
        words = [string.normalized]
        if self._pre_tokenizer is not None:
            pieces = library.PreTokenizedString(" ")
            pieces.split(lambda _index, _placeholder: [string])
            self._pre_tokenizer.pre_tokenize(pieces)
            words = [word for word, _, _ in pieces.get_splits(offset_referential="normalized", offset_type="byte")]
        return [word.replace(self._unmark, " ") for word in words] if self._unmark else words


def _slices(normal: list[Any], texts: Strings, cut: Sections) -> Iterator[Any]:
    """The library's string for each section of `cut`; None for an empty one."""
    for index, string in enumerate(normal):
        position, characters = texts.offsets[index], 0
        for section in range(cut.documents[index], cut.documents[index + 1]):
            begin, end = cut.begins[section], cut.ends[section]
            first = characters + len(texts.text[position:begin].tobytes().decode())
            position, characters = end, first + len(texts.text[begin:end].tobytes().decode())
            yield string[first:characters] if end > begin else None
