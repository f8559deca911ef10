"""Rows of numbers that wait in temporary files, and come back in partitions that fit in memory.

The files are read with `pread`, also from kernels. Pages of a mapping would count as the process's own memory.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from llvmlite import ir

from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.files.local import cache_folder
from tokenmill.jit.intrinsics import unsigned
from tokenmill.jit.kernels import inline, kernel, operation
from tokenmill.types import Array, Int64s

POSITION_BITS = 44  # An address is a file descriptor, and below it a position in that file.
MAX_FILES = 16  # Of one `ScratchSpace`. Writes to one file take turns.
MIN_PARTITION_BITS, MAX_PARTITION_BITS = 8, 12  # Enough tasks for many cores; pieces that are worth a read.
MIN_TASK_ROWS = 64
MAX_TASKS = 4  # A partition has more rows than so many tasks only if most share a few keys.
FAILED = -1  # What a kernel gives when it cannot read.
HELD_BYTES = 1 << 19
MAX_READ = 1 << 30  # macOS refuses 2 GiB.
WORD = 8


class ScratchSpace:
    """Files without a name, which go when this does. Any thread may write and read."""

    def __init__(self, threads: int = 1) -> None:
        self._files: list[BinaryIO] = []
        count = min(threads, MAX_FILES)
        weakref.finalize(self, _close_all, self._files)
        try:
            self._files += (tempfile.TemporaryFile(dir=cache_folder()) for _ in range(count))  # noqa: SIM115
        except OSError as error:
            raise _cannot("write", error) from error
        self._ends = [file.fileno() << POSITION_BITS for file in self._files]
        self._turn, self._lock = 0, threading.Lock()
        self.start = self._ends[0]  # The address of the first file.

    def append(self, values: Array) -> int:
        """Gives their address."""
        write_at(address := self.allocate(values.nbytes), values)
        return address

    def allocate(self, size: int) -> int:
        """Gives the address of so many bytes."""
        with self._lock:
            self._turn = (self._turn + 1) % len(self._ends)
            address = self._ends[self._turn]
            self._ends[self._turn] += size
        return address


def write_at(address: int, values: Array) -> None:
    (descriptor, position), rest = divmod(address, 1 << POSITION_BITS), values.reshape(-1).view(np.uint8)
    try:
        while len(rest):
            count = os.pwrite(descriptor, rest.data, position)
            rest, position = rest[count:], position + count
    except OSError as error:
        raise _cannot("write", error) from error


def read_at(address: int, count: int, dtype: Any) -> Array:
    """What was never written is zeros."""
    (descriptor, position), values = divmod(address, 1 << POSITION_BITS), np.empty(count, dtype)
    rest = values.view(np.uint8)
    try:
        while len(rest) and (size := os.preadv(descriptor, [rest.data], position)):
            rest, position = rest[size:], position + size
    except OSError as error:
        raise _cannot("read", error) from error
    rest[:] = 0
    return values


def require_read(result: int) -> int:
    """A kernel's result, unless it is `FAILED`."""
    if result == FAILED:
        raise _cannot("read", OSError("the system refused"))
    return result


@operation
def fetch_some(builder: Any, address: Any, size: Any, target: Any, at: Any) -> Any:
    """One `pread` of up to `size` bytes. Gives their number, or -1."""
    descriptor = builder.lshr(address, address.type(POSITION_BITS))
    position = builder.and_(address, address.type((1 << POSITION_BITS) - 1))
    arguments = [builder.trunc(descriptor, ir.IntType(32)), target.span(at, size), size, position]
    kind = ir.FunctionType(size.type, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get("pread") or ir.Function(builder.module, kind, "pread"), arguments)


@inline
def fetch(address: int, size: int, target: Array, at: int) -> bool:
    """Copies `size` bytes to the byte `at` of `target`. Gives False if it cannot."""
    while size > 0:
        count = fetch_some(address, min(size, MAX_READ), target, at)
        if count <= 0:
            return False
        address, at, size = address + count, at + count, size - count
    return True


class SpilledArray:
    """An array that is appended to, and then read in slices. A small one holds no file open."""

    def __init__(self, dtype: Any) -> None:
        self._space: ScratchSpace | None = None
        self._held, self._count = np.empty(0, dtype), 0

    def append(self, values: Array) -> None:
        self._count += len(values)
        if not self._space and self._count * values.itemsize <= HELD_BYTES:
            self._held = np.concatenate([self._held, values])
            return
        self._space = self._space or ScratchSpace()
        self._space.append(self._held)
        self._space.append(values)
        self._held = values[:0].copy()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, which: slice) -> Array:
        if not self._space:
            return self._held[which]
        first, stop, _ = which.indices(self._count)
        return read_at(self._space.start + first * self._held.itemsize, max(stop - first, 0), self._held.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)


def rows_for_task(resources: Resources) -> int:
    """Rows of two numbers that one thread handles at once, with a copy and a table, inside its share of the budget."""
    return max(resources.batch_bytes // WORD, 1)


class Partition(NamedTuple):
    """The rows whose keys lie from `low` up to `high`, in no certain order."""

    space: ScratchSpace  # Its files stay open for as long as this may be read.
    runs: Int64s  # Their addresses.
    bounds: tuple[int, int]  # Its first range of keys in each run, and the one past its last.
    low: int
    high: int
    width: int
    rows: int

    def read(self) -> Int64s:
        rows = np.empty((self.rows, self.width), np.int64)
        places = np.empty(2, np.int64)
        return rows[: require_read(_gather(self.runs, *self.bounds, self.width, places, rows.reshape(-1)))]

    def pieces(self, limit: int) -> Iterator["Partition"]:
        """Its rows by groups of runs, each of which ends once it has `limit`."""
        places, first, rows = np.empty(2, np.int64), 0, 0
        for stop in range(1, len(self.runs) + 1):
            rows += require_read(_gather(self.runs[stop - 1 : stop], *self.bounds, self.width, places, places[:0]))
            if rows >= limit or (rows and stop == len(self.runs)):
                yield self._replace(runs=self.runs[first:stop], rows=rows)
                first, rows = stop, 0


class Spill:
    """Takes rows on any threads. The first number of a row is its key, from `low` up to `high`.

    Each `add` writes a run: its rows by ranges of keys, after the byte at which each range starts. A partition is some
    neighbouring ranges of every run.
    """

    def __init__(self, width: int, low: int, high: int, expected: int, resources: Resources) -> None:
        """About `expected` rows will come."""
        self._width, self._low, self._high, self._resources = width, low, high, resources
        self._limit = max(2 * rows_for_task(resources) // width, 1)
        bits = min(max((expected // self._limit).bit_length(), MIN_PARTITION_BITS), MAX_PARTITION_BITS)
        self._shift = max((high - low - 1).bit_length() - bits, 0)
        self._counts = np.zeros((max(high - low - 1, 0) >> self._shift) + 1, np.int64)
        self._space, self._runs, self._lock = ScratchSpace(resources.threads), list[int](), threading.Lock()

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, rows: Int64s) -> None:
        if not len(rows):
            return
        run = np.empty(len(self._counts) + 1 + rows.size, np.int64)
        starts, ordered = np.split(run, [len(self._counts) + 1])
        distribute(rows.reshape(-1), self._width, self._low, self._shift, starts, ordered)
        counts = np.diff(starts)
        starts[:] = WORD * (len(starts) + self._width * starts)
        address = self._space.append(run)
        with self._lock:
            self._counts += counts
            self._runs.append(address)

    def partitions(self, is_divisible: bool = True) -> Iterator[Partition]:
        """By ascending keys."""
        runs = np.array(self._runs, np.int64)
        totals = self._counts.cumsum()
        step = min(max(len(self) >> MIN_PARTITION_BITS, MIN_TASK_ROWS), self._limit)
        edges = np.flatnonzero(np.diff(totals // step, prepend=0)) + 1
        for first, stop in pairwise(sorted({0, *edges.tolist(), len(totals)})):
            low, high = (min(self._low + (at << self._shift), self._high) for at in (first, stop))
            whole = Partition(
                self._space, runs, (first, stop), low, high, self._width, int(self._counts[first:stop].sum())
            )
            if whole.rows > MAX_TASKS * self._limit and high - low > 1 and is_divisible:
                part = self._divide(whole)
                yield from part.partitions(8 * int(part._counts.max()) < 7 * len(part))  # Equal keys never part.
            elif whole.rows:
                yield whole

    def _divide(self, whole: Partition) -> "Spill":
        """With few files, since the partitions of many such may be waiting."""
        part = Spill(self._width, whole.low, whole.high, whole.rows, replace(self._resources, threads=2))
        list(ordered_map(lambda piece: part.add(piece.read()), whole.pieces(self._limit), self._resources.threads))
        return part


@kernel
def distribute(rows: Int64s, width: int, low: int, shift: int, starts: Int64s, out: Int64s) -> None:
    """A stable counting sort by `(key - low) >> shift`. Fills `starts` with each range's first row, and the end."""
    for at in range(len(starts)):
        starts[at] = 0
    for row in range(len(rows) // width):
        starts[unsigned((rows[unsigned(row * width)] - low) >> shift)] += 1
    for at in range(1, len(starts)):
        starts[at] += starts[at - 1]
    for row in range(len(rows) // width - 1, -1, -1):
        place = unsigned((rows[unsigned(row * width)] - low) >> shift)
        starts[place] -= 1
        target = starts[place] * width
        for column in range(width):
            out[unsigned(target + column)] = rows[unsigned(row * width + column)]


@kernel
def _gather(runs: Int64s, first: int, stop: int, width: int, places: Int64s, out: Int64s) -> int:
    """Reads the ranges `first` to `stop` of each run, and gives their rows. With an empty `out`, it only counts."""
    size = 0
    for run in runs:
        if not (fetch(run + first * WORD, WORD, places, 0) and fetch(run + stop * WORD, WORD, places, WORD)):
            return FAILED
        if len(out) and not fetch(run + places[0], places[1] - places[0], out, size):
            return FAILED
        size += places[1] - places[0]
    return size // (width * WORD)


def _close_all(files: list[BinaryIO]) -> None:
    for file in files:
        file.close()


def _cannot(verb: str, error: OSError) -> TokenmillError:
    return TokenmillError(
        f"cannot {verb} temporary files in {cache_folder()}: {error.strerror or error}; "
        "make room, or set TOKENMILL_CACHE to another folder, and rerun"
    )
