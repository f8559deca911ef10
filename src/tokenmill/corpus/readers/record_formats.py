"""Text files of records with headers: Common Crawl's WET, FASTA, and wikiextractor's `<doc>` files.

Each is rewritten as it is read, as the records' texts with `RECORD_END` after each, and then cut like plain text:

    >chr1 a header\\nACGT\\nTTAA\\n>chr2\\nGG\\n    becomes    ACGTTTAA<end>GG<end>

For `--keep` and `--where` it is rewritten as JSON Lines instead, with the fields of each header beside the `text`.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import File
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.readers.jsonl import JsonRows
from tokenmill.corpus.readers.text import text_chunks
from tokenmill.corpus.scanning import copy_records, find_separators
from tokenmill.corpus.streams import PIECE_BYTES, POISON, Stream
from tokenmill.errors import TokenmillError
from tokenmill.jit.kernels import uses

RECORD_END = b"\xfe\xfd\xf9\xfc\xfa\xfb\xf8\xf7"  # No UTF-8 has any of these bytes. Positions count the first.
WET_FIELDS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


_ROW_END = b'"}\n'
_ATTRIBUTE = re.compile(r'(\w+)="(.*?)"(?= \w+="|>$)')  # wikiextractor leaves the quotes in a title as they are.


_Parts = Iterator[Any]  # For each record: a dict of its fields if they are wanted, its text in parts, and RECORD_END.


class _Damage(Exception):
    """Why the rest of a file cannot be read."""


@uses(find_separators, copy_records)
def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    file, options = content.file, content.options
    if content.position.newline == b"\r" and content.format != "mediawiki":
        raise TokenmillError(
            f"{file.name} holds records whose lines end in a carriage return alone; save it with LF or CRLF line ends"
        )
    stream = _rewrite(content.stream, content.format, file, options)
    if not options.selects:
        position = replace(content.position, newline=RECORD_END[:1], unit="record")
        return text_chunks(stream, RECORD_END, position, replace(options, documents=None), batch_bytes)
    rows = JsonRows(stream, file, replace(options, column="text", on_column=None), content.mentions)
    return rows.read(stream, replace(content.position, newline=b"\n", unit="record"), batch_bytes)


def _rewrite(stream: Stream, kind: str, file: File, options: ReadState) -> Stream:
    """Where damage is skipped, the new stream ends with a record that is not UTF-8."""

    def pieces() -> Iterator[bytes]:
        waiting, records = bytearray(), 0
        try:
            parts = RECORD_FORMATS[kind](io.BufferedReader(stream, PIECE_BYTES), file, options.selects)
            end = _ROW_END if options.selects else RECORD_END
            for part in map(_as_json, parts) if options.selects else parts:
                waiting += part
                records += part is end
                if len(waiting) >= PIECE_BYTES:
                    yield bytes(waiting)
                    waiting.clear()
        except _Damage as damage:
            options.skip_rest(f"{file.name}, record {records + 1:,}: {damage}")
            waiting += POISON
        yield bytes(waiting)

    return Stream.of(pieces())


def _as_json(part: Any) -> bytes:
    """Bytes that are not UTF-8 pass through, to be found by their row."""
    if part is RECORD_END:
        return _ROW_END
    if isinstance(part, dict):
        return json.dumps(part | {"text": ""}, ensure_ascii=False)[:-2].encode(errors="surrogateescape")
    return json.dumps(part.decode("latin-1"), ensure_ascii=False)[1:-1].encode("latin-1")


def _lines(source: io.BufferedReader, whole: bytes = b"") -> Iterator[tuple[bytes, bool]]:
    """Each line, a long one in parts unless it begins with `whole`, and whether the part starts a line."""
    starts = True
    for part in iter(partial(source.readline, PIECE_BYTES), b""):
        if whole and starts and part.startswith(whole) and not part.endswith(b"\n"):
            part += source.readline()
        yield part, starts
        starts = part.endswith(b"\n")


def _fasta(source: io.BufferedReader, file: File, with_fields: bool) -> _Parts:
    """A record's text is its sequence, without the line ends that wrap it."""
    is_open = is_sequence = False
    for part, starts in _lines(source, b">" * with_fields):
        if starts:
            is_sequence = not part.startswith((b">", b";"))
            if part.startswith(b">"):
                if is_open:
                    yield RECORD_END
                is_open = True
                if with_fields:
                    words = part[1:].strip().decode(errors="surrogateescape").split(maxsplit=1)
                    yield dict(zip(("id", "description"), words, strict=False))
        if is_sequence and is_open:
            yield part.rstrip(b"\r\n")
    yield RECORD_END


def _wikiextractor(source: io.BufferedReader, file: File, with_fields: bool) -> _Parts:
    """A record's text is what stands between its two tags, without the line end that each tag has to itself."""
    is_open, line_end = False, b""
    for part, starts in _lines(source):
        if starts and part.startswith(b'<doc id="') and part.rstrip().endswith(b">"):
            if is_open:
                raise _Damage("it has no </doc> before the next <doc>")
            is_open, line_end = True, b""
            if with_fields:
                found = _ATTRIBUTE.findall(part.rstrip().decode(errors="surrogateescape"))
                yield {name: value for name, value in found if name != "text"}
        elif is_open and starts and part.rstrip() == b"</doc>":
            is_open = False
            yield RECORD_END
        elif is_open:
            text = part.rstrip(b"\r\n")
            yield line_end + text
            line_end = part[len(text) :]
        elif part.strip():
            raise _Damage("there is text outside <doc> and </doc>")
    if is_open:
        raise _Damage("the file is cut off before </doc>")


def _wet(source: io.BufferedReader, file: File, with_fields: bool) -> _Parts:
    """A record's text is the content of a `conversion` record. A `warcinfo` record describes the file."""
    from warcio.exceptions import ArchiveLoadFailed
    from warcio.recordloader import ArcWarcRecordLoader

    loader = ArcWarcRecordLoader()
    while first_line := next((part for part, _ in _lines(source) if part.strip()), b""):
        try:
            record = loader.parse_record_stream(source, first_line, "warc", no_record_parse=True)
        except ArchiveLoadFailed:
            raise _Damage("no WARC header starts here, so the Content-Length before it may be wrong") from None
        if record.rec_type is None or record.length is None:
            raise _Damage("its header is cut off, or lacks WARC-Type or Content-Length")
        if (left := record.length) and not source.peek(1):
            raise _Damage("the file is cut off")
        if record.rec_type not in ("conversion", "warcinfo"):
            raise TokenmillError(
                f"{file.name} is a WARC file of raw crawl data, not text; give Common Crawl's WET files, "
                "or extract the text first with a tool such as datatrove or trafilatura"
            )
        if with_fields and record.rec_type == "conversion":
            yield {name: record.rec_headers.get_header(header) for name, header in WET_FIELDS.items()}
        for part in iter(partial(record.raw_stream.read, PIECE_BYTES), b""):
            left -= len(part)
            if record.rec_type == "conversion":
                yield part
        if left:
            raise _Damage("the file is cut off")
        if record.rec_type == "conversion":
            yield RECORD_END


def _mediawiki(source: io.BufferedReader, file: File, with_fields: bool) -> _Parts:
    raise TokenmillError(
        f"{file.name} is a MediaWiki XML dump, whose articles are markup; extract their text with wikiextractor, "
        "or pass --documents file to read it as it is"
    )


RECORD_FORMATS: dict[str, Callable[[io.BufferedReader, File, bool], _Parts]] = {
    "wet": _wet,
    "fasta": _fasta,
    "wikiextractor": _wikiextractor,
    "mediawiki": _mediawiki,
}
