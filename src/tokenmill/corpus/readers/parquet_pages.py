"""How large a Parquet file's pages are. Arrow holds a page whole, and has no way to ask its size beforehand."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from heapq import nlargest
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

MOST_PER_BYTE = 4  # No row group takes more to read, for each of its unpacked bytes.

_DICTIONARY = 2  # A kind of page.
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12  # The types of Thrift's compact protocol that have a payload here.


class _Page(NamedTuple):
    """The first fields of its header."""

    kind: int
    unpacked: int
    packed: int


def page_memory(path: str, chunks: Iterable[Any], pages: int | None = None) -> int:
    """What Arrow holds to read some column chunks of a local file side by side, judged by their first `pages`."""
    with open(path, "rb") as file:
        return sum(_memory_for(list(islice(_pages_of(file, chunk), pages))) for chunk in chunks)


def _memory_for(pages: list[_Page]) -> int:
    """Arrow keeps a copy of the dictionary, and a buffer each for a page's packed and unpacked bytes.

    A buffer that grows is there twice for a moment.
    """
    dictionary = sum(page.unpacked for page in pages if page.kind == _DICTIONARY)
    two_largest = sum(nlargest(2, (page.unpacked for page in pages)))
    return dictionary + two_largest + 2 * max((page.packed for page in pages), default=0)


def _pages_of(file: BinaryIO, chunk: Any) -> Iterator[_Page]:
    """Damage only ends the list: reading will report it."""
    position = chunk.dictionary_page_offset or chunk.data_page_offset
    end = position + chunk.total_compressed_size
    with suppress(IndexError, TypeError, ValueError, OverflowError, RecursionError, OSError):
        while position < end:
            file.seek(position)
            page = _Page(*_integers(file)[: len(_Page._fields)])
            position = file.tell() + page.packed
            if position <= end and page.unpacked <= chunk.total_uncompressed_size:
                yield page


def _integers(file: BinaryIO) -> list[int]:
    """Passes a struct, and returns its own integer fields. A field's first byte has its type in the low four bits."""
    found = []
    while kind := file.read(1)[0] & 0x0F:
        if kind in _INTEGERS:
            found.append(_varint(file) >> 1)  # The lowest bit is the sign.
        elif kind == _BINARY:
            file.seek(_varint(file), 1)
        elif kind == _STRUCT:
            _integers(file)
    return found


def _varint(file: BinaryIO) -> int:
    """Seven bits a byte, the lowest first, and the eighth says that more follow: AC 02 is 0x2C + (2 << 7), or 300."""
    byte = file.read(1)[0]
    return byte & 0x7F | (_varint(file) << 7 if byte & 0x80 else 0)
