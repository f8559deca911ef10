"""Tells what a file holds, which parts it falls into, and hands each part to the reader of its format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import BinaryIO

from tokenmill import progress
from tokenmill.corpus.chunks import AnyChunk, first_invalid, metered, skipped_row
from tokenmill.corpus.files import File
from tokenmill.corpus.json_rows import JsonRows, as_json_lines, find_column, is_json_lines
from tokenmill.corpus.options import BadRow, Options
from tokenmill.corpus.records import Place, line_end, record_start
from tokenmill.corpus.streams import Stream, decoded, decompressed, file_of, open_file
from tokenmill.corpus.text import text_chunks, text_separator

_TABLES = ("parquet", "arrow")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_TEXT_KEY = re.compile(rb'"(text|content)"\s*:', re.IGNORECASE)
_PARQUET_START = b"PAR1\x15"
_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")


@dataclass(frozen=True, slots=True)
class FileRange:
    """A file, or a `span` of it: row groups of Parquet, else the records that start in a range of bytes."""

    file: File
    size: int | None
    span: tuple[int, int] | None = None


class _Content:
    """An open file, decompressed and decoded. It is `plain` if none of that was needed, so that offsets in it hold."""

    def __init__(self, source: BinaryIO, file: File, options: Options) -> None:
        self.raw = Stream(source)
        self.stream, encoding = decompressed(self.raw, file, options), "utf-8"
        self.format = _table_format(self.stream.peek(), file)
        if not self.format:
            self.stream, encoding = decoded(self.stream, file, options)
            self.format = _text_format(self.stream.peek(), file, options)
        head = self.stream.peek()
        if self.format == "json":
            self.stream = Stream(file_of(as_json_lines(self.stream, file, options)))
        self.plain = self.stream is self.raw and file.seekable
        self.separator = text_separator(head, options) if self.format == "text" else b"\n"
        self.place = Place(file, encoding, self.raw.position if self.plain else None, newline=line_end(head))
        if self.format == "json":
            self.place = replace(self.place, newline=b"\n", unit="row")


def _table_format(head: bytes, file: File) -> str:
    if head.startswith(_PARQUET_START):
        return "parquet"
    if file.format in _TABLES:
        return file.format
    return "arrow" if file.format is None and head.startswith(_ARROW_STARTS) and b"\0" in head[:12] else ""


def _text_format(head: bytes, file: File, options: Options) -> str:
    if _is_binary(head):
        return "binary"
    named = file.format
    if named is None or (named == "text" and options.column):
        named = _guess(head, file, options)
    if named in ("json", "jsonl"):
        return "jsonl" if is_json_lines(head, file) else "json"
    return named


def _is_binary(head: bytes) -> bool:
    """Text may hold a NUL, and a few bad bytes are located like any others. Both together, and many, are no text."""
    if b"\0" not in head:
        return False
    if bytes(1024) in head or head[257:263] in (b"ustar\0", b"ustar "):  # The latter mark a tar archive.
        return True
    text = head.decode(errors="replace")
    is_invalid = first_invalid(head) < len(head) - 3  # The head may end inside a character.
    return is_invalid and text.count("\0") + text.count("\ufffd") > len(text) / 10


def _guess(head: bytes, file: File, options: Options) -> str:
    """The format of a file whose name does not tell."""
    if options.column is None and (options.documents or options.separator):
        return "text"
    if _JSON_START.match(head) and (options.column or not file.extension or _TEXT_KEY.search(head.partition(b"\n")[0])):
        return "json"
    return (
        "csv"
        if options.column and not file.extension and options.column.encode() in head.partition(b"\n")[0]
        else "text"
    )


def parts_of_file(file: File, options: Options, part_bytes: int) -> list[FileRange]:
    whole = [FileRange(file, file.size)]
    if file.size is None or file.size < 1.5 * part_bytes or not file.seekable:
        return whole
    with open_file(file) as source:
        content = _Content(source, file, options)
        if content.plain and content.format == "parquet":
            from tokenmill.corpus.table_files import row_group_spans

            return [
                FileRange(file, size, span) for span, size in row_group_spans(source, file, options, part_bytes)
            ] or whole
        if not content.plain or content.format not in ("jsonl", "text") or content.separator is None:
            return whole
        if content.format == "jsonl":
            find_column(content.stream, file, options)  # Fails now, if it is going to.
    count = round(file.size / part_bytes)
    cuts = [file.size * index // count for index in range(count + 1)]
    return [FileRange(file, stop - start, (start, stop)) for start, stop in pairwise(cuts)]


def read_part(part: FileRange, options: Options, batch_bytes: int) -> Iterator[AnyChunk]:
    with open_file(part.file) as source:
        content = _Content(source, part.file, options)
        if content.format in _TABLES:
            from tokenmill.corpus.table_files import TableFile

            table = TableFile(part.file, content.format, part.span, options)
            chunks = table.chunks(source if content.plain else content.stream, batch_bytes)
            yield from metered(chunks, part.size, lambda: table.consumed if content.plain else content.raw.position)
        else:
            yield from metered(
                _read_text(source, content, part, options, batch_bytes), part.size, lambda: content.raw.position
            )


def _read_text(
    source: BinaryIO, content: _Content, part: FileRange, options: Options, batch_bytes: int
) -> Iterator[AnyChunk]:
    if content.format == "binary":
        if not options.skips:
            raise BadRow("this is a binary file, not text", "unpack or convert it, name its --encoding").at(
                part.file.name
            )
        progress.note(f"{part.file.name} is a binary file; it counts as one skipped row")
        return iter([skipped_row()])
    if content.format in ("csv", "tsv"):
        from tokenmill.corpus.delimited import delimited_chunks

        return delimited_chunks(content.stream, content.place, options, batch_bytes)
    rows = None if content.format == "text" else JsonRows(find_column(content.stream, part.file, options), options)
    if part.span and content.separator:
        _narrow(source, content, content.separator, part.span, part.file.size or 0)
    if rows:
        return rows.chunks(content.stream, content.place, batch_bytes)
    return text_chunks(content.stream, content.separator, content.place, options, batch_bytes)


def _narrow(source: BinaryIO, content: _Content, separator: bytes, span: tuple[int, int], size: int) -> None:
    """Leaves of the content only the records that start in `span`."""
    start, stop = span
    begin = record_start(source, separator, start, stop) if start else content.raw.position
    end = begin if start and begin == stop else record_start(source, separator, stop, size)
    source.seek(begin)
    content.stream = content.raw = Stream(source, end - begin)
    content.place = replace(content.place, offset=begin)
