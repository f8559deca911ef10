"""How large a Parquet file's pages are. Arrow holds a page whole, and has no way to ask its size beforehand."""

from contextlib import suppress
from typing import Any, BinaryIO

_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12  # The types of Thrift's compact protocol that have a payload here.


def page_memory(unpacked: int, packed: int) -> int:
    """What reading a page takes. Arrow's buffer for the packed bytes is copied as it grows."""
    return unpacked + 2 * packed


def largest_page(file: BinaryIO, chunk: Any) -> int:
    """The most `page_memory` in a column chunk. Damage only ends the search: reading will report it."""
    position, largest = chunk.dictionary_page_offset or chunk.data_page_offset, 0
    end = position + chunk.total_compressed_size
    with suppress(IndexError, ValueError, OverflowError, RecursionError, OSError):
        while position < end:
            file.seek(position)
            _kind, unpacked, packed, *_ = _integers(file)
            position = file.tell() + packed
            if position <= end and unpacked <= chunk.total_uncompressed_size:
                largest = max(largest, page_memory(unpacked, packed))
    return largest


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
