"""Counts that have left a table: runs, in memory or on disk, and their exact sum.

A run is grouped by the top bits of its words' hashes, so the same few partitions of every run can be summed on their
own. The sum is ordered by hash, and so does not depend on how the corpus fell into runs.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.decorators import inline, kernel
from tokenmill.storage.files import writing
from tokenmill.text.hashing import hashes_of, same_bytes
from tokenmill.text.strings import Strings, offsets_of, padded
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


class RunFile:
    """Runs one after another, each as its index, counts, offsets and text. Thread-safe."""

    def __init__(self, file: BinaryIO, name: object) -> None:
        self._file, self._name = file, name
        self._lock = threading.Lock()
        self._checksum = xxhash.xxh3_64()
        weakref.finalize(self, file.close)

    @classmethod
    def temporary(cls, folder: Path) -> "RunFile":
        """A file without a name, which the system removes however the process ends."""
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            return cls(tempfile.TemporaryFile(dir=folder, buffering=0), folder)

    def append(self, run: MemoryRun) -> "StoredRun":
        words = run.tally.words
        with self._lock, writing(self._name):
            start = self._file.seek(0, os.SEEK_END)
            for array in (run.index, run.tally.counts, words.offsets, words.text[: words.size]):
                rest = array.data.cast("B")
                self._checksum.update(rest)
                while len(rest):
                    rest = rest[self._file.write(rest) :]
        return StoredRun(self, start, run.index)

    def run_at(self, start: int) -> "StoredRun":
        index = np.empty((2, PARTITIONS + 1), np.int64)
        self.read_into(index, start)
        return StoredRun(self, start, index)

    def read_into(self, array: Array, position: int) -> None:
        rest = array.data.cast("B")
        with self._lock:
            self._file.seek(position)
            while len(rest):
                if not (count := self._file.readinto(rest)):  # type: ignore[attr-defined]
                    raise TokenmillError(f"{self._name} is cut short; delete its folder and rerun")
                rest = rest[count:]

    def sync(self) -> tuple[int, str]:
        """Makes sure that all is on disk, and returns its size and checksum."""
        with self._lock, writing(self._name):
            os.fsync(self._file.fileno())
            return self._file.seek(0, os.SEEK_END), self._checksum.hexdigest()

    def read_through(self) -> None:
        """Takes what an earlier process wrote into the checksum."""
        self._file.seek(0)
        while piece := self._file.read(_STEP_BYTES):
            self._checksum.update(piece)


@dataclass(frozen=True, eq=False)
class StoredRun:
    file: RunFile
    start: int
    index: Int64s

    def read(self, first: int, stop: int) -> WordCounts:
        (first_word, stop_word), (first_byte, stop_byte) = self.index[:, [first, stop]].tolist()
        counts_at = self.start + self.index.nbytes
        offsets_at = counts_at + 8 * int(self.index[0, -1])
        text_at = offsets_at + 8 * int(self.index[0, -1] + 1)
        counts, offsets = np.empty(stop_word - first_word, np.int64), np.empty(stop_word - first_word + 1, np.int64)
        text = padded(stop_byte - first_byte)
        self.file.read_into(counts, counts_at + 8 * first_word)
        self.file.read_into(offsets, offsets_at + 8 * first_word)
        self.file.read_into(text[: stop_byte - first_byte], text_at + first_byte)
        return WordCounts(Strings(text, offsets - first_byte), counts)


def summed(runs: Sequence[Run], threads: int) -> Iterator[WordCounts]:
    """The distinct words of all runs with their total counts, a few partitions at a time."""
    nbytes = sum((run.index[1] + WORD_OVERHEAD * run.index[0] for run in runs), np.zeros(PARTITIONS + 1, np.int64))
    step = min(max(_STEP_BYTES, len(runs) * _STEP_BYTES_PER_RUN), _MAX_STEP_BYTES)
    edges = sorted({0, *(np.flatnonzero(np.diff(nbytes // step)) + 1).tolist(), PARTITIONS})
    return ordered_map(lambda edge: sum_of([run.read(*edge) for run in runs]), pairwise(edges), threads)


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
    """Keeps in `order` the first of each set of equal words, gives it their counts, and returns how many it kept."""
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
