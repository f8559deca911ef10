"""Tells which ranges a file falls into, and hands each range to the reader of its format."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import Any

from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.compression import unpacked, zstd_window
from tokenmill.corpus.detection import ARCHIVES, TABLES, binary_format, is_office_file, refuse_lfs_pointer, text_format
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.opening import END, ReadRange, open_file
from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.readers.archive import ArchiveReader
from tokenmill.corpus.readers.delimited import delimited_chunks
from tokenmill.corpus.readers.jsonl import JsonRows, as_json_lines, find_columns
from tokenmill.corpus.readers.record_formats import RECORD_END, RECORD_FORMATS, record_texts
from tokenmill.corpus.readers.text import text_chunks, text_separator
from tokenmill.corpus.readers.whole_rows import json_chunks
from tokenmill.corpus.records import Position, line_end, record_start
from tokenmill.corpus.report import metered
from tokenmill.corpus.source_column import SourceColumn
from tokenmill.corpus.streams import Stream, decoded
from tokenmill.errors import TokenmillError

MAX_ARCHIVE_DEPTH = 4
# From these sizes on, a local file is asked before the job starts what it takes to read.
WINDOW_FILE_BYTES = 1 << 20  # Of zstd.
TABLE_FILE_BYTES = 1 << 23

_OF_ROWS = (*TABLES, "jsonl", "json", "csv", "tsv", *RECORD_FORMATS)
_whole_file_lock = threading.Lock()


class _Content:
    """An open file, unpacked and decoded. It is `plain` if none of that was needed, so that offsets in it hold."""

    def __init__(self, read_range: ReadRange, file: File, options: ReadState) -> None:
        self._read_range, self._file, self._options = read_range, file, options
        self.raw = read_range(0, END)
        refuse_lfs_pointer(self.raw.peek(), file)
        self.stream, encoding = unpacked(self.raw, file, options), "utf-8"
        self.format = binary_format(self.stream.peek(), file)
        if not self.format:
            self.stream, encoding = decoded(self.stream, file.name, options.encoding)
        head = self.stream.peek()
        self.format = self.format or text_format(head, file, options)
        self.separator = text_separator(head, options) if self.format == "text" else b"\n"
        self.position = Position(file, encoding, line_end(head))
        if self.format == "json":
            self.stream = Stream.of(as_json_lines(self.stream, file, options))
            self.position = Position(file, encoding, unit="row")
        elif self.format in RECORD_FORMATS:
            self.stream, self.separator = record_texts(self.stream, self.format, file, options), RECORD_END
            self.position = Position(file, encoding, RECORD_END[:1], "record")
        self.plain = self.stream is self.raw and file.seekable

    def chunks(self, part: FileRange, batch_bytes: int, depth: int = 0) -> tuple[Iterator[AnyChunk], Callable[[], int]]:
        """The chunks of a range, and a function that says how many of its bytes they have consumed."""
        reader: Any
        self._remark_on_idle_options()
        if self.format in TABLES:
            from tokenmill.corpus.readers import arrow, parquet

            reader = (parquet.ParquetReader if self.format == "parquet" else arrow.ArrowReader)(part, self._options)
        elif self.format in ARCHIVES and depth < MAX_ARCHIVE_DEPTH:
            options = replace(self._options, on_column=self._options.on_column or SourceColumn().require_same)
            read_member = partial(_member_chunks, options, batch_bytes, depth + 1)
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
            options.remark(f"{flag} applies only to plain text; each row or record is a document")

    def _text_chunks(self, span: tuple[int, int] | None, batch_bytes: int) -> Iterator[AnyChunk]:
        if self.format in ("binary", *ARCHIVES):
            problem = f"{self._file.name}: this is a binary file, not text"
            remedy = "unpack or convert it, name its --encoding"
            if is_office_file(self.stream.peek()):
                remedy = "save this office document or e-book as CSV or plain text"
            self._options.skip_rest(problem, remedy)
            return iter([skipped_row()])
        if self.format in ("csv", "tsv"):
            return delimited_chunks(self.stream, self.position, self._options, batch_bytes)
        is_text = self.format == "text" or self.format in RECORD_FORMATS
        if self._options.convert:
            if is_text:
                raise TokenmillError(f"{self._file.name} is plain text, and --chat needs rows, such as JSON Lines")
            if span:
                self._narrow(b"\n", *span)
            return json_chunks(self.stream, self.position, self._options, batch_bytes)
        rows = None if is_text else JsonRows(self.stream, self._file, self._options, self.mentions)
        if span and self.separator:
            self._narrow(self.separator, *span)
        if rows is None:
            return text_chunks(self.stream, self.separator, self.position, self._options, batch_bytes)
        return rows.chunks(self.stream, self.position, batch_bytes)

    def mentions(self, key: bytes) -> bool:
        """Whether `key` stands anywhere in the file. One that cannot be read twice is not searched."""
        if not self._file.seekable:
            return False
        with open_file(self._file) as read_range:
            pieces = _Content(read_range, self._file, self._options).stream.pieces()
            return any(key in before[-len(key) :] + piece for before, piece in pairwise(chain([b""], pieces)))

    def _narrow(self, separator: bytes, start: int, stop: int) -> None:
        """Leaves only the records that start in a range of bytes."""
        begin = record_start(self._read_range, separator, start, stop) if start else self.raw.tell()
        is_empty = start and begin == stop  # It lies inside one record, whose end need not be looked for.
        end = begin if is_empty else record_start(self._read_range, separator, stop, self._file.size or 0)
        self.stream = self.raw = self._read_range(begin, end)
        self.position = replace(self.position, start=begin)


def _member_chunks(options: ReadState, batch_bytes: int, depth: int, file: File, stream: Stream) -> Iterator[AnyChunk]:
    return _Content(lambda *_: stream, file, options).chunks(FileRange(file, file.size), batch_bytes, depth)[0]


def format_of(file: File, options: ReadOptions) -> str:
    with open_file(file) as read_range:
        return _Content(read_range, file, ReadState.of(options)).format


def ranges_of(file: File, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Cuts a file into ranges of about `range_bytes`, if its format allows that."""
    part, size = FileRange(file, file.size), file.size or 0
    is_large = size >= 1.5 * range_bytes
    may_hold_window = size > WINDOW_FILE_BYTES and not file.is_remote and file.path.lower().endswith((".zst", ".zstd"))
    may_hold_pages = size > TABLE_FILE_BYTES and not file.is_remote and file.format in TABLES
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
            find_columns(content.stream, file, state, content.mentions)  # Fails now, if it is going to.
    count = round(size / range_bytes)
    cuts = [size * index // count for index in range(count + 1)]
    return [FileRange(file, stop - start, (start, stop), stop == size) for start, stop in pairwise(cuts)]


def chunks_of(part: FileRange, options: ReadState, batch_bytes: int) -> Generator[AnyChunk]:
    if part.file.source_column and not options.on_column:
        options = replace(options, on_column=SourceColumn(part.file.source_column).require_same)
    if part.span:
        options = replace(options, check_whole_file=partial(_check_whole_file, part.file, options, batch_bytes))
    with open_file(part.file) as read_range:
        chunks, consumed = _Content(read_range, part.file, options).chunks(part, batch_bytes)
        yield from metered(chunks, part, consumed)


def _check_whole_file(file: File, options: ReadState, batch_bytes: int) -> None:
    with _whole_file_lock:  # The other threads that ask wait for this one's answer.
        _read_through(file, ReadState.of(options, options.memory), batch_bytes)


@lru_cache
def _read_through(file: File, options: ReadState, batch_bytes: int) -> None:
    for chunk in chunks_of(FileRange(file, file.size), options, batch_bytes):
        chunk.parse()
