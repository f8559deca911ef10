"""A batch on its way through the pipeline: first as sections between added tokens, then as words."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.text.batch import Batch
from tokenmill.text.bits import new_bits, set_bit
from tokenmill.text.strings import Strings
from tokenmill.text.word_table import Layout
from tokenmill.types import Bits, Bytes, Int64s

NO_TOKEN = -1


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
    special_spellings: Int64s  # For each document, the places where a special token's spelling was left as text.

    @classmethod
    def of(cls, batch: Batch) -> "Sections":
        text, offsets, count = batch.documents.text, batch.documents.offsets, len(batch.documents)
        followers, documents, none = np.full(count, NO_TOKEN), np.arange(count + 1), np.zeros(count, np.int64)
        return cls(text, offsets[:-1], offsets[1:], followers, documents, batch.continued, batch.continues, none)

    @property
    def size(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    @property
    def leading(self) -> Bytes:
        """Whether each section is the very beginning of a document."""
        leading = np.zeros(len(self.begins), np.uint8)
        leading[self.documents[self.continued : -1]] = True
        return leading

    def rewritten(self, strings: Strings) -> "Sections":
        """The same sections with new contents."""
        return replace(self, text=strings.text, begins=strings.offsets[:-1], ends=strings.offsets[1:])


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
        mark_all(starts, sections.begins)
        mark_all(starts, sections.ends)
        return cls(sections, starts, np.empty(0, np.int64))

    @property
    def layout(self) -> Layout:
        return Layout(self.sections.text, self.sections.begins, self.sections.ends, self.starts, self.gaps)

    def to_list(self) -> list[bytes | int]:
        """Words and added tokens in order. For short texts only."""
        sections, gaps = self.sections, set(_positions(self.gaps))
        starts = _positions(self.starts)
        items: list[bytes | int] = []
        for begin, end, follower in zip(sections.begins, sections.ends, sections.followers.tolist(), strict=True):
            inside = starts[bisect_left(starts, begin) : bisect_right(starts, end)]
            items += [sections.text[left:right].tobytes() for left, right in pairwise(inside) if left not in gaps]
            items += [] if follower == NO_TOKEN else [follower]
        return items


def _positions(bits: Bits) -> list[int]:
    positions: list[int] = np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()
    return positions


@kernel
def mark_all(bits: Bits, positions: Int64s) -> None:
    """Sets the bit at each of `positions`."""
    for position in positions:
        set_bit(bits, position)
