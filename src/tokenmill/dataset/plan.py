"""Which stretches of a store go into which block, for the packings that respect documents.

A plan is made for one window of documents at a time, so making it takes the same memory for any store. Its file is a
row of int64: each window's arrays, a directory of their sizes, and a footer.
"""

import os
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from tokenmill import progress
from tokenmill.dataset.best_fit import NEW, Group, Step, pack
from tokenmill.errors import TokenmillError
from tokenmill.store.cache import cached
from tokenmill.store.reader import Reader, Span
from tokenmill.types import Int64s

VERSION = 1
WINDOW = 1 << 21  # Documents.
OPEN_WINDOWS = 8

_FOOTER = 3  # The version, the number of windows and the directory's checksum.
_NOTHING = np.empty(0, np.int64)


class _Window(NamedTuple):
    """First come the blocks that are cut from one document each, in order. Then come those that `pack` filled."""

    starts: Int64s  # The stretches of documents that are cut into blocks.
    lengths: Int64s
    first_blocks: Int64s  # Of each stretch and then of each group, and at the end the number of blocks.
    piece_starts: Int64s  # What is left of the documents, shortest first.
    steps: Int64s  # Flattened, as are the groups.
    groups: Int64s

    def spans(self, block: int, size: int) -> list[Span]:
        at = int(self.first_blocks.searchsorted(block, "right")) - 1
        within = block - self.first_blocks.item(at)
        if at < len(self.starts):
            return [(self.starts.item(at) + within * size, min(size, self.lengths.item(at) - within * size))]
        steps = self.steps.reshape(-1, len(Step._fields))
        step, skipped, _ = self.groups.reshape(-1, len(Group._fields))[at - len(self.starts)].tolist()
        spans: list[Span] = []
        while step != NEW:
            within += skipped
            step, skipped, length, each, first_piece = steps[step].tolist()
            first = first_piece + within * each
            spans[:0] = [(start, length) for start in self.piece_starts[first : first + each].tolist()]
        return spans


class Plan:
    """A plan on disk, mapped a window at a time. `kind` is `best-fit`, `document-drop` or `document-pad`."""

    def __init__(self, reader: Reader, size: int, kind: str, window: int) -> None:
        self._size = size
        name = f"{kind}-{size}-{window}-v{VERSION}.plan"
        self._path = cached(reader, name, lambda file: _write(file, reader, size, kind, window), _is_sound)
        directory = _directory(self._path)
        self._sizes = directory[:, 2:].tolist()
        self._offsets = [0, *accumulate(map(sum, self._sizes))]
        self._first_blocks = [0, *accumulate(directory[:, 0].tolist())]
        self.blocks, self.kept = self._first_blocks[-1], int(directory[:, 1].sum())
        self._window = lru_cache(OPEN_WINDOWS)(self._map)

    def spans(self, block: int) -> list[Span]:
        at = bisect_right(self._first_blocks, block) - 1
        return self._window(at).spans(block - self._first_blocks[at], self._size)

    def _map(self, at: int) -> _Window:
        sizes = self._sizes[at]
        try:
            numbers = np.asarray(np.memmap(self._path, "<i8", "r", 8 * self._offsets[at], sum(sizes)))
        except (OSError, ValueError) as error:
            raise TokenmillError(f"cannot read the plan {self._path}: {error}; open the store again") from error
        return _Window(*np.split(numbers, np.cumsum(sizes[:-1])))


def _write(file: BinaryIO, reader: Reader, size: int, kind: str, documents: int) -> None:
    rows = []
    with progress.phase("planning blocks", reader.documents, "documents") as phase:
        for starts, lengths in _documents(reader, documents):
            window, kept = _plan(starts, lengths, size, kind)
            for array in window:
                file.write(array.astype("<i8", copy=False).data)
            rows.append([window.first_blocks[-1], kept, *map(len, window)])
            phase.advance(len(lengths))
    directory = np.array(rows, "<i8").tobytes()
    file.write(directory + np.array([VERSION, len(rows), _checksum(directory)], "<i8").tobytes())


def _documents(reader: Reader, run: int) -> Iterator[tuple[Int64s, Int64s]]:
    position = 0
    for lengths in reader.lengths(run):
        starts = np.empty(len(lengths), np.int64)
        starts[0], starts[1:] = position, lengths[:-1]
        np.cumsum(starts, out=starts)
        position = int(starts[-1] + lengths[-1])
        yield starts, lengths


def _plan(starts: Int64s, lengths: Int64s, size: int, kind: str) -> tuple[_Window, int]:
    """A window, and the number of tokens in its blocks. Uses up its arguments."""
    cut = np.flatnonzero(lengths >= (1 if kind == "document-pad" else size))
    cut_starts, cut_lengths = starts[cut], lengths[cut]
    if kind != "document-pad":
        cut_lengths = cut_lengths // size * size
    blocks = (cut_lengths + (size - 1)) // size
    if kind != "best-fit":
        window = _Window(cut_starts, cut_lengths, _running_totals(blocks), _NOTHING, _NOTHING, _NOTHING)
        return window, int(cut_lengths.sum())
    kept = int(lengths.sum())
    starts[cut] += cut_lengths
    lengths[cut] -= cut_lengths
    order, distinct, counts = _sort(lengths)
    steps, groups = (np.array(rows, np.int64).ravel() for rows in pack(distinct, counts, size))
    blocks = np.concatenate([blocks, groups.reshape(-1, len(Group._fields))[:, -1]])
    return _Window(cut_starts, cut_lengths, _running_totals(blocks), starts[order], steps, groups), kept


def _sort(lengths: Int64s) -> tuple[Int64s, Int64s, Int64s]:
    """The stable order of the lengths that are not 0, their distinct values, and how often each occurs."""
    # The position in the low bits makes each key unique, so the fast unstable sort gives one answer on any machine.
    bits = len(lengths).bit_length()
    keys = lengths << bits
    keys |= np.arange(len(keys))
    keys.sort()
    keys = keys[keys.searchsorted(1 << bits) :]
    ordered = keys >> bits
    ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(keys))[: len(keys)]
    keys &= (1 << bits) - 1
    return keys, ordered[ends - 1], np.diff(ends, prepend=0)


def _running_totals(counts: Int64s) -> Int64s:
    return np.concatenate([[0], counts.cumsum()])


def _checksum(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) >> 1


def _directory(path: Path) -> Int64s:
    """A row for each window: its blocks, its tokens, and the sizes of its arrays. Raises ValueError if damaged."""
    width, total = 2 + len(_Window._fields), os.path.getsize(path) // 8
    version, windows, checksum = np.fromfile(path, "<i8", offset=8 * max(total - _FOOTER, 0)).tolist()
    start = total - _FOOTER - windows * width
    if version != VERSION or not 0 <= start <= total - _FOOTER:
        raise ValueError("the footer is wrong")
    directory = np.fromfile(path, "<i8", windows * width, offset=8 * start).reshape(windows, width)
    if checksum != _checksum(directory.tobytes()) or directory[:, 2:].sum() != start:
        raise ValueError("the directory is wrong")
    return directory


def _is_sound(path: Path) -> bool:
    try:
        _directory(path)
    except ValueError:
        return False
    return True
