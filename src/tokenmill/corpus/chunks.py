"""Making batches: put off for a worker, checked, joined, or cut into fragments."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tokenmill.corpus.options import BadRow, Options
from tokenmill.corpus.scanning import find_invalid
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

LONG_BATCHES = 4  # A document longer than so many batches comes in fragments.
ROW_BYTES = 8  # What a row weighs besides its text, so that a batch of empty rows is bounded too.


@dataclass(frozen=True, eq=False)
class Deferred:
    """A chunk of about `size` bytes, and the work that makes a batch of it."""

    work: Callable[[], Batch]
    size: int
    source_bytes: int = 0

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


def checked(documents: Strings, options: Options, complain: Callable[[int], Exception]) -> Batch:
    """The batch of documents that may not be UTF-8. `complain` makes the error for the first bad one."""
    invalid = invalid_rows(documents)
    if not invalid:
        return Batch(documents)
    if not options.skips:
        raise complain(invalid[0])
    lengths = documents.lengths
    lengths[invalid] = 0
    return Batch(Strings.gather(documents.text, documents.offsets[:-1], lengths), skipped=len(invalid))


def undecodable_value(value: bytes) -> BadRow:
    return BadRow(f"invalid UTF-8 (byte 0x{value[first_invalid(value)]:02X})")


def whole_characters(pieces: Iterable[bytes]) -> Iterator[Strings]:
    """The same bytes, as non-empty strings that are cut only between characters."""
    held = b""
    for piece in pieces:
        held += piece
        cut = max(len(held) - 1, 0)
        while cut > max(len(held) - 4, 0) and held[cut] & 0xC0 == 0x80:
            cut -= 1
        if cut:
            yield Strings.of([held[:cut]])
            held = held[cut:]
    if held:
        yield Strings.of([held])


def linked(parts: Iterator[Strings]) -> Iterator[Batch]:
    """One document, from its valid and non-empty parts."""
    current, continued = next(parts, Strings.of([b""])), False
    for following in parts:
        yield Batch(current, current.size, continued=continued, continues=True)
        current, continued = following, True
    yield Batch(current, current.size, continued=continued)


def fragments(document: memoryview, batch_bytes: int) -> Iterator[Batch]:
    """One valid document. Fragments are copies, so that none keeps the whole in memory."""

    def parts() -> Iterator[Strings]:
        text, begin = np.frombuffer(document, np.uint8), 0
        while begin < len(text):
            end = min(begin + batch_bytes, len(text))
            while end < len(text) and text[end] & 0xC0 == 0x80:
                end += 1
            part = Strings(padded(end - begin), np.array([0, end - begin]))
            part.text[: part.size], begin = text[begin:end], end
            yield part

    return linked(parts())


def batches_of(rows: Iterable[bytes | None], batch_bytes: int) -> Iterator[Batch]:
    """Gathers valid documents, and None for each skipped one."""
    waiting: list[bytes] = []
    size = skipped = 0
    for row in rows:
        if row is None:
            row, skipped = b"", skipped + 1
        is_long = len(row) > LONG_BATCHES * batch_bytes
        if not is_long:
            waiting.append(row)
            size += len(row) + ROW_BYTES
        if waiting and (is_long or size >= batch_bytes):
            yield _batch(waiting, skipped)
            waiting, size, skipped = [], 0, 0
        if is_long:
            yield from fragments(memoryview(row), batch_bytes)
    if waiting:
        yield _batch(waiting, skipped)


def _batch(rows: list[bytes], skipped: int) -> Batch:
    documents = Strings.of(rows)
    return Batch(documents, documents.size, skipped)


def joined(chunks: Iterable[AnyChunk], batch_bytes: int) -> Iterator[AnyChunk]:
    """Puts small chunks together, as many small files give."""
    waiting: list[AnyChunk] = []
    size = 0
    try:
        for chunk in chunks:
            weight = ROW_BYTES + (chunk.size if isinstance(chunk, Deferred) else chunk.documents.size)
            alone = weight > batch_bytes // 2 or (isinstance(chunk, Batch) and (chunk.continued or chunk.continues))
            if waiting and (alone or size + weight > batch_bytes):
                yield _join(waiting, size)
                waiting, size = [], 0
            if alone:
                yield chunk
            else:
                waiting.append(chunk)
                size += weight
    except Exception:  # An error in the waiting chunks comes earlier in the corpus.
        if waiting:
            yield _join(waiting, size)
        raise
    if waiting:
        yield _join(waiting, size)


def _join(chunks: list[AnyChunk], size: int) -> AnyChunk:
    if len(chunks) == 1:
        return chunks[0]
    return Deferred(partial(_parse_all, chunks), size, sum(chunk.source_bytes for chunk in chunks))


def _parse_all(chunks: list[AnyChunk]) -> Batch:
    batches = [chunk.parse() for chunk in chunks]
    documents = Strings.concatenate([batch.documents for batch in batches])
    return Batch(documents, skipped=sum(batch.skipped for batch in batches))


def metered(chunks: Iterable[AnyChunk], size: int | None, consumed: Callable[[], int]) -> Iterator[AnyChunk]:
    """Gives each chunk the source bytes consumed since the one before, so that they add up to `size`."""
    done = 0
    for chunk in chunks:
        step = max((consumed() if size is None else min(consumed(), size)) - done, 0)
        done += step
        yield replace(chunk, source_bytes=step)
    if size is not None and done < size:
        yield Batch(Strings.of([]), source_bytes=size - done)
