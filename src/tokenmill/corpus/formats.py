"""Tells what a file holds, which ranges it falls into, and hands each range to the reader of its format."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from tokenmill.corpus.chunks import AnyChunk, first_invalid, metered, skipped_row
from tokenmill.corpus.compression import unpacked
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.opening import END, ReadRange, open_file
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.readers.delimited import delimited_chunks
from tokenmill.corpus.readers.jsonl import JsonRows, as_json_lines, find_column, is_json_lines
from tokenmill.corpus.readers.text import text_chunks, text_separator
from tokenmill.corpus.records import Position, line_end, record_start
from tokenmill.corpus.streams import Stream, decoded

_TABLES = ("parquet", "arrow")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_TEXT_KEY = re.compile(rb'"(text|content)"\s*:', re.IGNORECASE)
_PARQUET_START = b"PAR1\x15"
_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")


class _Content:
    """An open file, unpacked and decoded. It is `plain` if none of that was needed, so that offsets in it hold."""

    def __init__(self, read_range: ReadRange, file: File, options: ReadOptions) -> None:
        self._read_range, self._file, self._options = read_range, file, options
        self.raw = read_range(0, END)
        self.stream, encoding = unpacked(self.raw, file.name, options), "utf-8"
        self.format = _table_format(self.stream.peek(), file)
        if not self.format:
            self.stream, encoding = decoded(self.stream, file.name, options.encoding)
        head = self.stream.peek()
        self.format = self.format or _text_format(head, file, options)
        self.separator = text_separator(head, options) if self.format == "text" else b"\n"
        self.position = Position(file, encoding, line_end(head))
        if self.format == "json":
            self.stream = Stream.of(as_json_lines(self.stream, file, options))
            self.position = Position(file, encoding, unit="row")
        self.plain = self.stream is self.raw and file.seekable

    def text_chunks(self, span: tuple[int, int] | None, batch_bytes: int) -> Iterator[AnyChunk]:
        if self.format == "binary":
            problem = f"{self._file.name}: this is a binary file, not text"
            self._options.skip_rest(problem, "unpack or convert it, name its --encoding")
            return iter([skipped_row()])
        if self.format in ("csv", "tsv"):
            return delimited_chunks(self.stream, self.position, self._options, batch_bytes)
        path = None if self.format == "text" else find_column(self.stream, self._file, self._options)
        if span and self.separator:
            self._narrow(self.separator, *span)
        if path is None:
            return text_chunks(self.stream, self.separator, self.position, self._options, batch_bytes)
        return JsonRows(path, self._options).chunks(self.stream, self.position, batch_bytes)

    def _narrow(self, separator: bytes, start: int, stop: int) -> None:
        """Leaves only the records that start in a range of bytes."""
        begin = record_start(self._read_range, separator, start, stop) if start else self.raw.tell()
        is_empty = start and begin == stop  # It lies inside one record, whose end need not be looked for.
        end = begin if is_empty else record_start(self._read_range, separator, stop, self._file.size or 0)
        self.stream = self.raw = self._read_range(begin, end)
        self.position = replace(self.position, start=begin)


def _table_format(head: bytes, file: File) -> str:
    if head.startswith(_PARQUET_START):
        return "parquet"
    if file.format in _TABLES:
        return file.format
    return "arrow" if file.format is None and head.startswith(_ARROW_STARTS) and b"\0" in head[:12] else ""


def _text_format(head: bytes, file: File, options: ReadOptions) -> str:
    if b"\0" in head and _is_binary(head):
        return "binary"
    named = file.format
    if named is None or (named == "text" and options.column):
        named = _guess(head, file, options)
    if named in ("json", "jsonl"):
        return "jsonl" if is_json_lines(head, file) else "json"
    return named


def _is_binary(head: bytes) -> bool:
    """Text may hold a NUL, and a few bad bytes are located like any others. Both together, and many, are no text."""
    if bytes(1024) in head or head[257:263] in (b"ustar\0", b"ustar "):  # The latter mark a tar archive.
        return True
    text = head.decode(errors="replace")
    is_invalid = first_invalid(head) < len(head) - 3  # The head may end inside a character.
    return is_invalid and text.count("\0") + text.count("\ufffd") > len(text) / 10


def _guess(head: bytes, file: File, options: ReadOptions) -> str:
    """The format of a file whose name does not tell."""
    first_line = head.partition(b"\n")[0]
    if options.column is None and (options.documents or options.separator):
        return "text"
    if _JSON_START.match(head) and (options.column or not file.extension or _TEXT_KEY.search(first_line)):
        return "json"
    return "csv" if options.column and not file.extension and options.column.encode() in first_line else "text"


def ranges_of(file: File, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Cuts a file into ranges of about `range_bytes`, if its format allows that."""
    part, size = FileRange(file, file.size), file.size or 0
    if size < 1.5 * range_bytes or not file.seekable:
        return [part]
    with open_file(file) as read_range:
        content = _Content(read_range, file, options)
        if content.plain and content.format == "parquet":
            from tokenmill.corpus.readers.parquet import row_group_ranges

            return row_group_ranges(part, options, range_bytes, share=False)
        if not content.plain or content.format not in ("jsonl", "text") or content.separator is None:
            return [part]
        if content.format == "jsonl":
            find_column(content.stream, file, options)  # Fails now, if it is going to.
    count = round(size / range_bytes)
    cuts = [size * index // count for index in range(count + 1)]
    return [FileRange(file, stop - start, (start, stop), stop == size) for start, stop in pairwise(cuts)]


def chunks_of(part: FileRange, options: ReadOptions, batch_bytes: int) -> Iterator[AnyChunk]:
    with open_file(part.file) as read_range:
        content = _Content(read_range, part.file, options)
        if content.format in _TABLES:
            from tokenmill.corpus.readers import arrow, parquet

            reader = parquet.ParquetReader if content.format == "parquet" else arrow.ArrowReader
            table = reader(part, options)
            chunks = table.chunks(None if content.plain else content.stream, batch_bytes)
            yield from metered(chunks, part, lambda: table.consumed if content.plain else content.raw.tell())
        else:
            yield from metered(content.text_chunks(part.span, batch_bytes), part, content.raw.tell)
