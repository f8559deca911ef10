"""Cutting a stream into runs of whole records, and knowing which line each run is at."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.corpus.chunks import ROW_BYTES, character_end, first_invalid
from tokenmill.corpus.files import File
from tokenmill.corpus.options import BadRow
from tokenmill.corpus.scanning import count_byte, find_separators
from tokenmill.corpus.streams import HEAD_BYTES, ReadRange, Stream, open_file
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import LONG_BATCHES
from tokenmill.types import Bytes, Int64s


@dataclass(frozen=True)
class Position:
    """A point in a file, for messages: so many `lines` after byte `start`. Earlier lines are counted only on demand."""

    file: File
    encoding: str
    newline: bytes = b"\n"
    unit: str = "line"
    start: int = 0
    lines: int = 0

    def after(self, raw: Bytes) -> "Position":
        return replace(self, lines=self.lines + count_byte(raw, ord(self.newline)))

    def __str__(self) -> str:
        lines = self.lines
        if self.start:
            with open_file(self.file) as read_range:
                lines += sum(piece.count(self.newline) for piece in read_range(0, self.start).pieces())
        return f"{self.file.name}, {self.unit} {lines + 1:,}"


@dataclass(frozen=True, eq=False)
class Records:
    """Records as they stand in `raw[:size]`, which is padded. `ends` says where each stops, before its separator."""

    raw: Bytes
    size: int
    ends: Int64s
    position: Position

    @property
    def weight(self) -> int:
        """About the bytes of its batch."""
        return self.size + ROW_BYTES * (len(self.ends) - 1)

    def undecodable(self) -> TokenmillError:
        """The error for the first byte that is not UTF-8."""
        at = first_invalid(self.raw[: self.size].tobytes())
        return BadRow.undecodable(self.raw[at], self.position.encoding).at(self.position.after(self.raw[:at]))


def cut_records(
    stream: Stream, separator: bytes | None, position: Position, batch_bytes: int
) -> Iterator[Records | Iterator[Records]]:
    """Cuts a stream where `bytes.split` would. With no separator, it is one record.

    A record too long for a batch comes as an iterator of its parts, which are cut between characters.
    """
    pattern, width = np.frombuffer(separator or b"", np.uint8), len(separator or b"")
    scratch = np.empty(batch_bytes // ROW_BYTES + 1, np.int64)  # Its length bounds the rows of a batch.

    def look(wanted: int, most: int) -> tuple[Bytes, int, Int64s]:
        raw, size = stream.take(wanted)
        return raw, size, scratch[: find_separators(raw, size, pattern, scratch[:most]) if width else 0].copy()

    def keep(raw: Bytes, size: int, ends: Int64s, used: int) -> Records:
        nonlocal position
        stream.put_back(raw[used:size])
        records = Records(raw, used, ends, position)
        if separator == position.newline and len(ends) and ends[-1] < used:  # The lines have just been counted.
            position = replace(position, lines=position.lines + len(ends))
        else:
            position = position.after(raw[:used])
        return records

    def long_record() -> Iterator[Records]:
        wanted = batch_bytes + width + 4  # So that no character, separator or CRLF is seen only in part.
        while True:
            raw, size, found = look(wanted, 1)
            if len(found):
                yield keep(raw, size, found, int(found[0]) + width)
                return
            end = size if size < wanted else character_end(raw[:size], batch_bytes)
            yield keep(raw, size, np.array([end]), end)
            if size < wanted:
                return

    wanted = batch_bytes
    while stream.peek(1):
        raw, size, ends = look(wanted, len(scratch))
        if len(ends):
            yield keep(raw, size, ends, int(ends[-1]) + width)
        elif size < wanted:
            yield Records(raw, size, np.array([size]), position)
            return
        else:
            stream.put_back(raw[:size])
            if (wanted := 2 * wanted) <= LONG_BATCHES * batch_bytes:
                continue
            yield (parts := long_record())
            for _ in parts:  # What the reader left of a bad record.
                pass
        wanted = batch_bytes


def record_start(read_range: ReadRange, separator: bytes, position: int, limit: int) -> int:
    """The first sure start of a record in `position..limit`, else `limit`. Shards that meet there agree on it.

    A separator that overlaps an earlier one is not sure: of three newlines, a blank line is only the first two.
    """
    width = len(separator)
    begin = max(position - 2 * width, 0)
    stream = read_range(begin, limit)
    while position < limit:
        window = stream.peek(position + HEAD_BYTES - begin)
        found = window.find(separator, max(position - width - begin, 0))
        while found >= 0 and window.find(separator, max(found - width + 1, 0), found + width - 1) >= 0:
            found = window.find(separator, found + 1)
        if found >= 0:
            return begin + found + width
        position += HEAD_BYTES
        begin += len(stream.read(max(position - 2 * width - begin, 0)))
    return limit


def line_end(head: bytes) -> bytes:
    """Old Macs ended lines with a carriage return alone. In any other file that is ordinary text."""
    return b"\r" if b"\n" not in head and b"\r" in head[: HEAD_BYTES - 1] else b"\n"
