"""Parquet files, decoded a few megabytes at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import Any

import pyarrow as pa

from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import EACH, ReadState
from tokenmill.corpus.readers.arrow_columns import SAMPLE_ROWS, text_paths
from tokenmill.corpus.readers.parquet_pages import MOST_PER_BYTE, page_memory
from tokenmill.corpus.readers.table_file import FAILURES, TableReader, is_damage, open_table
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, MIN_MEMORY
from tokenmill.progress import format_size

COUNTS_KEY = b"tokenmill.counts"  # In the metadata of a counts file.
LOCAL_READ_BYTES, REMOTE_READ_BYTES = 1 << 20, 1 << 23  # Without a buffer, Arrow reads a row group's column at once.
FIRST_DECODE_ROWS, MAX_DECODE_ROWS = 16, 1 << 14
USUAL_PAGE_ROWS = 1024  # PyArrow ends a page only after so many rows, however long they are.
SAMPLED_PAGES = 4
MEMORY_PER_ROW = 2 * MIB  # Nothing tells a row's size before it is decoded, so the budget bounds the rows at once.


class _Footer:
    """A file's index. `rows` and `sizes` say how many rows, and how much of the file, come before each row group."""

    def __init__(self, source: Any, file: File, options: ReadState) -> None:
        parquet = _open(source, file)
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

        self.paths = text_paths(parquet.schema_arrow, options, file.name, sample)
        self.names = [".".join(takewhile(EACH.__ne__, path)) for path in self.paths]
        self.guesses = options.guesses

    def text_chunks(self, group: Any) -> list[Any]:
        """The column chunks of a row group that are read."""
        prefixes = tuple(f"{name}." for name in self.names)
        chunks = map(group.column, range(group.num_columns))
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]

    def likely_page_memory(self, path: str) -> int:
        """By the first pages of the row group whose rows are longest. To look at all would delay the job."""
        groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        groups.sort(key=lambda group: group.total_byte_size / max(group.num_rows, USUAL_PAGE_ROWS))
        return page_memory(path, self.text_chunks(groups[-1]), SAMPLED_PAGES) if groups else 0


def _open(source: Any, file: File, metadata: Any = None) -> Any:
    from pyarrow.parquet import ParquetFile

    size = REMOTE_READ_BYTES if file.is_remote else LOCAL_READ_BYTES
    return ParquetFile(source, metadata=metadata, buffer_size=size, pre_buffer=False, page_checksum_verification=True)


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
            part = replace(part, pages=footer.likely_page_memory(part.file.path))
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
        parquet = _open(source, self.part.file, footer.metadata)
        first, last = self.part.span or (0, len(footer.rows) - 1)
        self.paths, self.row, at_once = footer.paths, footer.rows[first], FIRST_DECODE_ROWS
        # Damage costs the rows that are decoded with it, and the budget must not change what is skipped.
        memory = MIN_MEMORY if self.options.skips else self.options.memory
        most = min(memory // MEMORY_PER_ROW, MAX_DECODE_ROWS) if memory else MAX_DECODE_ROWS

        def rows_at_once(rows: int, size: int) -> int:
            """How many rows fill two batches, if `rows` of them take `size` bytes."""
            return max(min(2 * batch_bytes * rows // (size + 1), most), 1)

        for index in range(first, last):
            group, rows = footer.metadata.row_group(index), 0
            if isinstance(source, pa.OSFile):  # Elsewhere each page would take a request.
                self._require_room(footer, group)
            before, size = footer.sizes[index] - footer.sizes[first], footer.sizes[index + 1] - footer.sizes[index]
            at_once = min(at_once, rows_at_once(group.num_rows, group.total_byte_size))
            for batch in parquet.iter_batches(at_once, [index], footer.names, use_threads=False):
                rows, own = rows + batch.num_rows, batch.get_total_buffer_size()
                self.consumed = before + size * rows // max(group.num_rows, rows, 1)
                # Repeated values are stored once, so only decoding shows how large rows are.
                at_once = min(4 * at_once, rows_at_once(batch.num_rows, own))
                parquet.reader.set_batch_size(at_once)
                yield batch, own
            if rows != group.num_rows:
                raise pa.ArrowInvalid(f"a row group of {group.num_rows:,} rows gave {rows:,}")

    def _require_room(self, footer: _Footer, group: Any) -> None:
        """Refuses a row group whose pages do not fit in the budget. They are looked at only if it is in doubt."""
        if self.options.fits(MOST_PER_BYTE * group.total_byte_size):
            return
        size = page_memory(self.part.file.path, footer.text_chunks(group))
        problem = f"{self.part.file.name} has a page that takes {format_size(size)} to read"
        self.options.require_room(size, problem, ", or write it with smaller pages (PyArrow's write_batch_size)")
