"""Plain text: a file, a line, or what lies between separators is a document."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tokenmill.corpus.chunks import AnyChunk, Deferred, checked, long_document
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.records import Position, Records, cut_records, line_end
from tokenmill.corpus.scanning import copy_records
from tokenmill.corpus.streams import Stream
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded


def text_separator(head: bytes, options: ReadOptions) -> bytes | None:
    """What ends a document in this file. A newline in the user's separator means the file's own kind of line end."""
    if options.separator is None:
        return line_end(head) if options.documents == "line" else None
    separator = options.separator.encode()
    if b"\r" in separator:
        return separator
    return separator.replace(b"\n", b"\r\n" if 0 < head.count(b"\n") == head.count(b"\r\n") else line_end(head))


def text_chunks(
    stream: Stream, separator: bytes | None, position: Position, options: ReadOptions, batch_bytes: int
) -> Iterator[AnyChunk]:
    if separator is None and not stream.peek(1):
        yield Batch(Strings.of([b""]))
    parse = partial(_parse, len(separator or b""), options)
    for records in cut_records(stream, separator, position, batch_bytes):
        if isinstance(records, Records):
            yield Deferred(partial(parse, records), records.size)
        else:
            yield from long_document(map(parse, records), options, batch_bytes)


def _parse(width: int, options: ReadOptions, records: Records) -> Batch:
    raw, size, ends = records.raw, records.size, records.ends
    lines = options.documents == "line"
    if len(ends) == 1 and not lines:
        documents = Strings(raw, np.array([0, ends[0]]))
    else:
        documents = Strings(padded(size), np.empty(len(ends) + 1, np.int64))
        copy_records(raw, size, ends, width, lines, documents.text, documents.offsets)
    return checked(documents, options, lambda _: records.undecodable())
