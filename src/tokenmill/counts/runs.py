"""Counts that have left a table: runs, and their exact sum.

A run is grouped by the top bits of its words' hashes, so the same few partitions of every run can be summed on their
own. The sum is ordered by hash, and so does not depend on how the corpus fell into runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.execution.threads import ordered_map
from tokenmill.jit.decorators import inline, kernel
from tokenmill.text.hashing import hashes_of, same_bytes
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Array, Bytes, Int64s

PARTITIONS = 1 << 10
WORD_OVERHEAD = 16  # Its offset and its count.

_PARTITION_SHIFT = 63 - 10
_STEP_BYTES = 2 << 20  # Summed at a time: small enough for the processor's cache.
_STEP_BYTES_PER_RUN = 1 << 14  # With many runs, fewer and larger reads matter more.
_MAX_STEP_BYTES = 8 << 20


class WordCounts(NamedTuple):
    words: Strings
    counts: Int64s

    @classmethod
    def concatenate(cls, tallies: Sequence["WordCounts"]) -> "WordCounts":
        counts = np.concatenate([np.empty(0, np.int64), *(tally.counts for tally in tallies)])
        return cls(Strings.concatenate([tally.words for tally in tallies]), counts)

    @property
    def nbytes(self) -> int:
        return self.words.size + WORD_OVERHEAD * len(self.counts)

    def slice(self, start: int, stop: int) -> "WordCounts":
        return WordCounts(self.words.slice(start, stop), self.counts[start:stop])

    def take(self, indices: Array) -> "WordCounts":
        return WordCounts(self.words.take(indices), self.counts[indices])


class Run(Protocol):
    @property
    def index(self) -> Int64s:
        """Two rows: the words, and the bytes of text, before each partition and after the last."""

    def read(self, first: int, stop: int) -> WordCounts:
        """A range of partitions."""


@dataclass(frozen=True, eq=False)
class MemoryRun:
    tally: WordCounts
    index: Int64s

    @classmethod
    def of(cls, tally: WordCounts) -> "MemoryRun":
        partitions = (hashes_of(tally.words) >> _PARTITION_SHIFT).astype(np.uint16)
        tally = tally.take(np.argsort(partitions, kind="stable"))
        firsts = offsets_of(np.bincount(partitions, minlength=PARTITIONS))
        return cls(tally, np.stack([firsts, tally.words.offsets[firsts]]))

    def read(self, first: int, stop: int) -> WordCounts:
        return self.tally.slice(self.index[0, first], self.index[0, stop])


def sizes_of(runs: Sequence[Run]) -> Int64s:
    """The bytes of all runs before each partition, and after the last."""
    return sum((run.index[1] + WORD_OVERHEAD * run.index[0] for run in runs), np.zeros(PARTITIONS + 1, np.int64))


def ranges_of(sizes: Int64s, step: int) -> list[tuple[int, int]]:
    """All partitions, in ranges of about `step` bytes."""
    return list(pairwise(sorted({0, *(np.flatnonzero(np.diff(sizes // step)) + 1).tolist(), PARTITIONS})))


def read_range(first: int, stop: int, runs: Sequence[Run]) -> list[WordCounts]:
    return [run.read(first, stop) for run in runs if run.index[0, first] < run.index[0, stop]]


def summed(runs: Sequence[Run], threads: int) -> Iterator[WordCounts]:
    """The distinct words of all runs with their total counts, a few partitions at a time."""
    step = min(max(_STEP_BYTES, len(runs) * _STEP_BYTES_PER_RUN), _MAX_STEP_BYTES)
    return ordered_map(lambda edges: sum_of(read_range(*edges, runs)), ranges_of(sizes_of(runs), step), threads)


def sum_of(tallies: Sequence[WordCounts]) -> WordCounts:
    """Ordered by hash, then by bytes."""
    words, counts = WordCounts.concatenate(tallies)
    hashes = hashes_of(words)
    order = np.argsort(hashes)
    order = order[: _sum_equal(words.text, words.offsets, hashes, order, counts)]
    if (np.diff(hashes[order]) == 0).any():
        order = np.array(sorted(order.tolist(), key=lambda word: (hashes[word], words[word])))
    return WordCounts(words, counts).take(order)


@kernel
def _sum_equal(text: Bytes, offsets: Int64s, hashes: Int64s, order: Int64s, counts: Int64s) -> int:
    """Keeps in `order` the first of each set of equal words, gives it their counts, and returns how many it kept.

    `hashes` and `counts` have an item for each word, and `order` lists the words by hash.
    """
    kept = 0
    for index in range(len(order)):
        word, earlier = order[index], kept - 1
        while earlier >= 0 and hashes[order[earlier]] == hashes[word]:
            if _same_word(text, offsets, order[earlier], word):
                counts[order[earlier]] += counts[word]
                break
            earlier -= 1
        else:
            order[kept] = word
            kept += 1
    return kept


@inline
def _same_word(text: Bytes, offsets: Int64s, left: int, right: int) -> bool:
    length = offsets[left + 1] - offsets[left]
    return length == offsets[right + 1] - offsets[right] and same_bytes(
        text, offsets[left], text, offsets[right], length
    )
