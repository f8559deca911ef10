"""Parquet files, decoded a few megabytes at a time, with the memory for each page reserved first."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from heapq import nlargest
from io import BytesIO
from itertools import accumulate, islice, pairwise, takewhile
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import EACH, ReadState
from tokenmill.corpus.readers.arrow_columns import SAMPLE_ROWS, field_paths, text_paths
from tokenmill.corpus.readers.table_file import FAILURES, PAGES, TableReader, copy_spans, is_damage, open_table
from tokenmill.errors import TokenmillError
from tokenmill.execution.reservations import current_reservation
from tokenmill.execution.resources import MIB
from tokenmill.progress import format_size

_DICTIONARY = 2  # A kind of page.
_INDEXED, _PREFIXED = (2, 8), 7  # Encodings in which a value refers to the dictionary, or to the value before.
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12  # The types of Thrift's compact protocol that have a payload here.
_DATA_V1, _DICTIONARY_HEADER, _DATA_V2 = 5, 7, 8  # Fields of a page's header.
_HEADER_BYTES = 1 << 14  # Read at once. A header is longer only if it has very long statistics.
_LENGTH_BYTES = 4  # Before each string of a dictionary.

COUNTS_KEY = b"tokenmill.counts"  # In the metadata of a counts file.
READ_BYTES = 1 << 20  # Without a buffer, Arrow reads a row group's column at once.
FIRST_DECODE_ROWS, MAX_DECODE_ROWS = 16, 1 << 14
USUAL_PAGE_ROWS = 1024  # PyArrow ends a page only after so many rows, however long they are.
SAMPLED_PAGES = 4
LEAST_DECODED_BYTES = 16 * MIB  # Rows that are decoded at once may fill this,
DECODED_SHARE = 8  # or an eighth of a piece's memory.


class _Page(NamedTuple):
    kind: int
    unpacked: int
    packed: int
    values: int
    encoding: int
    start: int  # Of its packed bytes in the file.


def span_of(chunk: Any) -> tuple[int, int]:
    """Where a column chunk starts and ends in its file."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


class ColumnPages:
    """The headers of a column chunk's pages, or of the first `count`."""

    def __init__(self, source: Any, chunk: Any, count: int | None = None) -> None:
        self._source, self._chunk = source, chunk
        self._pages = list(islice(_pages_of(source, chunk), count))

    @property
    def memory(self) -> int:
        """Arrow keeps a copy of the dictionary, and a buffer each for a page's packed and unpacked bytes.

        A buffer that grows is there twice for a moment. And a few decoded rows may be as long as their whole page.
        """
        dictionary = sum(page.unpacked for page in self._pages if page.kind == _DICTIONARY)
        largest = nlargest(2, (page.unpacked for page in self._pages))
        return dictionary + sum(largest + largest[:1]) + 2 * max((page.packed for page in self._pages), default=0)

    def rows_within(self, room: int, rows: int, wanted: int) -> int:
        """How many of the `rows`, up to `wanted`, decode to at most `room` bytes and a page, wherever they start.

        A page of 2 MB with 4 values allows 32 rows in 16 MB. If rows are lists, any one may fill its page.
        """
        data = [page for page in self._pages if page.kind != _DICTIONARY]
        row_bytes, in_list = 0, self._chunk.num_values > rows
        if self._chunk.total_uncompressed_size > room:
            row_bytes = max((page.unpacked // (1 if in_list else max(page.values, 1)) for page in data), default=0)
        for page in self._pages:
            if page.encoding == _PREFIXED:
                row_bytes = max(row_bytes, page.unpacked)
            elif page.kind == _DICTIONARY and self._chunk.physical_type == "BYTE_ARRAY":
                uses = sum(each.values for each in data if each.encoding in _INDEXED)
                repeats = uses - page.values if uses >= page.values else uses
                if min(repeats, wanted) * page.unpacked > room:  # Only repeats decode to more than the dictionary.
                    row_bytes = max(row_bytes, self._longest_in(page) * -(-self._chunk.num_values // max(rows, 1)))
        return max(min(room // max(row_bytes, 1), wanted), 1)

    def _longest_in(self, dictionary: _Page) -> int:
        """Its longest string; or its size, if it cannot be unpacked here."""
        self._source.seek(dictionary.start)
        content, codec = self._source.read_buffer(dictionary.packed), self._chunk.compression.lower()
        if codec != "uncompressed":
            try:
                content = pa.decompress(content, dictionary.unpacked, "lz4_raw" if codec == "lz4" else codec)
            except (pa.ArrowException, OSError, ValueError):
                return dictionary.unpacked
        strings, at, longest = memoryview(content), 0, 0
        while len(strings) - at > longest:
            length = int.from_bytes(strings[at : at + _LENGTH_BYTES], "little")
            at, longest = at + _LENGTH_BYTES + length, max(longest, length)
        return min(longest, dictionary.unpacked)


def page_memory(source: Any, chunks: Sequence[Any], count: int | None = None) -> int:
    """What Arrow holds to read some column chunks side by side, judged by their first `count` pages."""
    return sum(ColumnPages(source, chunk, count).memory for chunk in chunks)


def most_page_memory(chunk: Any) -> int:
    """What `page_memory` cannot pass: that of a chunk which is one dictionary."""
    return int(3 * chunk.total_uncompressed_size + 2 * chunk.total_compressed_size)


def _pages_of(source: Any, chunk: Any) -> Iterator[_Page]:
    """Damage only ends the list: reading will report it."""
    position, end = span_of(chunk)
    with suppress(LookupError, TypeError, ValueError, OverflowError, RecursionError):
        while 0 <= position < end:
            header, start = _read_header(source, position, end)
            own = header.get(_DATA_V1) or header.get(_DICTIONARY_HEADER) or header.get(_DATA_V2) or {}
            page = _Page(
                header[1], header[2], header[3], own.get(1, 0), own.get(4 if _DATA_V2 in header else 2, 0), start
            )
            position = start + page.packed
            if position <= end and page.unpacked <= chunk.total_uncompressed_size:
                yield page


def _read_header(source: Any, position: int, end: int, size: int = _HEADER_BYTES) -> tuple[dict[int, Any], int]:
    """The header's fields, and where it ends."""
    source.seek(position)
    buffer = BytesIO(source.read(min(size, end - position)))
    try:
        return _read_struct(buffer), position + buffer.tell()
    except IndexError:
        if size >= min(end - position, _HEADER_BYTES << 10):  # Arrow gives up there too.
            raise
        return _read_header(source, position, end, size << 5)


def _read_struct(file: BytesIO) -> dict[int, Any]:
    """Its integers and structs, by field. A field's first byte has its type, and above that its number's rise."""
    fields, number = dict[int, Any](), 0
    while first := file.read(1)[0]:
        kind, number = first & 0x0F, number + (first >> 4) if first >> 4 else _varint(file) >> 1
        if kind in _INTEGERS:
            fields[number] = _varint(file) >> 1  # The lowest bit is the sign.
        elif kind == _BINARY:
            file.seek(_varint(file), 1)
        elif kind == _STRUCT:
            fields[number] = _read_struct(file)
    return fields


def _varint(file: BytesIO) -> int:
    """Seven bits a byte, the lowest first, and the eighth says that more follow: AC 02 is 0x2C + (2 << 7), or 300."""
    byte = file.read(1)[0]
    return byte & 0x7F | (_varint(file) << 7 if byte & 0x80 else 0)


class _Footer:
    """A file's index. `rows` and `sizes` say how many rows, and how much of the file, come before each row group."""

    def __init__(self, source: Any, file: File, options: ReadState) -> None:
        parquet = _open(source)
        self.metadata = metadata = parquet.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self.rows = list(accumulate((group.num_rows for group in groups), initial=0))
        if self.rows[-1] < metadata.num_rows:
            raise pa.ArrowInvalid(f"its row groups hold {self.rows[-1]:,} of its {metadata.num_rows:,} rows")
        stored = list(accumulate((group.total_byte_size + 1 for group in groups), initial=0))
        self.sizes = [(file.size or 0) * size // max(stored[-1], 1) for size in stored]
        if COUNTS_KEY in (metadata.metadata or {}) and not options.column:
            raise TokenmillError(f"{file.name} holds counts, not text; give counts files by themselves, to train on")

        def sample(names: list[str]) -> Any:
            batches = parquet.iter_batches(SAMPLE_ROWS, columns=names, use_threads=False)
            return next(batches, parquet.schema_arrow.empty_table())

        self.schema = parquet.schema_arrow
        self.paths = text_paths(self.schema, options, file.name, sample)
        read = (*self.paths, *field_paths(self.schema, options))
        self.names = list(dict.fromkeys(".".join(takewhile(EACH.__ne__, path)) for path in read))
        self.guesses = options.guesses

    def text_chunks(self, group: Any) -> list[Any]:
        """The column chunks of a row group that are read."""
        prefixes = tuple(f"{name}." for name in self.names)
        chunks = map(group.column, range(group.num_columns))
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]

    def likely_page_memory(self, source: Any) -> int:
        """By the first pages of the row group whose rows are longest. To look at all would delay the job."""
        groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        groups.sort(key=lambda group: group.total_byte_size / max(group.num_rows, USUAL_PAGE_ROWS))
        return page_memory(source, self.text_chunks(groups[-1]), SAMPLED_PAGES) if groups else 0


def _open(source: Any, metadata: Any = None) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(
        source, metadata=metadata, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    return ParquetReader(content).chunks(batch_bytes)


def cut(content: Content, range_bytes: int) -> list[FileRange]:
    return row_group_ranges(content.part, content.options, range_bytes, share=False)


def row_group_ranges(part: FileRange, options: ReadState, range_bytes: int, *, share: bool) -> list[FileRange]:
    """Runs of row groups, which `share` the footer if they stay in this process, and else say what their pages take.

    A damaged file stays whole, and reading it will say why.
    """
    try:
        with open_table(part.file) as source:
            footer = _Footer(source, part.file, options)
            if share:
                part = replace(part, footer=footer)
            elif not part.file.is_remote:
                part = replace(part, pages=footer.likely_page_memory(source))
    except FAILURES as error:
        if not is_damage(error):
            raise
        return [part]
    first, last = part.span or (0, len(footer.rows) - 1)
    cuts, sizes = [first], footer.sizes
    for group in range(first + 1, last + 1):
        if sizes[group] - sizes[cuts[-1]] >= range_bytes or group == last:
            cuts.append(group)
    groups = len(sizes) - 1
    ranges = [replace(part, size=sizes[b] - sizes[a], span=(a, b), is_last=b == groups) for a, b in pairwise(cuts)]
    return ranges or [part]


class ParquetReader(TableReader):
    format = "Parquet"

    def batches(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        """Few rows are decoded at a time, so small batches are put together."""
        waiting, size = list[Any](), 0
        try:
            for batch, own in self._decoded(source, batch_bytes):
                if own >= batch_bytes // 4 and not waiting:
                    yield batch
                    continue
                waiting.append(batch)
                if (size := size + own) >= batch_bytes // 2:
                    yield pa.Table.from_batches(waiting) if own > batch_bytes else pa.concat_batches(waiting)
                    waiting, size = [], 0
        except FAILURES:  # The rows before the damage are sound.
            yield from waiting
            raise
        if waiting:
            yield pa.concat_batches(waiting)

    def _decoded(self, source: Any, batch_bytes: int) -> Iterator[tuple[Any, int]]:
        """Record batches, each with its bytes."""
        footer = self.part.footer or _Footer(source, self.part.file, self.options)
        self.options.guesses.update(footer.guesses)
        first, last = self.part.span or (0, len(footer.rows) - 1)
        self.schema, self.paths = footer.schema, footer.paths
        self.row, at_once = footer.rows[first], FIRST_DECODE_ROWS

        def rows_at_once(rows: int, size: int) -> int:
            """How many rows fill two batches, if `rows` of them take `size` bytes."""
            return max(min(2 * batch_bytes * rows // (size + 1), most), 1)

        for index in range(first, last):
            group, rows = footer.metadata.row_group(index), 0
            before, size = footer.sizes[index] - footer.sizes[first], footer.sizes[index + 1] - footer.sizes[index]
            chunks = footer.text_chunks(group)
            # In a remote file, each page's header would take a request of its own.
            with copy_spans(source, map(span_of, chunks)) if self.is_remote else nullcontext(source) as local:
                columns = [ColumnPages(local, chunk) for chunk in chunks]
                self._reserve(sum(column.memory for column in columns), source, footer)
                most = self._most_rows(columns, group.num_rows)
                at_once = min(at_once, rows_at_once(group.num_rows, group.total_byte_size))
                parquet = _open(local, footer.metadata)
                for batch in parquet.iter_batches(at_once, [index], footer.names, use_threads=False):
                    rows, own = rows + batch.num_rows, batch.get_total_buffer_size()
                    self.consumed = before + size * rows // max(group.num_rows, rows, 1)
                    # Repeated values are stored once, so only decoding shows how large rows are.
                    at_once = min(4 * at_once, rows_at_once(batch.num_rows, own))
                    parquet.reader.set_batch_size(at_once)
                    yield batch, own
            if rows != group.num_rows:
                raise pa.ArrowInvalid(f"a row group of {group.num_rows:,} rows gave {rows:,}")

    def _reserve(self, size: int, source: Any, footer: _Footer) -> None:
        """Sets aside what a row group's pages take. A refusal names a budget for the largest in the file."""
        reservation = current_reservation(self.options.memory)
        if size > reservation.room_for(PAGES):
            for chunks in map(footer.text_chunks, map(footer.metadata.row_group, range(len(footer.rows) - 1))):
                if (most := sum(map(most_page_memory, chunks))) > size:
                    size = most if self.is_remote else max(size, page_memory(source, chunks))
        problem = f"{self.part.file.name} has a page that takes {format_size(size)} to read"
        reservation.reserve(PAGES, size, problem, ", or write it with smaller pages (PyArrow's write_batch_size)")

    def _most_rows(self, columns: list[ColumnPages], rows: int) -> int:
        """How many of a row group's rows may be decoded at once, however long the next ones are."""
        room = LEAST_DECODED_BYTES
        if not self.options.skips:  # Damage costs the rows decoded with it, and no budget may change what is skipped.
            room = max(room, current_reservation(self.options.memory).share // DECODED_SHARE)
        return min((column.rows_within(room // len(columns), rows, MAX_DECODE_ROWS) for column in columns), default=1)
