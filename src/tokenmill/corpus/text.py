"""Plain text: a file, a line, or what lies between separators is a document."""

from collections.abc import Iterator
from functools import partial
from tempfile import SpooledTemporaryFile

import numpy as np

from tokenmill.corpus.chunks import (
    LONG_BATCHES,
    AnyChunk,
    Deferred,
    checked,
    invalid_rows,
    linked,
    skipped_row,
    whole_characters,
)
from tokenmill.corpus.options import Options
from tokenmill.corpus.records import Block, Place, Records, line_end
from tokenmill.corpus.scanning import count_byte, split_records
from tokenmill.corpus.streams import Stream
from tokenmill.storage.files import cache_folder, writing
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded


def text_separator(head: bytes, options: Options) -> bytes | None:
    """What ends a document in this file. A newline in the user's separator means the file's own kind of line end."""
    if options.separator is None:
        return line_end(head) if options.documents == "line" else None
    separator = options.separator.encode()
    if b"\r" in separator:
        return separator
    return separator.replace(b"\n", b"\r\n" if 0 < head.count(b"\n") == head.count(b"\r\n") else line_end(head))


def text_chunks(
    stream: Stream, separator: bytes | None, place: Place, options: Options, batch_bytes: int
) -> Iterator[AnyChunk]:
    if separator is None and not stream.peek(1):
        yield Batch(Strings.of([b""]))
        return
    records = Records(stream, separator, place, batch_bytes)
    for record in records:
        if isinstance(record, Block):
            yield Deferred(partial(_parse, record, separator, options), record.size)
            continue
        pieces = _without_last_return(record.pieces, records) if options.documents == "line" else record.pieces
        if options.skips:
            yield from _long_document_or_none(pieces, batch_bytes)
        else:
            yield from linked(_valid_parts(pieces, record.place))


def _parse(block: Block, separator: bytes | None, options: Options) -> Batch:
    if separator is None:
        documents = Strings(block.raw, np.array([0, block.size], np.int64))
    else:
        text, offsets = padded(block.size), np.empty(count_byte(block.raw, block.size, separator[0]) + 2, np.int64)
        pattern = np.frombuffer(bytearray(separator), np.uint8)
        count = split_records(block.raw, block.size, pattern, options.documents == "line", text, offsets)
        documents = Strings(text, offsets[: count + 1])
    return checked(documents, options, lambda _: block.place.undecodable(block.raw, block.size))


def _without_last_return(pieces: Iterator[bytes], records: Records) -> Iterator[bytes]:
    last = next(pieces, b"")
    for piece in pieces:
        yield last
        last = piece
    yield last if records.at_end else last.removesuffix(b"\r")


def _valid_parts(pieces: Iterator[bytes], place: Place) -> Iterator[Strings]:
    for part in whole_characters(pieces):
        if invalid_rows(part):
            raise place.undecodable(part.text, part.size)
        place = place.after(part.text, part.size)
        yield part


def _long_document_or_none(pieces: Iterator[bytes], batch_bytes: int) -> Iterator[Batch]:
    """No fragment can be taken back, so the document waits on disk until all of it is known to be valid."""
    with SpooledTemporaryFile(2 * LONG_BATCHES * batch_bytes, dir=str(cache_folder())) as spool:
        valid = True
        for part in whole_characters(pieces):
            valid = valid and not invalid_rows(part)
            if valid:
                with writing(cache_folder()):
                    spool.write(part[0])
        spool.seek(0)
        yield from linked(whole_characters(iter(partial(spool.read, batch_bytes), b""))) if valid else [skipped_row()]
