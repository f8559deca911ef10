"""Tells what a file holds, which ranges it falls into, and hands each range to the reader of its format."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from tokenmill.corpus.chunks import AnyChunk, first_invalid, skipped_row
from tokenmill.corpus.columns import named_column
from tokenmill.corpus.compression import unpacked, zstd_window
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.opening import END, ReadRange, open_file
from tokenmill.corpus.options import CONVERSATION_COLUMNS, ReadOptions, ReadState
from tokenmill.corpus.readers.archive import ArchiveReader
from tokenmill.corpus.readers.delimited import delimited_chunks
from tokenmill.corpus.readers.jsonl import JsonRows, as_json_lines, find_columns, is_json_lines
from tokenmill.corpus.readers.text import text_chunks, text_separator
from tokenmill.corpus.readers.whole_rows import json_chunks
from tokenmill.corpus.records import Position, line_end, record_start
from tokenmill.corpus.report import metered
from tokenmill.corpus.streams import Stream, decoded
from tokenmill.errors import TokenmillError

MAX_ARCHIVE_DEPTH = 4
# From these sizes on, a local file is asked before the job starts what it takes to read.
WINDOW_FILE_BYTES = 1 << 20  # Of zstd.
TABLE_FILE_BYTES = 1 << 23

_TABLES = ("parquet", "arrow")
_OF_ROWS = (*_TABLES, "jsonl", "json", "csv", "tsv")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_TEXT_KEY = re.compile(rb'"(text|content)"\s*:', re.IGNORECASE)
_PARQUET_START = b"PAR1\x15"
_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")
_OFFICE = re.compile(
    rb"\[Content_Types\]\.xml|mimetypeapplication/|_rels/"
)  # Word, Excel and e-books are zip files too.
_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")


class _Content:
    """An open file, unpacked and decoded. It is `plain` if none of that was needed, so that offsets in it hold."""

    def __init__(self, read_range: ReadRange, file: File, options: ReadState) -> None:
        self._read_range, self._file, self._options = read_range, file, options
        self.raw = read_range(0, END)
        self.stream, encoding = unpacked(self.raw, file, options), "utf-8"
        self.format = _binary_format(self.stream.peek(), file)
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

    def chunks(self, part: FileRange, batch_bytes: int, depth: int = 0) -> tuple[Iterator[AnyChunk], Callable[[], int]]:
        """The chunks of a range, and a function that says how many of its bytes they have consumed."""
        reader: Any
        self._remark_on_idle_options()
        if self.format in _TABLES:
            from tokenmill.corpus.readers import arrow, parquet

            reader = (parquet.ParquetReader if self.format == "parquet" else arrow.ArrowReader)(part, self._options)
        elif self.format in ("zip", "tar") and depth < MAX_ARCHIVE_DEPTH:
            read_member = partial(_member_chunks, self._options, batch_bytes, depth + 1)
            reader = ArchiveReader(part.file, self.format, self._options, read_member)
        else:
            return self._text_chunks(part.span, batch_bytes), self.raw.tell
        chunks = reader.chunks(None if self.plain else self.stream, batch_bytes)
        return chunks, lambda: reader.consumed if self.plain else self.raw.tell()

    def _remark_on_idle_options(self) -> None:
        """An option that says what a document is may be meant for other files of the corpus, so it is no error."""
        options = self._options
        if self.format == "text" and options.column and not options.convert:
            options.remark("plain text has no columns, so --column does not apply; a table needs a name such as a.csv")
        elif self.format in _OF_ROWS and (options.documents or options.separator):
            flag = "--documents" if options.documents else "--separator"
            options.remark(f"{flag} applies only to plain text; in a file of rows, each row is a document")

    def _text_chunks(self, span: tuple[int, int] | None, batch_bytes: int) -> Iterator[AnyChunk]:
        if self.format in ("binary", "zip", "tar"):
            problem = f"{self._file.name}: this is a binary file, not text"
            remedy = "unpack or convert it, name its --encoding"
            if (head := self.stream.peek()).startswith(_ZIP_STARTS) and _OFFICE.search(head):
                remedy = "save this office document or e-book as CSV or plain text"
            self._options.skip_rest(problem, remedy)
            return iter([skipped_row()])
        if self.format in ("csv", "tsv"):
            return delimited_chunks(self.stream, self.position, self._options, batch_bytes)
        if self._options.convert:
            if self.format == "text":
                raise TokenmillError(f"{self._file.name} is plain text, and --chat needs rows, such as JSON Lines")
            if span:
                self._narrow(b"\n", *span)
            return json_chunks(self.stream, self.position, self._options, batch_bytes)
        paths = None if self.format == "text" else find_columns(self.stream, self._file, self._options)
        if span and self.separator:
            self._narrow(self.separator, *span)
        if paths is None:
            return text_chunks(self.stream, self.separator, self.position, self._options, batch_bytes)
        return JsonRows(paths, self._options).chunks(self.stream, self.position, batch_bytes)

    def _narrow(self, separator: bytes, start: int, stop: int) -> None:
        """Leaves only the records that start in a range of bytes."""
        begin = record_start(self._read_range, separator, start, stop) if start else self.raw.tell()
        is_empty = start and begin == stop  # It lies inside one record, whose end need not be looked for.
        end = begin if is_empty else record_start(self._read_range, separator, stop, self._file.size or 0)
        self.stream = self.raw = self._read_range(begin, end)
        self.position = replace(self.position, start=begin)


def _member_chunks(options: ReadState, batch_bytes: int, depth: int, file: File, stream: Stream) -> Iterator[AnyChunk]:
    return _Content(lambda *_: stream, file, options).chunks(FileRange(file, file.size), batch_bytes, depth)[0]


def _binary_format(head: bytes, file: File) -> str:
    if head.startswith(_PARQUET_START):
        return "parquet"
    if file.format:
        return file.format if file.format in _TABLES else ""
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "tar"
    if head.startswith(_ZIP_STARTS) and (file.extension == "zip" or not (file.extension or _OFFICE.search(head))):
        return "zip"
    return "arrow" if head.startswith(_ARROW_STARTS) and b"\0" in head[:12] else ""


def _text_format(head: bytes, file: File, options: ReadState) -> str:
    if b"\0" in head and _is_binary(head):
        return "binary"
    named = file.format
    if named is None or (named == "text" and (options.column or options.convert)):
        named = _guess(head, file, options)
        if named != "text":
            options.guess("format", named)
    if named in ("json", "jsonl"):
        return "jsonl" if is_json_lines(head, file, options) else "json"
    return named


def _is_binary(head: bytes) -> bool:
    """Text may hold a NUL, and a few bad bytes are located like any others. Both together, and many, are no text."""
    if bytes(1024) in head or head[257:263] in (b"ustar\0", b"ustar "):  # The latter mark a tar archive.
        return True
    text = head.decode(errors="replace")
    is_invalid = first_invalid(head) < len(head) - 3  # The head may end inside a character.
    return is_invalid and text.count("\0") + text.count("\ufffd") > len(text) / 10


def _guess(head: bytes, file: File, options: ReadState) -> str:
    """The format of a file whose name does not tell."""
    first_line = head.partition(b"\n")[0]
    if options.convert:
        names = (*CONVERSATION_COLUMNS, *filter(None, options.columns))
        return "json" if _JSON_START.match(head) else "csv" if any(n.encode() in first_line for n in names) else "text"
    if options.column is None and (options.documents or options.separator):
        return "text"
    if _JSON_START.match(head) and (options.column or not file.extension or _TEXT_KEY.search(first_line)):
        return "json"
    cells = [(cell.strip('"'),) for cell in first_line.partition(b"\r")[0].decode(errors="replace").split("\t")]
    if file.extension and options.column and cells[1:] and named_column(cells, options.columns[0]):
        return "tsv"  # Excel saves its tab-delimited and Unicode text as `.txt`.
    names_column = options.column and options.columns[0].encode() in first_line
    return "csv" if not file.extension and (names_column or options.no_header or options.quotes) else "text"


def ranges_of(file: File, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Cuts a file into ranges of about `range_bytes`, if its format allows that."""
    part, size = FileRange(file, file.size), file.size or 0
    is_large = size >= 1.5 * range_bytes
    may_hold_window = size > WINDOW_FILE_BYTES and not file.is_remote and file.path.lower().endswith((".zst", ".zstd"))
    may_hold_pages = size > TABLE_FILE_BYTES and not file.is_remote and file.format in _TABLES
    if not (is_large or may_hold_window or may_hold_pages) or not file.seekable:
        return [part]
    with open_file(file) as read_range:
        if window := zstd_window(read_range(0, END).peek(), file):
            return [replace(part, window=window)]
        if may_hold_window and not is_large:
            return [part]
        content = _Content(read_range, file, state := ReadState.of(options))
        if content.plain and content.format == "parquet":
            from tokenmill.corpus.readers.parquet import row_group_ranges

            ranges = row_group_ranges(part, state, range_bytes, share=False)
            return ranges if is_large else [replace(part, pages=ranges[0].pages)]
        if content.plain and content.format == "arrow" and not file.is_remote:
            from tokenmill.corpus.readers.arrow import SAMPLED_BATCHES, batch_memory

            return [replace(part, pages=batch_memory(file.path, SAMPLED_BATCHES))]
        if not content.plain or content.format not in ("jsonl", "text") or content.separator is None:
            return [part]
        if content.format == "jsonl" and not options.convert:
            find_columns(content.stream, file, state)  # Fails now, if it is going to.
    count = round(size / range_bytes)
    cuts = [size * index // count for index in range(count + 1)]
    return [FileRange(file, stop - start, (start, stop), stop == size) for start, stop in pairwise(cuts)]


def chunks_of(part: FileRange, options: ReadState, batch_bytes: int) -> Iterator[AnyChunk]:
    with open_file(part.file) as read_range:
        chunks, consumed = _Content(read_range, part.file, options).chunks(part, batch_bytes)
        yield from metered(chunks, part, consumed)
