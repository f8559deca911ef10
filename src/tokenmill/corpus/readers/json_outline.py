"""A row of JSON too long for a batch. Its long strings wait in a spool while the rest, its outline, is parsed.

the row      {"id": 7, "text": "ten megabytes..."}
its outline  {"id": 7, "text": "<mark>0,5;"}          The text is parts 0 to 5 of the spool.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from tokenmill.corpus.chunks import Spool, batches_of, character_end, fragments, parts_of_text
from tokenmill.corpus.readers.json_kernels import NEWLINE, unescape_string
from tokenmill.corpus.streams import Stream
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

_MARK = uuid.uuid4().hex.encode()  # No text has it.
_STAND_IN = re.compile(_MARK + rb"(\d+),(\d+);")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_MANY_SPACES = re.compile(rb"[ \t\r]{16}")
_STRING_OR_SPACES = re.compile(rb'("(?:[^"\\]++|\\.)*+")|[ \t\r]++', re.DOTALL)
_PAIR_BYTES = len(rb"\ud83d\ude00")


def outline(row: Stream, spool: Spool, short_bytes: int, batch_bytes: int, check: Callable[[int], None]) -> bytearray:
    """JSON that is valid if the row is, and has its fault if it is not. Strings of up to `short_bytes` stay in it.

    Runs of spaces shrink to one. `check` is given the outline's size as it grows.
    """
    up_to_long_string = re.compile(rb'(?:[^"]++|"(?:[^"\\]|\\.){0,%d}+")*+' % short_bytes, re.DOTALL)
    outlined = bytearray()
    while ahead := row.peek(4 * short_bytes):
        check(len(outlined))
        if size := next(up_to_long_string.finditer(ahead)).end():
            part = row.read(size)
            outlined += _STRING_OR_SPACES.sub(rb"\1 ", part) if _MANY_SPACES.search(part) else part
            continue
        outlined += row.read(1)
        while True:
            check(len(outlined))
            first = len(spool)
            _spool_string(row, spool, short_bytes, batch_bytes)
            outlined += b"%s%d,%d;" % (_MARK, first, len(spool))
            if not (lone := _SURROGATE.match(row.peek(_PAIR_BYTES))):  # It is a fault only in the text column.
                break
            outlined += row.read(lone.end())
        if row.peek(1) != b'"':
            return outlined + row.peek(_PAIR_BYTES).decode(errors="ignore").encode()
        outlined += row.read(1)
    return outlined


def _spool_string(row: Stream, spool: Spool, wanted: int, batch_bytes: int) -> None:
    """Moves the inside of a string to the spool, up to its closing quote or a fault, in ever larger parts."""
    while True:
        wanted = max(min(8 * wanted, batch_bytes), _PAIR_BYTES)
        raw, size = row.take(wanted + 3)
        end, text = character_end(raw[:size], wanted), padded(size)
        following, raw[end] = raw[end], NEWLINE
        read, written = unescape_string(raw, text)
        raw[end] = following
        row.put_back(raw[read:size])
        if written:
            spool.add(text[:written])
        if not read or read < end - _PAIR_BYTES:  # Nearer the end, it may have stopped at an escape that we cut.
            return


def restore_batch(batch: Batch, spool: Spool, batch_bytes: int) -> Iterator[Batch]:
    """Gives the documents of an outline as they were in the row, the long ones in fragments."""
    values = map(batch.documents.__getitem__, range(len(batch.documents)))
    for is_long, some in groupby(values, lambda value: _MARK in value):
        if is_long:
            yield from (part for value in some for part in fragments(_restored(value, spool, batch_bytes)))
        else:
            yield from batches_of(some, batch_bytes)


def restore_value(spool: Spool, errors: str, check: Callable[[int], None], value: str) -> str:
    """Gives a string of the outline as it was in the row, whole. `check` is given the size of each long part first."""

    def read(found: re.Match[str]) -> str:
        span = int(found[1]), int(found[2])
        check(sum(part.size for part in spool.parts(*span)))
        return b"".join(part[0] for part in spool.parts(*span)).decode(errors=errors)

    return re.sub(_STAND_IN.pattern.decode(), read, value)


def _restored(value: bytes, spool: Spool, batch_bytes: int) -> Iterator[Strings]:
    between, *rest = _STAND_IN.split(value)
    yield from parts_of_text(np.frombuffer(between, np.uint8), batch_bytes)
    for start, stop, between in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        yield from spool.parts(int(start), int(stop))
        yield from parts_of_text(np.frombuffer(between, np.uint8), batch_bytes)
