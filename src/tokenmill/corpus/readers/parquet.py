"""Parquet files, decoded a few megabytes at a time."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.readers.arrow_columns import column_at, text_path
from tokenmill.corpus.readers.table_file import FAILURES, TableReader, is_damage, open_table

LOCAL_READ_BYTES, REMOTE_READ_BYTES = 1 << 20, 1 << 23  # Without a buffer, Arrow reads a row group's column at once.
FIRST_DECODE_ROWS, MAX_DECODE_ROWS = 16, 1 << 14


class _Footer:
    """A file's index. `rows` and `sizes` say how many rows, and how much of the file, come before each row group."""

    def __init__(self, source: Any, file: File, options: ReadOptions) -> None:
        parquet = _open(source, file)
        self.metadata = metadata = parquet.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self.rows = list(accumulate((group.num_rows for group in groups), initial=0))
        if self.rows[-1] < metadata.num_rows:
            raise pa.ArrowInvalid(f"its row groups hold {self.rows[-1]:,} of its {metadata.num_rows:,} rows")
        stored = list(accumulate((group.total_byte_size + 1 for group in groups), initial=0))
        self.sizes = [(file.size or 0) * size // max(stored[-1], 1) for size in stored]
        self.path = text_path(parquet.schema_arrow, options, file.name)


def _open(source: Any, file: File, metadata: Any = None) -> Any:
    from pyarrow.parquet import ParquetFile

    size = REMOTE_READ_BYTES if file.is_remote else LOCAL_READ_BYTES
    return ParquetFile(source, metadata=metadata, buffer_size=size, pre_buffer=False, page_checksum_verification=True)


def row_group_ranges(part: FileRange, options: ReadOptions, range_bytes: int, *, share: bool) -> list[FileRange]:
    """Runs of row groups, which may `share` the footer. A damaged file stays whole, and reading it will say why."""
    try:
        with open_table(part.file) as source:
            footer = _Footer(source, part.file, options)
    except FAILURES as error:
        if not is_damage(error):
            raise
        return [part]
    first, last = part.span or (0, len(footer.rows) - 1)
    cuts, sizes = [first], footer.sizes
    for group in range(first + 1, last + 1):
        if sizes[group] - sizes[cuts[-1]] >= range_bytes or group == last:
            cuts.append(group)
    shared, groups = footer if share else None, len(sizes) - 1
    return [FileRange(part.file, sizes[b] - sizes[a], (a, b), b == groups, shared) for a, b in pairwise(cuts)] or [part]


class ParquetReader(TableReader):
    format = "Parquet"

    def columns(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        footer = self.part.footer or _Footer(source, self.part.file, self.options)
        parquet = _open(source, self.part.file, footer.metadata)
        first, last = self.part.span or (0, len(footer.rows) - 1)
        self.row, at_once = footer.rows[first], FIRST_DECODE_ROWS

        def rows_at_once(rows: int, size: int) -> int:
            """How many rows fill two batches, if `rows` of them take `size` bytes."""
            return min(max(2 * batch_bytes * rows // (size + 1), 1), MAX_DECODE_ROWS)

        for index in range(first, last):
            group, rows = footer.metadata.row_group(index), 0
            before, size = footer.sizes[index] - footer.sizes[first], footer.sizes[index + 1] - footer.sizes[index]
            at_once = min(at_once, rows_at_once(group.num_rows, group.total_byte_size))
            for batch in parquet.iter_batches(at_once, [index], [".".join(footer.path)], use_threads=False):
                rows += batch.num_rows
                self.consumed = before + size * rows // max(group.num_rows, rows, 1)
                # Repeated values are stored once, so only decoding shows how large rows are.
                at_once = min(4 * at_once, rows_at_once(batch.num_rows, batch.get_total_buffer_size()))
                parquet.reader.set_batch_size(at_once)
                yield column_at(batch, footer.path)
            if rows != group.num_rows:
                raise pa.ArrowInvalid(f"a row group of {group.num_rows:,} rows gave {rows:,}")
