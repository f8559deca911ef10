"""Encodes one short string. Setting up a batch for the kernels takes longer than a whole line does this way.

The text is split into words, and each distinct word goes to the model of the `tokenizers` library once. That leaves
out what the library spends most time on: offsets, masks and token strings. No kernel runs, so nothing is compiled.
"""

import re
from array import array
from collections.abc import Callable, Iterable
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tokenmill.encode.short_words import short_splitter
from tokenmill.spec.library import is_failure, may_match_nothing
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import Regex, Replace, Step, flatten
from tokenmill.types import Int32s

MAX_CHARACTERS = 1024  # From here on the kernels are faster.
CACHED_WORDS = 1 << 16

_LONGEST_CACHED = 64
_INT32 = np.dtype(np.int32)
_BY_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled")  # To these, no ASCII character affects the next.
_PLAIN = bytes(range(ord(" "), ord("~") + 1)).decode()
_first, _id_of, _join = itemgetter(0), attrgetter("id"), bytearray().join


class _LibraryMayDiffer(Exception):
    """The library's ids might not be tokenmill's."""


class ShortEncoder:
    """Thread-safe. The special tokens of `spec` stay text, and the others are parsed; `library` parses them all."""

    def __init__(self, spec: Spec, library: Any, cached_words: int = CACHED_WORDS) -> None:
        self._library = library
        # The library may write twice what a Replace puts in before a text's first character.
        self._is_usable = not any(map(_may_replace_nothing, flatten(spec.normalizer)))
        self._is_usable &= not (spec.sentencepiece and spec.sentencepiece.unused)
        # Whether it is right on any text, added tokens and all.
        self.trusts_library = self._is_usable and not spec.sentencepiece and not spec.vanishing_tokens()
        self._normalize = library.normalizer.normalize_str if library.normalizer else None
        self._keeps_plain = all(step.name in _BY_CHARACTER for step in flatten(spec.normalizer)) and (
            not self._normalize or self._normalize(_PLAIN) == _PLAIN
        )
        self._split = library.pre_tokenizer.pre_tokenize_str if library.pre_tokenizer else lambda text: [(text, None)]
        token_texts = [*spec.added]
        if self._normalize:
            token_texts += [self._normalize(token.content) for token in spec.added_tokens if token.normalized]
        self._find_added = _build_finder(token_texts)
        # Metaspace's `first` asks where a word stood before normalising, which a plain string does not remember.
        schemes = [getattr(step, "prepend_scheme", None) for step in flatten(spec.pre_tokenizer)]
        self._by_word = not (self._normalize and "first" in schemes)
        self._hidden, self._find_hidden = frozenset(spec.specials.values()), _build_finder(spec.specials)
        self._may_drop = spec.may_drop
        self._splitter = short_splitter(spec)
        self._ids_of_word = _WordIdCache(spec, library.model, str, cached_words).__getitem__
        if self._splitter:
            self._ids_of_match = _WordIdCache(spec, library.model, self._splitter.map_bytes, cached_words).__getitem__

    def encode(self, text: str) -> Int32s | None:
        """None where only the kernels are sure to give the right ids, or the right error."""
        if not self._is_usable:
            return None
        try:
            normal = text
            if self._normalize and not (self._keeps_plain and text.isascii() and text.isprintable()):
                normal = self._normalize(text)
                if self._find_added(text):
                    return self._encode_whole(text)
            if self._find_added(normal) or not normal or not self._by_word:
                return self._encode_whole(text)
            if self._splitter and (matches := self._splitter.split(normal)) is not None:
                return np.frombuffer(_join(map(self._ids_of_match, matches)), _INT32)
            return np.frombuffer(_join(map(self._ids_of_word, map(_first, self._split(normal)))), _INT32)
        except BaseException as error:  # The library has no narrow kind for a lone surrogate or a missing token.
            if not is_failure(error):
                raise
            return None

    def agrees_with(self, encoding: Any) -> bool:
        """Whether an encoding by the library owes nothing to a token that should have stayed text.

        Such a token shows as an id. Or BPE merged it into a longer one, and then it shows in that one's text.
        """
        if not self._hidden:
            return True
        return self._hidden.isdisjoint(encoding.ids) and not self._find_hidden("".join(encoding.tokens))

    def _encode_whole(self, text: str) -> Int32s | None:
        if not self.trusts_library:
            return None
        encoding = self._library.encode(text, add_special_tokens=False)
        return np.array(encoding.ids, _INT32) if self.agrees_with(encoding) and not self._may_drop else None


class _WordIdCache(dict[str, bytes]):
    """The ids of the words seen so far. When full it starts afresh: frequent words soon return."""

    __slots__ = ("_capacity", "_find_hidden", "_hidden", "_map_bytes", "_may_drop", "_tokenize")

    def __init__(self, spec: Spec, model: Any, map_bytes: Callable[[str], str], capacity: int) -> None:
        self._map_bytes, self._tokenize, self._capacity, self._may_drop = (
            map_bytes,
            model.tokenize,
            capacity,
            spec.may_drop,
        )
        self._hidden = frozenset(index for token, index in spec.specials.items() if token != spec.model.unk_token)
        self._find_hidden = _build_finder(spec.specials)

    def __missing__(self, word: str) -> bytes:
        mapped = self._map_bytes(word)
        tokens = self._tokenize(mapped)
        ids = array("i", map(_id_of, tokens))
        if self._find_hidden(mapped) or not self._hidden.isdisjoint(ids):
            raise _LibraryMayDiffer
        if self._may_drop and (tokens[-1].offsets[1] if tokens else 0) != len(mapped.encode()):
            raise _LibraryMayDiffer  # The library says nothing when it leaves a character out. The kernels do.
        packed = ids.tobytes()
        if len(word) <= _LONGEST_CACHED:
            if len(self) >= self._capacity:
                self.clear()
            self[word] = packed
        return packed


def _build_finder(token_texts: Iterable[str]) -> Callable[[str], object]:
    """A function that says whether a text holds any of `token_texts`."""
    pattern = "|".join(map(re.escape, filter(None, dict.fromkeys(token_texts))))
    return re.compile(pattern).search if pattern else lambda _: None


def _may_replace_nothing(step: Step) -> bool:
    """Whether a step is a Replace whose pattern may match the empty string."""
    if not isinstance(step, Replace):
        return False
    if not isinstance(step.pattern, Regex):
        return not step.pattern
    if not may_match_nothing(step.pattern):
        return False
    from tokenmill.split.regex import syntax

    try:
        return syntax.find_min_length(syntax.parse(step.pattern.text)) == 0
    except syntax.UnsupportedPatternError:
        return True
