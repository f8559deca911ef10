"""Megatron's `.idx` file, which says where the documents of a `.bin` file of bare ids begin."""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tokenmill.types import Array, Int64s

MAX_SEQUENCE = 2**31 - 1  # Lengths are int32, so a longer document is stored as several sequences.

HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type of the ids, sequences, documents + 1.
MAGIC = b"MMIDIDX\0\0"
TYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}  # 6 and 7 are floats.


def index_bytes(runs: Callable[[], Iterable[Int64s]], dtype: str, longest: int = MAX_SEQUENCE) -> Iterator[memoryview]:
    """The file, piece by piece. `runs()` yields the documents' lengths, and is called once for each section."""
    sequences = documents = 0
    for lengths in runs():
        sequences += int(_sequence_counts(lengths, longest).sum())
        documents += len(lengths)
    yield memoryview(HEADER.pack(MAGIC, 1, TYPE_CODES[dtype], sequences, documents + 1))
    for lengths in runs():
        yield _sequence_lengths(lengths, longest).astype("<i4").data
    yield from _starts(_sequence_lengths(lengths, longest) * np.dtype(dtype).itemsize for lengths in runs())
    yield from _starts(_sequence_counts(lengths, longest) for lengths in runs())
    yield memoryview(struct.pack("<q", sequences))


def _sequence_counts(lengths: Int64s, longest: int) -> Int64s:
    return (lengths + (longest - 1)) // longest


def _sequence_lengths(lengths: Int64s, longest: int) -> Int64s:
    lengths = lengths[lengths > 0]
    if lengths.max(initial=0) <= longest:
        return lengths
    counts = _sequence_counts(lengths, longest)
    sequences = np.full(counts.sum(), longest, np.int64)
    sequences[counts.cumsum() - 1] = lengths - (counts - 1) * longest
    return sequences


def _starts(runs: Iterable[Int64s]) -> Iterator[memoryview]:
    total = 0
    for sizes in runs:
        yield (sizes.cumsum() - sizes + total).astype("<i8", copy=False).data
        total += int(sizes.sum())


class Index:
    """A view of a file's bytes, for a `.bin` file of `tokens` ids. Nothing is read until it is asked for."""

    def __init__(self, content: Any, dtype: str, tokens: int) -> None:
        *_, sequences, boundaries = HEADER.unpack_from(content)
        self._lengths = np.frombuffer(content, "<i4", sequences, HEADER.size)
        self._byte_starts = np.frombuffer(content, "<i8", sequences, HEADER.size + 4 * sequences)
        self._first_sequences = np.frombuffer(content, "<i8", boundaries, HEADER.size + 12 * sequences)
        self._itemsize, self._tokens = np.dtype(dtype).itemsize, tokens

    @classmethod
    def of_empty(cls, documents: int) -> "Index":
        """For documents that have no ids, and so no file."""
        index = cls(HEADER.pack(MAGIC, 1, 0, 0, 0), "uint8", 0)
        index._first_sequences = np.broadcast_to(np.int64(0), documents + 1)
        return index

    def start(self, document: int) -> int:
        """The position of a document's first id. For the one past the last, it is the number of ids."""
        sequence = self._first_sequences.item(document)
        return self._byte_starts.item(sequence) // self._itemsize if sequence < len(self._lengths) else self._tokens

    def document_at(self, position: int) -> int:
        """The document that holds an id. The arrays are not aligned, so NumPy's own search would copy them."""
        return bisect_right(range(len(self._first_sequences)), position, key=self.start) - 1

    def cuts(self, start: int, stop: int) -> Int64s:
        """The lengths of the stretches into which the starts of documents cut the ids `start` to `stop`."""
        first, last = self.document_at(start), self.document_at(stop - 1)
        if first == last:
            return np.array([stop - start])
        lengths = self.lengths(first, last + 1)
        lengths[0] -= start - self.start(first)
        lengths[-1] -= self.start(last + 1) - stop
        return lengths[lengths > 0]

    def lengths(self, first: int, stop: int) -> Int64s:
        """The ids in each of the documents `first` to `stop`."""
        bounds: Array = self._first_sequences[first : stop + 1]
        sequences = self._lengths[bounds[0] : bounds[-1]].astype(np.int64)
        has_ids = bounds[1:] > bounds[:-1]
        if len(sequences) == np.count_nonzero(has_ids):  # Each document that has ids has one sequence.
            if len(sequences) == stop - first:
                return sequences
            lengths = np.zeros(stop - first, np.int64)
            lengths[has_ids] = sequences
            return lengths
        starts: Int64s = np.concatenate([[0], sequences.cumsum()])[bounds - bounds[0]]
        return starts[1:] - starts[:-1]
