"""Cutting a stream into blocks of whole records, and knowing which line each block is at."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from tokenmill.corpus.chunks import LONG_BATCHES, first_invalid
from tokenmill.corpus.files import File
from tokenmill.corpus.options import BadRow
from tokenmill.corpus.scanning import count_byte
from tokenmill.corpus.streams import HEAD_BYTES, Stream, open_file
from tokenmill.errors import TokenmillError
from tokenmill.text.strings import PADDING, Strings, padded
from tokenmill.types import Bytes

_FIRST_REACH = 1 << 10
_FIRST_ROOM = 30 << 20  # Room costs nothing until it is written to.


@dataclass(frozen=True)
class Place:
    """A point in a file. If it has an `offset`, the lines before it are counted only when an error asks for them."""

    file: File
    encoding: str
    offset: int | None
    lines: int = 0
    newline: bytes = b"\n"
    unit: str = "line"

    def after(self, raw: Bytes, size: int) -> "Place":
        """The place `size` bytes into `raw`, which starts here and is padded."""
        if self.offset is not None:
            return replace(self, offset=self.offset + size)
        return replace(self, lines=self.lines + count_byte(raw, size, ord(self.newline)))

    def __str__(self) -> str:
        lines = self.lines
        if self.offset:
            with open_file(self.file) as source:
                lines = sum(piece.count(self.newline) for piece in Stream(source, self.offset).pieces())
        return f"{self.file.name}, {self.unit} {lines + 1:,}"

    def undecodable(self, raw: Bytes, size: int) -> TokenmillError:
        """The error for `raw`, which starts here and is not UTF-8."""
        position = first_invalid(raw[:size].tobytes())
        return BadRow.undecodable(raw[position], self.encoding).at(str(self.after(raw, position)))


@dataclass(frozen=True, eq=False)
class Block:
    """Whole records, each with its separator unless the stream ends there. `raw` is padded."""

    raw: Bytes
    size: int
    place: Place


@dataclass(frozen=True, eq=False)
class LongRecord:
    """One record, too long for a block, and without its separator. Its pieces must be read before the next block."""

    pieces: Iterator[bytes]
    place: Place

    def whole(self) -> Block:
        raw, size = padded(_FIRST_ROOM), 0
        for piece in self.pieces:
            if size + len(piece) + PADDING > len(raw):
                smaller, raw = raw, padded(4 * (size + len(piece)))
                raw[:size] = smaller[:size]
                del smaller
            raw[size : size + len(piece)] = np.frombuffer(piece, np.uint8)
            size += len(piece)
        return Block(raw, size, self.place)


class Records:
    """Cuts where `bytes.split` would. With no separator, the stream is one record."""

    def __init__(self, stream: Stream, separator: bytes | None, place: Place, batch_bytes: int) -> None:
        self._stream, self._separator, self._place, self._batch_bytes = stream, separator, place, batch_bytes
        self._rest = b""  # Of a long record, and what follows it.
        self.at_end = False  # Whether the last long record ended with the stream, not with a separator.

    def __iter__(self) -> Iterator[Block | LongRecord]:
        rest = np.empty(0, np.uint8)
        while True:
            wanted = self._batch_bytes
            if len(head := self._stream.peek(min(wanted, HEAD_BYTES))) < min(wanted, HEAD_BYTES):
                wanted = len(head) + 1  # A small file gets a small buffer.
            held = len(rest)
            raw = padded(held + wanted)
            raw[:held] = rest
            size = held + self._stream.readinto(raw[held : held + wanted].data)
            ended = size < held + wanted
            cut = size if ended else _last_cut(raw[:size], self._separator)
            rest = raw[cut:size]
            if cut:
                block = Block(raw, cut, self._place)
                self._place = block.place.after(raw, cut)
                yield block
            elif size >= LONG_BATCHES * self._batch_bytes:
                self._rest = rest.tobytes()
                yield LongRecord(self._long_record(), self._place)
                rest = np.frombuffer(self._rest, np.uint8)
            if ended:
                return

    def _long_record(self) -> Iterator[bytes]:
        width = len(self._separator or b"")
        while True:
            found = self._rest.find(self._separator) if self._separator else -1
            more = self._stream.read(self._batch_bytes) if found < 0 else b""
            self.at_end = found < 0 and not more
            waiting = width - 1 if more and width else 0  # These last bytes may be the start of a separator.
            size = found if found >= 0 else max(len(self._rest) - waiting, 0)
            piece, taken = self._rest[:size], size + (width if found >= 0 else 0)
            counted = self._rest if self._place.offset is None else b""
            self._place = self._place.after(Strings.of([counted]).text, taken)
            self._rest = self._rest[taken:] + more
            yield from (piece[at : at + self._batch_bytes] for at in range(0, size, self._batch_bytes))
            if not more:
                return


def _last_cut(raw: Bytes, separator: bytes | None) -> int:
    """The end of the last separator, or 0. It is searched for in ever longer tails."""
    start, reach = len(raw), _FIRST_REACH
    while separator and start:
        start, reach = max(len(raw) - reach, 0), 8 * reach
        tail = raw[start:].tobytes()
        if (found := tail.rfind(separator)) < 0:
            continue
        # Occurrences may overlap, as in three newlines. The first of such a run is a true one; go on from there.
        while (earlier := _overlapping(tail, separator, found)) >= 0:
            found = earlier
        if found >= len(separator) or not start:
            while (later := tail.find(separator, found + len(separator))) >= 0:
                found = later
            return start + found + len(separator)
    return 0


def _overlapping(raw: bytes, separator: bytes, found: int) -> int:
    """An earlier occurrence that overlaps the one at `found`, or -1."""
    return raw.find(separator, max(found - len(separator) + 1, 0), found + len(separator) - 1)


def record_start(source: BinaryIO, separator: bytes, position: int, limit: int) -> int:
    """The first sure start of a record in `position..limit`, else `limit`. Shards that meet there agree on it."""
    width = len(separator)
    while position < limit:
        begin = max(position - 2 * width, 0)
        stop = min(position + HEAD_BYTES, limit)
        source.seek(begin)
        window = source.read(stop - begin)
        found = window.find(separator, max(position - width - begin, 0))
        while found >= 0 and _overlapping(window, separator, found) >= 0:
            found = window.find(separator, found + 1)
        if found >= 0:
            return begin + found + width
        position = stop
    return limit


def line_end(head: bytes) -> bytes:
    """Old Macs ended lines with a carriage return alone. In any other file that is ordinary text."""
    return b"\r" if b"\n" not in head and b"\r" in head[: HEAD_BYTES - 1] else b"\n"
