"""A batch on its way through the pipeline: first as sections between added tokens, then as words."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, runtime_checkable

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import BLOCK
from tokenmill.jit.kernels import kernel
from tokenmill.text.batch import Batch
from tokenmill.text.bits import new_bits, set_bit
from tokenmill.text.strings import Strings, padded
from tokenmill.text.word_groups import WordLayout
from tokenmill.types import Bits, Bytes, Int64s

NO_TOKEN = -1
# The characters at which `safe_cuts` looks for cut candidates.
CUT_WHITESPACE = " \t\r\n"
CUT_PUNCTUATION = '",.:;+-/、。\uff0c\uff01\uff1f'

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True, eq=False)
class Sections:
    """Ascending ranges of `text`, possibly empty, which the pipeline treats each on its own."""

    text: Bytes
    begins: Int64s
    ends: Int64s
    followers: Int64s  # The added token after each section, or NO_TOKEN.
    documents: Int64s  # Document `i` has the sections `documents[i]` to `documents[i + 1]`: one at least.
    continued: bool  # The first section began in an earlier batch.
    continues: bool  # The last section goes on in a later batch.
    special_spellings: Int64s  # For each document, the places where a special token's text was not parsed.

    @classmethod
    def of(cls, batch: Batch) -> "Sections":
        text, offsets, count = batch.documents.text, batch.documents.offsets, len(batch.documents)
        followers, documents, none = np.full(count, NO_TOKEN), np.arange(count + 1), np.zeros(count, np.int64)
        return cls(text, offsets[:-1], offsets[1:], followers, documents, batch.continued, batch.continues, none)

    @property
    def size(self) -> int:
        return self.ends.item(-1) if len(self.ends) else 0

    @property
    def leading(self) -> Bytes:
        """Whether each section is the very beginning of a document."""
        leading = np.zeros(len(self.begins), np.uint8)
        leading[self.documents[self.continued : -1]] = True
        return leading

    def rewritten(self, strings: Strings) -> "Sections":
        """The same sections with new contents."""
        if replay.is_recording():
            replay.clear_past(strings.text, strings.offsets[-1:])
        return replace(self, text=strings.text, begins=strings.offsets[:-1], ends=strings.offsets[1:])

    def narrowed(self, begin: int, end: int) -> "Sections":
        """The whole characters in `text[begin:end]`, as part of one long document, without the added tokens."""
        while begin < end and self.text[begin] in _CONTINUATION_BYTES:
            begin += 1
        while begin < end < self.size and self.text[end] in _CONTINUATION_BYTES:
            end -= 1
        first, stop = np.searchsorted(self.ends, begin, side="right"), np.searchsorted(self.begins, end)
        kept = slice(first, stop) if begin < end else slice(0)
        begins, ends = np.maximum(self.begins[kept], begin), np.minimum(self.ends[kept], end)
        followers, documents = np.full(len(begins), NO_TOKEN), np.array([0, len(begins)])
        return Sections(self.text, begins, ends, followers, documents, True, True, np.zeros(1, np.int64))


@dataclass(frozen=True, eq=False)
class Words:
    """A word runs from one bit of `starts` to the next, unless it begins in `gaps`, which may be an empty array."""

    sections: Sections
    starts: Bits
    gaps: Bits

    @classmethod
    def whole(cls, sections: Sections) -> "Words":
        """Each section as one word."""
        starts = new_bits(sections.size)
        _mark_all(starts, sections.begins, sections.ends)
        return cls(sections, starts, np.empty(0, np.int64))

    @classmethod
    def of_strings(cls, sections: Sections, strings: Strings, firsts: Int64s) -> "Words":
        """New words for the same sections: section `i` has the strings `firsts[i]` to `firsts[i + 1]`."""
        words = cls.whole(sections.rewritten(Strings(strings.text, strings.offsets[firsts])))
        _mark_all(words.starts, strings.offsets[:-1], strings.offsets[1:])
        return words

    @property
    def layout(self) -> WordLayout:
        return WordLayout(self.sections.text, self.sections.begins, self.sections.ends, self.starts, self.gaps)

    def narrowed(self, begin: int, end: int) -> "Words":
        """What lies in `text[begin:end]`, with the words at its edges cut short."""
        edges = Words.whole(self.sections.narrowed(begin, end))
        blocks = edges.sections.size // BLOCK + 2
        return Words(edges.sections, edges.starts | self.starts[:blocks], self.gaps[:blocks])

    def start_positions(self) -> Int64s:
        """Where words and gaps start, and sections end. Text outside the sections may have some too."""
        return np.flatnonzero(_unpack_bits(self.starts)[: self.sections.size + 1])

    def inner_starts(self) -> list[int]:
        """The first and last start inside an excerpt, if it has any. Between those, its words are whole."""
        starts = self.start_positions()
        inner: list[int] = starts[(starts > self.sections.begins[0]) & (starts < self.sections.size)].tolist()
        return inner[:1] + inner[-1:]

    def to_strings(self) -> tuple[Strings, Int64s]:
        """A copy of the words, and the `firsts` that `of_strings` takes."""
        sections, positions = self.sections, self.start_positions()
        begins, owners = positions[:-1], np.searchsorted(sections.ends, positions[:-1], side="right")
        is_word = begins >= sections.begins[owners]
        if len(self.gaps):
            is_word &= _unpack_bits(self.gaps)[begins] == 0
        firsts = np.searchsorted(owners[is_word], np.arange(len(sections.begins) + 1))
        return Strings.gather(sections.text, begins[is_word], np.diff(positions)[is_word]), firsts

    def to_list(self) -> list[bytes | int]:
        """Words and added tokens in order. For short texts only."""
        strings, firsts = self.to_strings()
        text, offsets = strings.text[: strings.size].tobytes(), strings.offsets.tolist()
        items: list[bytes | int] = []
        for (first, stop), follower in zip(pairwise(firsts.tolist()), self.sections.followers.tolist(), strict=True):
            items += [text[begin:end] for begin, end in pairwise(offsets[first : stop + 1])]
            items += [] if follower == NO_TOKEN else [follower]
        return items


def new_text(sections: Sections, capacity: int) -> Strings:
    """Room for a kernel to write the sections anew. Until it has, they fill that room, as a recording needs."""
    offsets = np.zeros(len(sections.begins) + 1, np.int64)
    offsets[1:] = capacity
    return Strings(padded(capacity), offsets)


CompiledStep = Callable[[Words], Words]  # Until the first splitter, each section is one word.


class Normalizer(Protocol):
    growth: int  # It makes text at most so many times as long.

    def __call__(self, words: Words) -> Words: ...


@runtime_checkable
class UnboundedStep(Protocol):
    """A step that may look any distance, where the others look only as far as the next cut candidate."""

    def apply_to_excerpt(self, words: Words) -> Words:
        """Its result for an excerpt, narrowed to the part that no text around the excerpt could change."""


def _unpack_bits(bits: Bits) -> Bytes:
    return np.unpackbits(bits.view(np.uint8), bitorder="little")


@kernel
def _mark_all(bits: Bits, begins: Int64s, ends: Int64s) -> None:
    """Sets the bits at `begins` [n] and `ends` [n]."""
    for index in range(len(begins)):
        set_bit(bits, begins[index])
        set_bit(bits, ends[index])
