"""Plain text: a file, a line, or what lies between separators is a document."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from tokenmill.corpus.chunks import AnyChunk, Deferred, checked, long_document
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.records import Position, Records, cut_records, line_end
from tokenmill.corpus.scanning import copy_records
from tokenmill.corpus.streams import Stream
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

# Formats that have no reader. They are valid text, so only a message can tell that they are not what was meant.
_LOOKALIKE = re.compile(
    rb"(?P<wet>WARC/\d\.\d\r?\n)|(?P<fasta>>.*\n(?:[A-Za-z*-]{10,}\r?\n|[A-Z*-]+\r?\n(?:>|\Z)))"
    rb"|(?P<counts>(?:\w+[,\t ]\w+\r?\n)?(?:[^\s,]+[,\t ]\d+(?:\r?\n|\Z)){3,20}+(?:\Z|(?=[^\s,]+[,\t ]\d)))"
)
_LOOKALIKE_MESSAGES = {
    "wet": "a WARC or WET file, and is read as plain text, headers and all; to leave those out, convert it first",
    "fasta": "FASTA, and is read as plain text, headers and line ends too; to leave those out, convert it first",
    "counts": "a table of word counts, and is read as plain text, each word once; give the text that was counted",
}


def text_separator(head: bytes, options: ReadState) -> bytes | None:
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
    if not position.start and (lookalike := _LOOKALIKE.match(stream.peek(1 << 12))):
        options.remark(f"this looks like {_LOOKALIKE_MESSAGES[str(lookalike.lastgroup)]}")
    parse = partial(_parse, len(separator or b""), options)
    for records in cut_records(stream, separator, position, batch_bytes):
        if isinstance(records, Records):
            if options.separator and _is_last_line_end(records):
                options.remark(r"a line end after the last separator is a document, unless --separator ends in \n")
            yield Deferred(partial(parse, records), records.weight)
        else:
            yield from long_document(map(parse, records), options, batch_bytes)


def _is_last_line_end(records: Records) -> bool:
    return (
        records.size <= 2
        and records.ends[-1] == records.size
        and records.raw[: records.size].tobytes() in (b"\n", b"\r\n", b"\r")
    )


def _parse(width: int, options: ReadState, records: Records) -> Batch:
    raw, size, ends = records.raw, records.size, records.ends
    lines = options.documents == "line"
    if len(ends) == 1 and not lines:
        documents = Strings(raw, np.array([0, ends[0]]))
    else:
        documents = Strings(padded(size), np.empty(len(ends) + 1, np.int64))
        copy_records(raw, size, ends, width, lines, documents.text, documents.offsets)
    return checked(documents, options, lambda _: records.undecodable())
