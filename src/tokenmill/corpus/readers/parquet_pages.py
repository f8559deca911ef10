"""How large a Parquet file's pages and rows are. Arrow holds a page whole, and has no way to ask beforehand."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from heapq import nlargest
from io import BytesIO
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

_DICTIONARY = 2  # A kind of page.
_INDEXED, _PREFIXED = (2, 8), 7  # Encodings in which a value refers to the dictionary, or to the value before.
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12  # The types of Thrift's compact protocol that have a payload here.
_DATA_V1, _DICTIONARY_HEADER, _DATA_V2 = 5, 7, 8  # Fields of a page's header.
_HEADER_BYTES = 1 << 14  # Read at once. A header is longer only if it has very long statistics.
_LENGTH_BYTES = 4  # Before each string of a dictionary.


class _Page(NamedTuple):
    kind: int
    unpacked: int
    packed: int
    values: int
    encoding: int
    start: int  # Of its packed bytes in the file.


def span_of(chunk: Any) -> tuple[int, int]:
    """Where a column chunk starts and ends in its file."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


class ColumnPages:
    """The headers of a column chunk's pages, or of the first `count`."""

    def __init__(self, source: Any, chunk: Any, count: int | None = None) -> None:
        self._source, self._chunk = source, chunk
        self._pages = list(islice(_pages_of(source, chunk), count))

    @property
    def memory(self) -> int:
        """Arrow keeps a copy of the dictionary, and a buffer each for a page's packed and unpacked bytes.

        A buffer that grows is there twice for a moment. And a few decoded rows may be as long as their whole page.
        """
        dictionary = sum(page.unpacked for page in self._pages if page.kind == _DICTIONARY)
        largest = nlargest(2, (page.unpacked for page in self._pages))
        return dictionary + sum(largest + largest[:1]) + 2 * max((page.packed for page in self._pages), default=0)

    def rows_within(self, room: int, rows: int, wanted: int) -> int:
        """How many of the `rows`, up to `wanted`, decode to at most `room` bytes and a page, wherever they start.

        A page of 2 MB with 4 values allows 32 rows in 16 MB. If rows are lists, any one may fill its page.
        """
        data = [page for page in self._pages if page.kind != _DICTIONARY]
        row_bytes, in_list = 0, self._chunk.num_values > rows
        if self._chunk.total_uncompressed_size > room:
            row_bytes = max((page.unpacked // (1 if in_list else max(page.values, 1)) for page in data), default=0)
        for page in self._pages:
            if page.encoding == _PREFIXED:
                row_bytes = max(row_bytes, page.unpacked)
            elif page.kind == _DICTIONARY and self._chunk.physical_type == "BYTE_ARRAY":
                uses = sum(each.values for each in data if each.encoding in _INDEXED)
                repeats = uses - page.values if uses >= page.values else uses
                if min(repeats, wanted) * page.unpacked > room:  # Only repeats decode to more than the dictionary.
                    row_bytes = max(row_bytes, self._longest_in(page) * -(-self._chunk.num_values // max(rows, 1)))
        return max(min(room // max(row_bytes, 1), wanted), 1)

    def _longest_in(self, dictionary: _Page) -> int:
        """Its longest string; or its size, if it cannot be unpacked here."""
        self._source.seek(dictionary.start)
        content, codec = self._source.read_buffer(dictionary.packed), self._chunk.compression.lower()
        if codec != "uncompressed":
            try:
                content = pa.decompress(content, dictionary.unpacked, "lz4_raw" if codec == "lz4" else codec)
            except (pa.ArrowException, OSError, ValueError):
                return dictionary.unpacked
        strings, at, longest = memoryview(content), 0, 0
        while len(strings) - at > longest:
            length = int.from_bytes(strings[at : at + _LENGTH_BYTES], "little")
            at, longest = at + _LENGTH_BYTES + length, max(longest, length)
        return min(longest, dictionary.unpacked)


def page_memory(source: Any, chunks: Sequence[Any], count: int | None = None) -> int:
    """What Arrow holds to read some column chunks side by side, judged by their first `count` pages."""
    return sum(ColumnPages(source, chunk, count).memory for chunk in chunks)


def most_page_memory(chunk: Any) -> int:
    """What `page_memory` cannot pass: that of a chunk which is one dictionary."""
    return int(3 * chunk.total_uncompressed_size + 2 * chunk.total_compressed_size)


def _pages_of(source: Any, chunk: Any) -> Iterator[_Page]:
    """Damage only ends the list: reading will report it."""
    position, end = span_of(chunk)
    with suppress(LookupError, TypeError, ValueError, OverflowError, RecursionError):
        while 0 <= position < end:
            header, start = _read_header(source, position, end)
            own = header.get(_DATA_V1) or header.get(_DICTIONARY_HEADER) or header.get(_DATA_V2) or {}
            page = _Page(
                header[1], header[2], header[3], own.get(1, 0), own.get(4 if _DATA_V2 in header else 2, 0), start
            )
            position = start + page.packed
            if position <= end and page.unpacked <= chunk.total_uncompressed_size:
                yield page


def _read_header(source: Any, position: int, end: int, size: int = _HEADER_BYTES) -> tuple[dict[int, Any], int]:
    """The header's fields, and where it ends."""
    source.seek(position)
    buffer = BytesIO(source.read(min(size, end - position)))
    try:
        return _read_struct(buffer), position + buffer.tell()
    except IndexError:
        if size >= min(end - position, _HEADER_BYTES << 10):  # Arrow gives up there too.
            raise
        return _read_header(source, position, end, size << 5)


def _read_struct(file: BytesIO) -> dict[int, Any]:
    """Its integers and structs, by field. A field's first byte has its type, and above that its number's rise."""
    fields, number = dict[int, Any](), 0
    while first := file.read(1)[0]:
        kind, number = first & 0x0F, number + (first >> 4) if first >> 4 else _varint(file) >> 1
        if kind in _INTEGERS:
            fields[number] = _varint(file) >> 1  # The lowest bit is the sign.
        elif kind == _BINARY:
            file.seek(_varint(file), 1)
        elif kind == _STRUCT:
            fields[number] = _read_struct(file)
    return fields


def _varint(file: BytesIO) -> int:
    """Seven bits a byte, the lowest first, and the eighth says that more follow: AC 02 is 0x2C + (2 << 7), or 300."""
    byte = file.read(1)[0]
    return byte & 0x7F | (_varint(file) << 7 if byte & 0x80 else 0)
