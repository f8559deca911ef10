"""Parquet files, decoded a few megabytes at a time."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import Any

import pyarrow as pa

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import EACH, ReadState
from tokenmill.corpus.readers.arrow_columns import SAMPLE_ROWS, field_paths, text_paths
from tokenmill.corpus.readers.parquet_pages import ColumnPages, most_page_memory, page_memory, span_of
from tokenmill.corpus.readers.table_file import FAILURES, PAGES, TableReader, copy_spans, is_damage, open_table
from tokenmill.errors import TokenmillError
from tokenmill.execution.reservations import current_reservation
from tokenmill.execution.resources import MIB
from tokenmill.progress import format_size

COUNTS_KEY = b"tokenmill.counts"  # In the metadata of a counts file.
READ_BYTES = 1 << 20  # Without a buffer, Arrow reads a row group's column at once.
FIRST_DECODE_ROWS, MAX_DECODE_ROWS = 16, 1 << 14
USUAL_PAGE_ROWS = 1024  # PyArrow ends a page only after so many rows, however long they are.
SAMPLED_PAGES = 4
LEAST_DECODED_BYTES = 16 * MIB  # Rows that are decoded at once may fill this,
DECODED_SHARE = 8  # or an eighth of a piece's memory.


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
