"""Making batches: put off for a worker, checked, gathered from rows, or cut into fragments."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.scanning import find_invalid
from tokenmill.files.local import cache_folder, writing
from tokenmill.text.batch import LONG_BATCHES, Batch
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bytes

HELD_BATCHES = 14  # So much of a row that has to wait stays in memory.
ROW_BYTES = 8  # What a row weighs besides its text, so that a batch of empty rows is bounded too.
NO_DOCUMENTS = Strings.of([])


@dataclass(frozen=True, eq=False)
class Deferred:
    """A chunk of about `size` bytes, and the work that makes a batch of it."""

    work: Callable[[], Batch]
    size: int
    source_bytes: int = 0
    documents: int = 0  # If they are known before parsing.

    def then(self, change: Callable[[Batch], Batch]) -> "Deferred":
        return replace(self, work=lambda: change(self.work()))

    def parse(self) -> Batch:
        return replace(self.work(), source_bytes=self.source_bytes)


AnyChunk = Batch | Deferred


def skipped_row(source_bytes: int = 0) -> Batch:
    return Batch(Strings.of([b""]), source_bytes, skipped=1)


def invalid_rows(documents: Strings) -> list[int]:
    invalid = np.empty(len(documents), np.int64)
    rows: list[int] = invalid[: find_invalid(documents.text, documents.offsets, invalid)].tolist()
    return rows


def first_invalid(text: bytes | bytearray) -> int:
    """Where `text` stops being UTF-8."""
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return error.start
    return len(text)


def checked(documents: Strings, options: ReadOptions, complain: Callable[[int], Exception]) -> Batch:
    """The batch of documents that may not be UTF-8. `complain` makes the error for the first bad one."""
    invalid = [] if options.replaces else invalid_rows(documents)  # Then `report.py` repairs them.
    if not invalid:
        return Batch(documents)
    if not options.skips:
        raise complain(invalid[0])
    lengths = documents.lengths
    lengths[invalid] = 0
    return Batch(Strings.gather(documents.text, documents.offsets[:-1], lengths), skipped=len(invalid))


def character_end(text: Bytes, position: int) -> int:
    """The first place from `position` on where `text` can be cut between characters."""
    limit = min(position + 3, len(text))
    while position < limit and text[position] & 0xC0 == 0x80:
        position += 1
    return min(position, limit)


def one_string(text: Bytes) -> Strings:
    """A padded copy."""
    return Strings(np.concatenate([text, padded(0)]), np.array([0, len(text)]))


def parts_of_text(text: Bytes, batch_bytes: int) -> Iterator[Strings]:
    """Cuts a long text between characters. The parts are copies, so that none keeps the whole in memory."""
    while len(text):
        end = character_end(text, batch_bytes)
        yield one_string(text[:end])
        text = text[end:]


def fragments(parts: Iterable[Strings]) -> Iterator[Batch]:
    """The batches of one document, from its valid parts."""
    filled = (part for part in parts if part.size)
    current, continued = next(filled, Strings.of([b""])), False
    for following in filled:
        yield Batch(current, current.size, continued=continued, continues=True)
        current, continued = following, True
    yield Batch(current, current.size, continued=continued)


class Spool(ExitStack):
    """Holds the parts of a long row until all of it is known to be sound: the first in memory, the others on disk."""

    def __init__(self, batch_bytes: int) -> None:
        super().__init__()
        self._room = HELD_BATCHES * batch_bytes
        self._parts: list[Strings | tuple[int, int]] = []  # Each is the text, or its offset and size in the file.

    @cached_property
    def _file(self) -> Any:
        return self.enter_context(TemporaryFile(dir=cache_folder()))

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, text: Bytes) -> None:
        self._room -= len(text)
        if self._room >= 0:
            self._parts.append(one_string(text))
            return
        with writing(cache_folder()):
            self._parts.append((self._file.tell(), self._file.write(text)))
            self._file.flush()

    def parts(self, start: int, stop: int) -> Iterator[Strings]:
        for part in self._parts[start:stop]:
            if isinstance(part, tuple):
                self._file.seek(part[0])
                part = one_string(np.frombuffer(self._file.read(part[1]), np.uint8))
            yield part


def long_document(parts: Iterable[Batch], options: ReadOptions, batch_bytes: int, size: int = 0) -> Iterator[Batch]:
    """One document from its `checked` parts. No fragment can be taken back, so one that may be skipped has to wait."""
    if not options.skips:
        yield from fragments(part.documents for part in parts)
        return
    with Spool(batch_bytes) as spool:
        for part in parts:
            if part.skipped:
                yield skipped_row(size)
                return
            spool.add(part.documents.text[: part.documents.size])
        yield from fragments(spool.parts(0, len(spool)))


def batches_of(rows: Iterable[bytes | None], batch_bytes: int, *, whole: bool = False) -> Iterator[Batch]:
    """Gathers valid documents, and None for each skipped one. Unless `whole`, a long one comes in fragments."""
    waiting: list[bytes] = []
    size = skipped = 0
    for row in rows:
        if row is None:
            row, skipped = b"", skipped + 1
        is_long = len(row) > LONG_BATCHES * batch_bytes and not whole
        if not is_long:
            waiting.append(row)
            size += len(row) + ROW_BYTES
        if waiting and (is_long or size >= batch_bytes):
            yield Batch(documents := Strings.of(waiting), documents.size, skipped)
            waiting, size, skipped = [], 0, 0
        if is_long:
            yield from fragments(parts_of_text(np.frombuffer(row, np.uint8), batch_bytes))
    if waiting:
        yield Batch(documents := Strings.of(waiting), documents.size, skipped)
