"""Arrow files and streams, which `save_to_disk` and Feather write.

Arrow holds a record batch whole, and cannot be asked beforehand how large one is unpacked. So that is read from the
headers, which are FlatBuffers whose fields are numbered in Message.fbs and File.fbs of the Arrow format.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.columns import is_one_value
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import FileRange
from tokenmill.corpus.readers.arrow_columns import column_at, field_paths, text_paths
from tokenmill.corpus.readers.table_file import PAGES, TableReader
from tokenmill.execution.reservations import current_reservation
from tokenmill.progress import format_size

FILE_MARK = b"ARROW1"  # At both ends of a file, as opposed to a bare stream.

_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3  # Kinds of message.
_CONTINUATION = -1  # Before the length of a header, but in the oldest files.
_MAX_HEADER_BYTES = 1 << 26

SAMPLED_BATCHES = 8

_BINARY = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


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


def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    return ArrowReader(content).chunks(batch_bytes)


def cut(content: Content, range_bytes: int) -> list[FileRange]:
    """A file stays whole. A local one says what reading it takes, by the headers of its first batches."""
    if content.file.is_remote:
        return [content.part]
    with pa.OSFile(os.fsencode(content.file.path)) as source:
        return [replace(content.part, pages=max(islice(batch_sizes(source), SAMPLED_BATCHES), default=0))]


class ArrowReader(TableReader):
    format = "Arrow"
    read_ahead = 1 << 23

    def batches(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        has_footer = is_file(source)
        reader = pa.ipc.open_file(source) if has_footer else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else iter(reader)
        batches = self._reserving(batches, batch_sizes(source))
        self.schema, first = reader.schema, list[Any]()

        def sample(names: list[str]) -> Any:
            first.extend(islice(batches, 1))
            table = pa.Table.from_batches(first, self.schema).select(names)
            table.validate(full=True)
            return table

        self.paths = text_paths(self.schema, self.options, self.part.file.name, sample)
        for index, batch in enumerate(chain((first.pop() for _ in range(len(first))), batches)):
            self.consumed = source.size() * (index + 1) // reader.num_record_batches if has_footer else source.tell()
            # Arrow trusts a file's offsets, so they are checked. As bytes: bad UTF-8 is left to be found by its row.
            for path in self.paths:
                column_at(batch, path[:1]).validate(full=not is_one_value(self.paths))
            if is_one_value(self.paths):
                _as_binary(column_at(batch, self.paths[0])).validate(full=True)
            for path in field_paths(self.schema, self.options):
                _as_binary(column_at(batch, path[:1])).validate(full=True)
            yield batch
        if not has_footer and source.read(1):
            raise pa.ArrowInvalid("more follows the end of its stream")

    def _reserving(self, batches: Iterator[Any], sizes: Iterator[int]) -> Iterator[Any]:
        """Sets each batch's memory aside before it is read. A refusal names a budget for the largest that is left."""
        for size in sizes:
            reservation = current_reservation(self.options.memory)
            size = max([size, *sizes]) if size > reservation.room_for(PAGES) else size
            problem = f"{self.part.file.name} has record batches that take {format_size(size)} to read"
            reservation.reserve(PAGES, size, problem, ", or write it with fewer rows in each")
            yield from islice(batches, 1)
        yield from batches


def _as_binary(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _as_binary(array.dictionary), safe=False)
    return array.view(_BINARY[array.type]) if array.type in _BINARY else array
