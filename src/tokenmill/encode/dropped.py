"""Counts the characters that get no id: those that a pattern passes over, and those that a BPE model drops.

A BPE model drops what it has no token, no byte fallback and no unknown token for. It sees each distinct word once, so
the count must travel through the word cache. A word's ids are followed there by one marker for each character that it
lost, and the markers are counted and taken out of each batch's ids:

    words     "the"   "ре"     "mill"
    cached    17      M M      4 9
    result    17 4 9, and 2 dropped characters
"""

from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import BLOCK, bytes_between, bytes_equal, count_bits, low_bits
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.sections import Words
from tokenmill.text.bits import continuations
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.text.word_table import Layout
from tokenmill.types import Array, Ids, Int64s

_TAB, _RETURN, _SPACE = b"\t\r "


class DroppingEncoder(Protocol):
    def encode_counting(self, words: Strings) -> tuple[Ids, Int64s, Int64s]:
        """All ids, the offsets of each word's, and the characters that each word lost."""


class DropCounter:
    """Thread-safe. `cached_dtype` is `dtype`, or a wider type if the ids leave no value free for the marker."""

    def __init__(self, model: DroppingEncoder, dtype: DTypeLike, highest_id: int) -> None:
        self._model, self._dtype = model, np.dtype(dtype)
        has_room = highest_id < np.iinfo(self._dtype.name).max
        self.cached_dtype = self._dtype if has_room else np.dtype(np.uint32)
        self._marker = np.iinfo(self.cached_dtype.name).max
        self._has_marked = False  # Until it has, no batch is searched.

    def encode_marking(self, words: Strings, pipeline: Pipeline) -> tuple[Ids, Int64s]:
        """As `WordEncoder.encode_compact`, with the markers."""
        ids, offsets, dropped = self._model.encode_counting(pipeline.spell(words))
        if not dropped.any():
            return ids, offsets
        self._has_marked = True
        return np.insert(ids, np.repeat(offsets[1:], dropped), self._marker), offsets + offsets_of(dropped)

    def remove_markers(self, ids: Array, lengths: Int64s) -> tuple[Array, Int64s, Int64s]:
        """The ids and lengths of some documents without the markers, and how many each document had."""
        dropped = np.zeros(len(lengths), np.int64)
        if self._has_marked and (is_marker := ids == self._marker).any():
            starts, is_filled = offsets_of(lengths)[:-1], lengths > 0
            dropped[is_filled] = np.add.reduceat(is_marker, starts[is_filled], dtype=np.int64)
            ids = ids[~is_marker]
        return ids.astype(self._dtype, copy=False), lengths - dropped, dropped


def count_unmatched(words: Words, is_byte_level: bool) -> Int64s:
    """For each document, the characters, or else the bytes, that are in no word. ASCII white space does not count."""
    counts = np.zeros(len(words.sections.begins), np.int64)
    if words.gaps.any():
        _count_in_gaps(words.layout, is_byte_level, counts)
    return np.diff(offsets_of(counts)[words.sections.documents])


@kernel
def _count_in_gaps(words: Layout, counts_bytes: bool, counts: Int64s) -> None:
    """Fills `counts` [sections]. Each byte of a gap has its bit in `words.gaps`."""
    for section in range(len(counts)):
        begin, end = words.begins[section], words.ends[section]
        for base in range(begin - begin % BLOCK, end, BLOCK):
            inside = low_bits(end - base) & ~low_bits(max(begin - base, 0))
            blank = bytes_between(words.text, base, _TAB, _RETURN) | bytes_equal(words.text, base, _SPACE)
            lost = words.gaps[base >> 6] & inside & ~blank
            counts[section] += count_bits(lost if counts_bytes else lost & ~continuations(words.text, base))
