"""Runs that wait in memory or on disk. They are summed whenever that saves room, so both follow the distinct words."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
import xxhash

from tokenmill.counts.runs import PARTITIONS, MemoryRun, Run, WordCounts, read_range, sizes_of, sum_of, summed
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import writing
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Array, Int64s

INDEX_BYTES = 2 * (PARTITIONS + 1) * 8
MAX_FILES = 64  # Each holds a descriptor.

_SAMPLE_BYTES = 1 << 18
_WORTH_SUMMING = 2 / 3  # Each summing then removes a third of what it reads, so all of them read 3 times the input.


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
    """Holds up to `room` bytes of runs in memory, and the rest in files. Thread-safe."""

    def __init__(self, disk: Disk, room: int, threads: int, files: Iterable[RunFile] = ()) -> None:
        self._disk, self._room, self._threads = disk, room, threads
        self.files = list(files)
        self._held: list[MemoryRun] = []
        self._lock = threading.RLock()

    @property
    def runs(self) -> list[Run]:
        return [*_runs_in(self.files), *self._held]

    def add(self, tally: WordCounts) -> None:
        self._hold([MemoryRun.of(tally)])

    def absorb(self, other: "RunStore") -> None:
        self.files += other.files
        self._hold(other._held)

    def spill(self, keep: int = 0) -> None:
        """Writes what is in memory to disk, unless it sums to less than `keep` bytes."""
        with self._lock:
            if _repeat_words(self._held):
                self._held = list(map(MemoryRun.of, summed(self._held, self._threads)))
            if self._held and sizes_of(self._held)[-1] >= keep:
                self.files.append(self._write(self._held))
                self._held = []
            if _repeat_words(_runs_in(self.files)):
                self._sum_files(self.files)
            elif len(self.files) > MAX_FILES:
                self._sum_files(sorted(self.files, key=lambda file: file.size)[: MAX_FILES // 2])

    def _hold(self, runs: list[MemoryRun]) -> None:
        with self._lock:
            self._held += runs
            if sum(run.tally.nbytes + INDEX_BYTES for run in self._held) > self._room:
                self.spill(keep=self._room // 2)

    def _sum_files(self, files: list[RunFile]) -> None:
        total = self._write(map(MemoryRun.of, summed(_runs_in(files), self._threads)))
        self.files = [*(file for file in self.files if file not in files), total]
        for file in files:
            self._disk.discard(file)

    def _write(self, runs: Iterable[MemoryRun]) -> RunFile:
        file = self._disk.new_file()
        for run in runs:
            file.append(run)
        return file


def _runs_in(files: Iterable[RunFile]) -> list[Run]:
    return [run for file in files for run in file.runs]


def _repeat_words(runs: Sequence[Run]) -> bool:
    """Whether summing is worth it. Words fall into partitions by hash, so the first few are a fair sample."""
    if len(runs) < 2:
        return False
    sizes = sizes_of(runs)
    stop = min(int(sizes.searchsorted(_SAMPLE_BYTES)), PARTITIONS)
    distinct = sum_of(read_range(0, stop, runs)).nbytes / max(int(sizes[stop]), 1)
    return bool(distinct * sizes[-1] + INDEX_BYTES <= _WORTH_SUMMING * (sizes[-1] + INDEX_BYTES * len(runs)))
