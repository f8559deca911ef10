"""Opens a file, tells its format, and hands it to that format's reader: to be cut into ranges, or to be read."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, pairwise

from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.columns import SourceColumn
from tokenmill.corpus.compression import unpacked, window_of
from tokenmill.corpus.detection import binary_format, is_office_file, refuse_lfs_pointer, text_format
from tokenmill.corpus.files import FORMATS, File, FileRange, load_reader
from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.records import Position, line_end, record_start
from tokenmill.corpus.report import metered
from tokenmill.corpus.streams import END, ReadRange, decoded, open_file
from tokenmill.errors import TokenmillError

MAX_ARCHIVE_DEPTH = 4
# From these sizes on, a local file is asked before the job starts what it takes to read.
WINDOW_FILE_BYTES = 1 << 20  # Of zstd.
TABLE_FILE_BYTES = 1 << 23

_whole_file_lock = threading.Lock()


class Content:
    """A `part` of an open file, as a `stream` that is unpacked and decoded. It lies in `depth` archives."""

    def __init__(self, read_range: ReadRange, part: FileRange, options: ReadState, depth: int = 0) -> None:
        self._read_range, self.part, self.file, self.options, self.depth = read_range, part, part.file, options, depth
        self._raw = read_range(0, END)
        refuse_lfs_pointer(self._raw.peek(), self.file)
        self.stream, encoding = unpacked(self._raw, self.file, options), "utf-8"
        self.format = binary_format(self.stream.peek(), self.file)
        if not self.format:
            self.stream, encoding = decoded(self.stream, self.file.name, options.encoding)
        head = self.stream.peek()
        self.format = self.format or text_format(head, self.file, options)
        self.position = Position(self.file, encoding, line_end(head))
        self.is_plain = self.stream is self._raw and self.file.seekable  # Then offsets in the stream are the file's.
        self.tell: Callable[[], int] | None = None  # Set by a reader that goes to a plain file itself.

    def consumed(self) -> int:
        """The bytes of the part that its chunks have taken so far."""
        return self.tell() if self.tell and self.is_plain else self._raw.tell()

    def chunks(self, batch_bytes: int) -> Iterator[AnyChunk]:
        if self.format == "binary" or (FORMATS[self.format].is_archive and self.depth == MAX_ARCHIVE_DEPTH):
            remedy = "unpack or convert it, name its --encoding"
            if is_office_file(self.stream.peek()):
                remedy = "save this office document or e-book as CSV or plain text"
            self.options.skip_rest(f"{self.file.name}: this is a binary file, not text", remedy)
            return iter([skipped_row()])
        self._check_options()
        chunks: Iterator[AnyChunk] = load_reader(self.format).read(self, batch_bytes)
        return chunks

    def _check_options(self) -> None:
        """An option that says what a document is may be meant for other files of the corpus, so it is no error."""
        options, row, name = self.options, FORMATS[self.format], self.file.name
        if options.convert and not row.has_rows:
            raise TokenmillError(f"{name} is plain text, and --chat needs rows, such as JSON Lines")
        if options.where and not row.has_columns:
            raise TokenmillError(
                f"{name} is plain text, which has no columns for --where {options.where!r}; leave it out, "
                "or give each source its own condition with Corpus"
            )
        if options.column and not row.has_columns:
            options.remark("plain text has no columns, so --column does not apply; a table needs a name such as a.csv")
        elif row.has_columns and not row.is_archive and (options.documents or options.separator):
            flag = "--documents" if options.documents else "--separator"
            options.remark(f"{flag} applies only to plain text; each row or record is a document")

    def mentions(self, key: bytes) -> bool:
        """Whether `key` stands anywhere in the file. One that cannot be read twice is not searched."""
        if not self.file.seekable:
            return False
        with open_file(self.file) as read_range:
            pieces = Content(read_range, self.part, self.options).stream.pieces()
            return any(key in before[-len(key) :] + piece for before, piece in pairwise(chain([b""], pieces)))

    def cut_evenly(self, range_bytes: int) -> list[FileRange]:
        """Ranges of bytes, for a reader that will `narrow` each."""
        size = self.file.size or 0
        count = round(size / range_bytes)
        cuts = [size * index // count for index in range(count + 1)]
        return [FileRange(self.file, stop - start, (start, stop), stop == size) for start, stop in pairwise(cuts)]

    def narrow(self, separator: bytes) -> None:
        """Leaves in the stream only the records that start in the part's span, if it has one."""
        if not self.part.span:
            return
        start, stop = self.part.span
        begin = record_start(self._read_range, separator, start, stop) if start else self._raw.tell()
        is_empty = start and begin == stop  # It lies inside one record, whose end need not be looked for.
        end = begin if is_empty else record_start(self._read_range, separator, stop, self.file.size or 0)
        self.stream = self._raw = self._read_range(begin, end)
        self.position = replace(self.position, start=begin)


def format_of(file: File, options: ReadOptions) -> str:
    with open_file(file) as read_range:
        return Content(read_range, FileRange(file, file.size), ReadState.of(options)).format


def ranges_of(file: File, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Cuts a file into ranges of about `range_bytes`, if its format allows that."""
    part, size = FileRange(file, file.size), file.size or 0
    is_large = size >= 1.5 * range_bytes
    may_hold_window = size > WINDOW_FILE_BYTES and not file.is_remote and file.path.lower().endswith((".zst", ".zstd"))
    may_hold_pages = size > TABLE_FILE_BYTES and not file.is_remote and FORMATS[file.format or "text"].is_binary
    if not (is_large or may_hold_window or may_hold_pages) or not file.seekable:
        return [part]
    with open_file(file) as read_range:
        if window := window_of(read_range(0, END).peek(), file):
            return [replace(part, window=window)]
        if may_hold_window and not is_large:
            return [part]
        content = Content(read_range, part, ReadState.of(options))
        if not (content.is_plain and content.format in FORMATS and FORMATS[content.format].can_cut):
            return [part]
        ranges: list[FileRange] = load_reader(content.format).cut(content, range_bytes)
    return ranges if is_large else [replace(part, pages=ranges[0].pages)]


def chunks_of(part: FileRange, options: ReadState, batch_bytes: int) -> Generator[AnyChunk]:
    if part.file.source_column and not options.on_column:
        options = replace(options, on_column=SourceColumn(part.file.source_column).require_same)
    if part.span:
        options = replace(options, check_whole_file=partial(_check_whole_file, part.file, options, batch_bytes))
    with open_file(part.file) as read_range:
        content = Content(read_range, part, options)
        yield from metered(content.chunks(batch_bytes), part.size, content.consumed, part.is_last)


def _check_whole_file(file: File, options: ReadState, batch_bytes: int) -> None:
    with _whole_file_lock:  # The other threads that ask wait for this one's answer.
        _read_through(file, ReadState.of(options, options.memory), batch_bytes)


@lru_cache
def _read_through(file: File, options: ReadState, batch_bytes: int) -> None:
    for chunk in chunks_of(FileRange(file, file.size), options, batch_bytes):
        chunk.parse()
