"""Encodes one short string. Setting up a batch for the kernels takes longer than a whole line does this way.

The text is split into words, and each distinct word goes to the model of the `tokenizers` library once. That leaves
out what the library spends most time on: offsets, masks and token strings. No kernel runs, so nothing is compiled.

The most common pre-tokenizers run in Python's `re`, which takes a tenth of the time that the library's do. Their
Unicode classes are the library's own, from `pretokenize/unicode.py`.
"""

import codecs
import re
import threading
import unicodedata
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tokenmill.jit.forks import delaying_forks
from tokenmill.spec.library import is_failure, may_match_nothing
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import (
    BYTE_CHARACTERS,
    GPT2,
    LLAMA3,
    O200K,
    QWEN2,
    ByteLevel,
    Metaspace,
    Regex,
    Replace,
    Split,
    Step,
    flatten,
)
from tokenmill.types import Int32s

_KNOWN = (GPT2, LLAMA3, QWEN2, O200K)
_CLASS = re.compile(r"\\p\{\w+\}|\\s")
_SET_OR_CLASS = re.compile(rf"\[[^\]]*\]|\\S|{_CLASS.pattern}")
_BASIC_PLANE = 0x10000  # `re` looks these characters up in a table, but would try each range beyond them in turn.
_find_beyond = re.compile("[\U00010000-\U0010ffff]").search
_learning = threading.Lock()

MAX_CHARACTERS = 1024  # From here on the kernels are faster.
CACHED_WORDS = 1 << 16

_LONGEST_CACHED = 64
_INT32 = np.dtype(np.int32)
_BY_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled")  # To these, no ASCII character affects the next.
_PLAIN = bytes(range(ord(" "), ord("~") + 1)).decode()
_first, _id_of, _join = itemgetter(0), attrgetter("id"), bytearray().join


@dataclass(frozen=True)
class ShortSplitter:
    pattern: str  # As the library would take it. Its matches are the words.
    map_bytes: Callable[[str], str]  # From a match to the word as the vocabulary has it.
    prefix_space: bool = False
    marker: str = ""  # A text that holds it is left to the library.

    def split(self, text: str) -> list[str] | None:
        """None for a text that only the library splits rightly."""
        if self.prefix_space and not text.startswith(" "):
            text = " " + text
        if self.marker and self.marker in text:
            return None
        if text.isascii():
            return _compile_for_ascii(self.pattern)(text)
        return None if _find_beyond(text) else _compile_for_basic_plane(self.pattern)(text)


def build_short_splitter(spec: Spec) -> ShortSplitter | None:
    match flatten(spec.pre_tokenizer):
        case [ByteLevel(add_prefix_space=prefix_space, use_regex=True)]:
            return ShortSplitter(GPT2, _to_byte_level, prefix_space)
        case [Split(Regex(text), "Isolated"), ByteLevel(add_prefix_space=False, use_regex=False)] if text in _KNOWN:
            return ShortSplitter(text, _to_byte_level)
        case [Metaspace(marker, scheme, True)]:
            return ShortSplitter(" [^ ]*|[^ ]+", lambda word: word.replace(" ", marker), scheme != "never", marker)
        case [first, Metaspace(marker, "always")] if first.name == "WhitespaceSplit":
            return ShortSplitter(r"\S+", marker.__add__, marker=marker)
    return None


def _to_byte_level(word: str) -> str:
    return codecs.charmap_decode(word.encode(), "strict", BYTE_CHARACTERS)[0]


@cache
def _compile_for_ascii(pattern: str) -> Callable[[str], list[str]]:
    """Every version of Unicode agrees on ASCII, so no table has to be learned."""

    def members(name: str) -> str:
        if name == r"\s":
            return r"\t-\r "
        codes = (code for code in range(128) if unicodedata.category(chr(code)).startswith(name[3:-1]))
        return "".join(rf"\x{code:02x}" for code in codes)

    return _compile(pattern, members)


@cache
def _compile_for_basic_plane(pattern: str) -> Callable[[str], list[str]]:
    with delaying_forks(), _learning:
        from tokenmill.pretokenize import unicode

        def members(name: str) -> str:
            ranges = (pair for pair in unicode.matching(name) if pair[0] < _BASIC_PLANE)
            return "".join(rf"\u{first:04x}-\u{min(stop, _BASIC_PLANE) - 1:04x}" for first, stop in ranges)

        return _compile(pattern, members)


def _compile(pattern: str, members: Callable[[str], str]) -> Callable[[str], list[str]]:
    r"""With each class written out. For ASCII, ` ?\p{N}+|[^\s\p{N}]` becomes ` ?[0-9]+|[^\t-\r 0-9]`."""

    def written_out(found: re.Match[str]) -> str:
        bracketed = r"[^\s]" if found[0] == r"\S" else found[0] if found[0].startswith("[") else f"[{found[0]}]"
        return _CLASS.sub(lambda name: members(name[0]), bracketed)

    return re.compile(_SET_OR_CLASS.sub(written_out, pattern)).findall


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
        self._splitter = build_short_splitter(spec)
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
    from tokenmill.pretokenize.regex import syntax

    try:
        return syntax.find_min_length(syntax.parse(step.pattern.text)) == 0
    except syntax.UnsupportedPatternError:
        return True
