"""A row of JSON too long for memory. The insides of its long strings wait on disk while the rest of it is parsed."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from tokenmill.corpus.json_scanning import read_rows
from tokenmill.storage.files import cache_folder, writing
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bytes

MIN_PIECE_BYTES = 1 << 14  # Longer than any column's name, which must not be replaced.

_ESCAPE_BYTES = len(rb"\u0000")
_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]")


class SpooledRow:
    """Puts a short stand-in for each piece of a row that lies wholly inside a string, and later puts the text back."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._mark = spool, uuid.uuid4().hex.encode()
        self._stand_in = re.compile(self._mark + rb"(\d+),(\d+);")

    def shortened(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """JSON that is valid if the row is, and has the row's fault if it is not."""
        quoted, faults = False, set[bool]()
        for piece in _whole_escapes(pieces):
            text = _unescaped(piece) if quoted else None
            if text is not None:
                yield b"%s%d,%d;" % (self._mark, self._spool.tell(), len(text))
                with writing(cache_folder()):
                    self._spool.write(text.data)
                    self._spool.flush()
                continue
            quotes = _masked(piece).count(b'"')
            if quotes or not quoted:
                quoted, faults = quoted != quotes % 2, set()
                yield piece
            elif (fault := _is_malformed(piece)) not in faults:  # One of each kind is enough for the parser to find.
                faults.add(fault)
                yield piece

    def restored(self, value: Bytes, piece_bytes: int) -> Iterator[bytes]:
        """A string of the shortened row as it was in the row, in pieces."""
        done = 0
        for stand_in in self._stand_in.finditer(value.data):
            yield from _pieces(value[done : stand_in.start()].data, piece_bytes)
            self._spool.seek(int(stand_in[1]))
            yield from _pieces(self._spool.read(int(stand_in[2])), piece_bytes)
            done = stand_in.end()
        yield from _pieces(value[done:].data, piece_bytes)


def _pieces(text: bytes | memoryview, size: int) -> Iterator[bytes]:
    return (bytes(text[at : at + size]) for at in range(0, len(text), size))


def _unescaped(piece: bytes) -> Bytes | None:
    """None unless the piece is the sound inside of a string."""
    row, no_names = Strings.of([b'"%s"\n' % piece]), Strings.of([])
    text, offsets = padded(row.size), np.zeros(2, np.int64)
    _, count = read_rows(row.text, 0, row.size, no_names.text, no_names.offsets, text, offsets, 0)
    return text[: offsets[1]] if count else None


def _is_malformed(piece: bytes) -> bool:
    """As opposed to holding a lone surrogate, which is a fault only in the text column."""
    try:
        json.loads(f'"{piece.decode()}"')
    except ValueError:
        return True
    return False


def _masked(piece: bytes) -> bytes:
    """As long as `piece`, but each backslash in it starts an escape, and each quote starts or ends a string."""
    return piece.replace(rb"\\", rb"\_").replace(rb"\"", rb"\_")


def _whole_escapes(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, never cut inside a character, an escape or a surrogate pair."""
    held = b""
    for piece in pieces:
        held += piece
        if len(held) < MIN_PIECE_BYTES:
            continue
        start = len(held[: -3 * _ESCAPE_BYTES].rstrip(b"\\"))  # Not just after the start of an escape.
        tail = _masked(held[start:])
        cut = max(len(tail) - 1, 0)
        while cut > max(len(tail) - 4, 0) and tail[cut] & 0xC0 == 0x80:
            cut -= 1
        if (escape := tail.rfind(b"\\", max(cut - _ESCAPE_BYTES + 1, 0), cut)) >= 0:
            cut = escape
        if cut >= _ESCAPE_BYTES and _HIGH_SURROGATE.match(tail, cut - _ESCAPE_BYTES):
            cut -= _ESCAPE_BYTES
        yield held[: start + cut]
        held = held[start + cut :]
    yield held
