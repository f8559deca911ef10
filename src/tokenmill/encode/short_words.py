"""Splits a short string with Python's `re`, which takes a tenth of the time that the library's pre-tokenizers do.

Only the most common pre-tokenizers are here. Their Unicode classes are the library's own, from `split/unicode.py`.
"""

import codecs
import re
import threading
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tokenmill.jit.forks import delaying_forks
from tokenmill.spec.spec import Spec
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.spec.steps import GPT2, LLAMA3, O200K, QWEN2, ByteLevel, Metaspace, Regex, Split, flatten

_KNOWN = (GPT2, LLAMA3, QWEN2, O200K)
_CLASS = re.compile(r"\\p\{\w+\}|\\s")
_SET_OR_CLASS = re.compile(rf"\[[^\]]*\]|\\S|{_CLASS.pattern}")
_BASIC_PLANE = 0x10000  # `re` looks these characters up in a table, but would try each range beyond them in turn.
_find_beyond = re.compile("[\U00010000-\U0010ffff]").search
_learning = threading.Lock()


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


def short_splitter(spec: Spec) -> ShortSplitter | None:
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
        from tokenmill.split import unicode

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
