"""Plain text: a file, a line, or what lies between separators is a document."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from tokenmill.corpus.chunks import AnyChunk, Deferred, checked, long_document
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import FileRange
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.records import Position, Records, cut_records, line_end
from tokenmill.corpus.scanning import copy_records, find_separators
from tokenmill.corpus.streams import Stream
from tokenmill.jit.kernels import uses
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

_WORD_COUNTS = re.compile(rb"(?:\w+[,\t ]\w+\r?\n)?(?:[^\s,]+[,\t ]\d+(?:\r?\n|\Z)){3,20}+(?:\Z|(?=[^\s,]+[,\t ]\d))")


@uses(find_separators, copy_records)
def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    if separator := _find_separator(content.stream.peek(), content.options):
        content.narrow(separator)
    return text_chunks(content.stream, separator, content.position, content.options, batch_bytes)


def cut(content: Content, range_bytes: int) -> list[FileRange]:
    has_separator = _find_separator(content.stream.peek(), content.options)
    return content.cut_evenly(range_bytes) if has_separator else [content.part]


def _find_separator(head: bytes, options: ReadState) -> bytes | None:
    """What ends a document in this file. A newline in the user's separator means the file's own kind of line end."""
    if options.separator is None:
        return line_end(head) if options.documents == "line" else None
    separator = options.separator.encode()
    if b"\r" in separator:
        return separator
    return separator.replace(b"\n", b"\r\n" if 0 < head.count(b"\n") == head.count(b"\r\n") else line_end(head))


def text_chunks(
    stream: Stream, separator: bytes | None, position: Position, options: ReadState, batch_bytes: int
) -> Iterator[AnyChunk]:
    if separator is None and not stream.peek(1):
        yield Batch(Strings.of([b""]))
    if not position.start and _WORD_COUNTS.match(stream.peek(1 << 12)):  # It is valid text, and may be meant so.
        options.remark(
            "this looks like a table of word counts, and is read as plain text, each word once; "
            "give the text that was counted"
        )
    parse = partial(_parse, len(separator or b""), options.documents == "line", options)
    for records in cut_records(stream, separator, position, batch_bytes):
        if isinstance(records, Records):
            if not (options.separator and _is_last_line_end(records)):
                yield Deferred(partial(parse, records), records.weight)
        else:
            yield from long_document(map(parse, records), options, batch_bytes)


def _is_last_line_end(records: Records) -> bool:
    """Whether all that follows the last separator is the line end that editors put at the end of a file."""
    return (
        records.size <= 2
        and records.ends[-1] == records.size
        and records.raw[: records.size].tobytes() in (b"\n", b"\r\n", b"\r")
    )


def _parse(width: int, lines: bool, options: ReadState, records: Records) -> Batch:
    raw, size, ends = records.raw, records.size, records.ends
    if len(ends) == 1 and not lines:
        documents = Strings(raw, np.array([0, ends[0]]))
    else:
        documents = Strings(padded(size), np.empty(len(ends) + 1, np.int64))
        copy_records(raw, size, ends, width, lines, documents.text, documents.offsets)
    return checked(documents, options, lambda _: records.undecodable())
