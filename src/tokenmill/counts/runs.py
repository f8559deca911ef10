"""External aggregation of counts: the runs that hash tables spill, in memory or on disk, and their exact sum.

A run is grouped by the top bits of its words' hashes, so the same few partitions of every run can be summed on their
own. The sum is ordered by hash, and so does not depend on how the corpus fell into runs. Runs are summed whenever that
saves space, so memory and disk follow the number of distinct words.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.files.local import writing
from tokenmill.jit.intrinsics import low_bits
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.hashing import hash_strings, same_bytes
from tokenmill.text.strings import Strings, offsets_of, padded
from tokenmill.types import Array, Bytes, Int64s

PARTITIONS = 1 << 10
WORD_OVERHEAD = 16  # Its offset and its count.

_PARTITION_SHIFT = 63 - 10
_STEP_BYTES = 2 << 20  # Summed at a time: small enough for the processor's cache.
_STEP_BYTES_PER_RUN = 1 << 16  # With many runs, fewer and larger reads matter more.
_MAX_STEP_BYTES = 8 << 20

INDEX_BYTES = 2 * (PARTITIONS + 1) * 8
MAX_FILES = 64  # Each holds a descriptor.

_SAMPLE_BYTES = 1 << 18
_WORTH_SUMMING = 2 / 3  # Each summing then removes a third of what it reads, so all of them read 3 times the input.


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
        partitions = (hash_strings(tally.words) >> _PARTITION_SHIFT).astype(np.uint16)
        tally = tally.take(np.argsort(partitions, kind="stable"))
        firsts = offsets_of(np.bincount(partitions, minlength=PARTITIONS))
        return cls(tally, np.stack([firsts, tally.words.offsets[firsts]]))

    def read(self, first: int, stop: int) -> WordCounts:
        return self.tally.slice(self.index[0, first], self.index[0, stop])


def sum_partition_sizes(runs: Sequence[Run]) -> Int64s:
    """The bytes of all runs before each partition, and after the last."""
    return sum((run.index[1] + WORD_OVERHEAD * run.index[0] for run in runs), np.zeros(PARTITIONS + 1, np.int64))


def group_partitions(sizes: Int64s, step: int) -> list[tuple[int, int]]:
    """All partitions, in ranges of about `step` bytes."""
    return list(pairwise(sorted({0, *(np.flatnonzero(np.diff(sizes // step)) + 1).tolist(), PARTITIONS})))


def read_range(first: int, stop: int, runs: Sequence[Run]) -> list[WordCounts]:
    return [run.read(first, stop) for run in runs if run.index[0, first] < run.index[0, stop]]


def sum_runs(runs: Sequence[Run], threads: int) -> Iterator[WordCounts]:
    """The distinct words of all runs with their total counts, a few partitions at a time."""
    step = min(max(_STEP_BYTES, len(runs) * _STEP_BYTES_PER_RUN), _MAX_STEP_BYTES)
    return ordered_map(
        lambda edges: sum_tallies(read_range(*edges, runs)), group_partitions(sum_partition_sizes(runs), step), threads
    )


def sum_tallies(tallies: Sequence[WordCounts]) -> WordCounts:
    """Ordered by hash, then by bytes."""
    words, counts = WordCounts.concatenate(tallies)
    hashes = hash_strings(words)
    order = np.empty(len(hashes), np.int64)
    _sort_roughly(hashes, np.zeros(len(hashes) + 2, np.int64), order)
    order = order[: _sum_equal(words.text, words.offsets, hashes, order, counts)]
    if (np.diff(hashes[order]) == 0).any():
        order = np.array(sorted(order.tolist(), key=lambda word: (hashes[word], words[word])))
    return WordCounts(words, counts).take(order)


@kernel
def _sort_roughly(hashes: Int64s, ends: Int64s, order: Int64s) -> None:
    """A counting sort into as many ranges as there are hashes. They are spread evenly, so few share a range."""
    least, most, shift = low_bits(63), 0, 0
    for hashed in hashes:
        least, most = min(least, hashed), max(most, hashed)
    while (most - least) >> shift > len(hashes):
        shift += 1
    for hashed in hashes:
        ends[((hashed - least) >> shift) + 1] += 1
    for index in range(1, len(ends)):
        ends[index] += ends[index - 1]
    for word in range(len(hashes)):
        order[ends[(hashes[word] - least) >> shift]] = word
        ends[(hashes[word] - least) >> shift] += 1


@kernel
def _sum_equal(text: Bytes, offsets: Int64s, hashes: Int64s, order: Int64s, counts: Int64s) -> int:
    """Keeps in `order` the first of each set of equal words, gives it their counts, and returns how many it kept.

    `hashes` and `counts` have an item for each word. `order` lists the words roughly by hash, and in the end exactly.
    """
    kept = 0
    for index in range(len(order)):
        word, place = order[index], kept
        while place and hashes[order[place - 1]] > hashes[word]:
            place -= 1
        earlier = place - 1
        while earlier >= 0 and hashes[order[earlier]] == hashes[word]:
            if _is_same_word(text, offsets, order[earlier], word):
                counts[order[earlier]] += counts[word]
                break
            earlier -= 1
        else:
            for later in range(kept, place, -1):
                order[later] = order[later - 1]
            order[place] = word
            kept += 1
    return kept


@inline
def _is_same_word(text: Bytes, offsets: Int64s, left: int, right: int) -> bool:
    length = offsets[left + 1] - offsets[left]
    return length == offsets[right + 1] - offsets[right] and same_bytes(
        text, offsets[left], text, offsets[right], length
    )


class RunFile:
    """Runs one after another, each as its index, counts, offsets and text. Any threads may read it."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self.path, self.size, self.checksum = file, path, 0, xxhash.xxh3_64()
        self._starts: list[tuple[int, Int64s]] = []
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    @property
    def runs(self) -> list["StoredRun"]:
        return [StoredRun(self, start, index) for start, index in self._starts]

    def append(self, run: MemoryRun) -> "StoredRun":
        words, start = run.tally.words, self.size
        with self._lock, writing(self.path):
            self.file.seek(start)
            for array in (run.index, run.tally.counts, words.offsets, words.text[: words.size]):
                self.checksum.update(array.data)
                self.file.write(array.data)
            self.file.flush()
            self.size = self.file.tell()
        self._starts.append((start, run.index))
        return StoredRun(self, start, run.index)

    def find_runs(self, size: int) -> None:
        """Takes in the `size` bytes that an earlier process wrote, once their checksum is known to be right."""
        while self.size < size:
            index = np.empty((2, PARTITIONS + 1), np.int64)
            self.read_into(index, self.size)
            self._starts.append((self.size, index))
            self.size += INDEX_BYTES + 8 * (2 * int(index[0, -1]) + 1) + int(index[1, -1])

    def read_into(self, array: Array, position: int) -> None:
        with self._lock:
            self.file.seek(position)
            if self.file.readinto(array.data.cast("B")) != array.nbytes:  # type: ignore[attr-defined]
                raise TokenmillError(f"{self.path} is cut short; delete its folder and rerun")


@dataclass(frozen=True, eq=False)
class StoredRun:
    file: RunFile
    start: int
    index: Int64s

    def read(self, first: int, stop: int) -> WordCounts:
        (first_word, stop_word), (first_byte, stop_byte) = self.index[:, [first, stop]].tolist()
        counts_at = self.start + INDEX_BYTES
        offsets_at = counts_at + 8 * int(self.index[0, -1])
        text_at = offsets_at + 8 * int(self.index[0, -1] + 1)
        counts, offsets = np.empty(stop_word - first_word, np.int64), np.empty(stop_word - first_word + 1, np.int64)
        text = padded(stop_byte - first_byte)
        self.file.read_into(counts, counts_at + 8 * first_word)
        self.file.read_into(offsets, offsets_at + 8 * first_word)
        self.file.read_into(text[: stop_byte - first_byte], text_at + first_byte)
        return WordCounts(Strings(text, offsets - first_byte), counts)

    def __reduce__(self) -> tuple[type[MemoryRun], tuple[WordCounts, Int64s]]:
        """Dask moves results when it retires a worker."""
        return MemoryRun, (self.read(0, PARTITIONS), self.index)


class Disk(Protocol):
    def new_file(self) -> RunFile: ...

    def discard(self, file: RunFile) -> None: ...


@dataclass(frozen=True)
class TemporaryFiles:
    """Files without a name, which the system removes however the process ends."""

    folder: Path

    def new_file(self) -> RunFile:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            return RunFile(tempfile.TemporaryFile(dir=self.folder), self.folder)

    def discard(self, file: RunFile) -> None:
        """It goes with the last reference to it."""


class RunStore:
    """Holds up to `capacity` bytes of runs in memory, and the rest in files. Thread-safe."""

    def __init__(self, disk: Disk, capacity: int, threads: int, files: Iterable[RunFile] = ()) -> None:
        self._disk, self._capacity, self._threads = disk, capacity, threads
        self.files = list(files)
        self._in_memory: list[MemoryRun] = []
        self._lock = threading.RLock()

    @property
    def runs(self) -> list[Run]:
        return [*_list_runs(self.files), *self._in_memory]

    def add(self, tally: WordCounts) -> None:
        self._keep_in_memory([MemoryRun.of(tally)])

    def absorb(self, other: "RunStore") -> None:
        self.files += other.files
        self._keep_in_memory(other._in_memory)

    def spill(self, keep: int = 0) -> None:
        """Writes what is in memory to disk, unless it sums to less than `keep` bytes."""
        with self._lock:
            if _is_worth_summing(self._in_memory):
                self._in_memory = list(map(MemoryRun.of, sum_runs(self._in_memory, self._threads)))
            if self._in_memory and sum_partition_sizes(self._in_memory)[-1] >= keep:
                self.files.append(self._write(self._in_memory))
                self._in_memory = []
            if _is_worth_summing(_list_runs(self.files)):
                self._sum_files(self.files)
            elif len(self.files) > MAX_FILES:
                self._sum_files(sorted(self.files, key=lambda file: file.size)[: MAX_FILES // 2])

    def _keep_in_memory(self, runs: list[MemoryRun]) -> None:
        with self._lock:
            self._in_memory += runs
            if sum(run.tally.nbytes + INDEX_BYTES for run in self._in_memory) > self._capacity:
                self.spill(keep=self._capacity // 2)

    def _sum_files(self, files: list[RunFile]) -> None:
        total = self._write(map(MemoryRun.of, sum_runs(_list_runs(files), self._threads)))
        self.files = [*(file for file in self.files if file not in files), total]
        for file in files:
            self._disk.discard(file)

    def _write(self, runs: Iterable[MemoryRun]) -> RunFile:
        file = self._disk.new_file()
        for run in runs:
            file.append(run)
        return file


def _list_runs(files: Iterable[RunFile]) -> list[Run]:
    return [run for file in files for run in file.runs]


def _is_worth_summing(runs: Sequence[Run]) -> bool:
    """Whether summing is worth it. Words fall into partitions by hash, so the first few are a fair sample."""
    if len(runs) < 2:
        return False
    sizes = sum_partition_sizes(runs)
    stop = min(int(sizes.searchsorted(_SAMPLE_BYTES)), PARTITIONS)
    distinct = sum_tallies(read_range(0, stop, runs)).nbytes / max(int(sizes[stop]), 1)
    return bool(distinct * sizes[-1] + INDEX_BYTES <= _WORTH_SUMMING * (sizes[-1] + INDEX_BYTES * len(runs)))
