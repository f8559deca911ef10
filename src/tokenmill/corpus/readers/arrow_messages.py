"""How large an Arrow file's record batches are once unpacked. Arrow holds one whole, and cannot be asked beforehand.

The headers are FlatBuffers, whose fields are numbered in Message.fbs and File.fbs of the Arrow format.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

FILE_MARK = b"ARROW1"  # At both ends of a file, as opposed to a bare stream.

_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3  # Kinds of message.
_CONTINUATION = -1  # Before the length of a header, but in the oldest files.
_MAX_HEADER_BYTES = 1 << 26


class _Table(NamedTuple):
    """A FlatBuffers table. Its first number leads back to a list of where each field lies in it, or 0 if nowhere."""

    buffer: bytes
    start: int

    @classmethod
    def root(cls, buffer: bytes) -> "_Table":
        return cls(buffer, struct.unpack_from("<I", buffer)[0])

    def find(self, field: int) -> int:
        places = self.start - self._at("<i", self.start)
        offset = self._at("<H", places + 4 + 2 * field) if 4 + 2 * field < self._at("<H", places) else 0
        return offset and self.start + offset

    def number(self, field: int, layout: str) -> int:
        return (place := self.find(field)) and self._at(layout, place)

    def table(self, field: int) -> "_Table":
        return _Table(self.buffer, self.find(field) + self.number(field, "<I"))

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        start = self.table(field).start
        size = start and self._at("<I", start) * struct.calcsize(layout)
        return struct.iter_unpack(layout, self.buffer[start + 4 : start + 4 + size])

    def _at(self, layout: str, place: int) -> int:
        return int(struct.unpack_from(layout, self.buffer, place)[0])


def is_file(source: Any) -> bool:
    return _read_at(source, 0, len(FILE_MARK)) == FILE_MARK


def batch_sizes(source: Any) -> Iterator[int]:
    """For each record batch, what is held while it is read: itself, the one before, and the dictionaries.

    The one before the first is another file's, and is taken to be as large.
    Damage only ends the list: reading will report it.
    """
    dictionaries = before = 0
    with suppress(struct.error, ValueError, OverflowError):
        for message, body in _messages_in_file(source) if is_file(source) else _messages_in_stream(source):
            kind, header, stored = message.number(1, "<B"), message.table(2), message.number(3, "<q")
            if not 0 <= stored <= source.size() - body:
                return
            if kind == _DICTIONARY_BATCH:
                dictionaries += stored + _unpacked_size(source, header.table(1), body)
            elif kind == _RECORD_BATCH:
                unpacked = _unpacked_size(source, header, body)
                yield dictionaries + (before or unpacked or stored) + stored + unpacked
                before = unpacked or stored


def _unpacked_size(source: Any, batch: _Table, body: int) -> int:
    """0 unless the batch is compressed. Then each buffer starts with its true length, or -1 if it is not packed."""
    if not batch.find(3):
        return 0
    starts = (body + offset for offset, length in batch.structs(2, "<qq") if length)
    return sum(max(struct.unpack("<q", _read_at(source, start, 8))[0], 0) for start in starts)


def _messages_in_file(source: Any) -> Iterator[tuple[_Table, int]]:
    """The dictionaries, and then the record batches, as the footer lists them."""
    end = source.size() - len(FILE_MARK) - 4
    (length,) = struct.unpack("<i", _read_at(source, end, 4))
    footer = _Table.root(_read_at(source, end - length, length))
    for field in (2, 3):
        for start, _, _ in footer.structs(field, "<qi4xq"):
            yield _message_at(source, start)


def _messages_in_stream(source: Any) -> Iterator[tuple[_Table, int]]:
    """The end mark is an empty header, which raises `struct.error`."""
    position = 0
    while True:
        message, body = _message_at(source, position)
        yield message, body
        position = body + message.number(3, "<q")


def _message_at(source: Any, position: int) -> tuple[_Table, int]:
    """A message's header, and where its body starts."""
    first, second = struct.unpack("<ii", _read_at(source, position, 8))
    start, length = (position + 8, second) if first == _CONTINUATION else (position + 4, first)
    return _Table.root(_read_at(source, start, length)), start + length


def _read_at(source: Any, start: int, size: int) -> bytes:
    """Leaves the file where Arrow has got to. Gives nothing for a range that makes no sense."""
    if not (0 <= start <= source.size() and 0 <= size <= _MAX_HEADER_BYTES):
        return b""
    position = source.tell()
    content: bytes = source.read_at(size, start)
    source.seek(position)
    return content
