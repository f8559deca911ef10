"""Takes the marks that `renderer.py` describes out of a batch, with no Python for each row."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.chat.renderer import AS_TEXT, COUNT, EDGE, HASH
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    bytes_equal,
    clear_lowest,
    copy_bytes,
    count_bits,
    load8,
    low_bits,
    lowest_bit,
)
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bytes, Int64s

HASH_DIGITS = 16

_EDGE, _AS_TEXT, _COUNT, _HASH = EDGE[0], AS_TEXT[0], COUNT[0], HASH[1]
_HASH_BYTES = len(HASH) + HASH_DIGITS
_HASH_OF_NOTHING = int(np.uint64(xxhash.xxh64_intdigest(b"")).astype(np.int64))


class Endings(NamedTuple):
    """What follows the text in each document of a batch."""

    stops: Int64s  # Where the text stops, and its counts or its hash begin.
    hashes: Int64s  # A row without messages has that of no text.
    figures: Counter[str]


class Unmarked(NamedTuple):
    """Text without its marks, and the places in it where they stood."""

    documents: Strings
    edges: Int64s
    as_text: Int64s  # The last byte of the first character of each escaped token.
    marked_edges: Int64s  # Where the edges stand in the marked text.


def read_endings(marked: Strings) -> Endings:
    stops, hashes, counts = np.empty(len(marked), np.int64), np.empty(len(marked), np.int64), padded(marked.size)
    size = _read_endings(marked.text, marked.offsets, stops, hashes, counts)
    figures = Counter(counts[:size].tobytes().split(COUNT)[1:])
    return Endings(stops, hashes, Counter({name.decode(): count for name, count in figures.items()}))


def remove_marks(text: Bytes, begins: Int64s, stops: Int64s) -> Unmarked:
    """Makes a document of each range of marked text."""
    documents = Strings(padded(int((stops - begins).sum())), np.zeros(len(begins) + 1, np.int64))
    edges, as_text, marked_edges = np.empty((3, count_marks(text, begins, stops)), np.int64)
    found, escaped = _copy_unmarked(
        text, begins, stops, documents.text, documents.offsets, edges, as_text, marked_edges
    )
    return Unmarked(documents, edges[:found], as_text[:escaped], marked_edges[:found])


@kernel
def _read_endings(text: Bytes, offsets: Int64s, stops: Int64s, hashes: Int64s, counts: Bytes) -> int:
    """Fills `stops` and `hashes` [documents], and copies all `counts`. Returns the size of that copy."""
    size = 0
    for document in range(len(stops)):
        begin, end = offsets[document], offsets[document + 1]
        value = _HASH_OF_NOTHING
        if end - begin >= _HASH_BYTES and _starts_hash(text, end - _HASH_BYTES):
            value = 0
            for at in range(end - HASH_DIGITS, end):  # "0" is 0x30 and "a" is 0x61, so bit 6 tells a letter.
                value = value << 4 | ((load8(text, at) & 15) + 9 * (load8(text, at) >> 6))
            end -= _HASH_BYTES
        stops[document], hashes[document] = end, value
        for position in range(begin, end, BLOCK):
            found = bytes_equal(text, position, _COUNT) & low_bits(end - position)
            if found:
                stop = stops[document] = position + lowest_bit(found)
                copy_bytes(counts, size, text, stop, end - stop)
                size += end - stop
                break
    return size


@kernel
def count_marks(text: Bytes, begins: Int64s, stops: Int64s) -> int:
    marks = 0
    for document in range(len(begins)):
        for position in range(begins[document], stops[document], BLOCK):
            marks += count_bits(bytes_between(text, position, _AS_TEXT, _EDGE) & low_bits(stops[document] - position))
    return marks


@inline
def _starts_hash(text: Bytes, position: int) -> bool:
    return load8(text, position) == _COUNT and load8(text, position + 1) == _HASH


@kernel
def _copy_unmarked(
    marked: Bytes,
    begins: Int64s,
    stops: Int64s,
    text: Bytes,
    offsets: Int64s,
    edges: Int64s,
    as_text: Int64s,
    marked_edges: Int64s,
) -> tuple[int, int]:
    """Fills the arrays of `Unmarked`. Returns the number of edges and of escaped tokens."""
    size = found = escaped = 0
    for document in range(len(begins)):
        done, stop = begins[document], stops[document]
        for position in range(done, stop, BLOCK):
            marks = bytes_between(marked, position, _AS_TEXT, _EDGE) & low_bits(stop - position)
            while marks:
                mark = position + lowest_bit(marks)
                marks = clear_lowest(marks)
                copy_bytes(text, size, marked, done, mark - done)
                size, done = size + mark - done, mark + 1
                if load8(marked, mark) == _EDGE:
                    edges[found], marked_edges[found] = size, mark
                    found += 1
                elif mark > begins[document]:  # A mark protects the character before it, unless that was cut off.
                    as_text[escaped] = size - 1
                    escaped += 1
        copy_bytes(text, size, marked, done, stop - done)
        size = offsets[document + 1] = size + stop - done
    return found, escaped
