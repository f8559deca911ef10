"""Parquet and Arrow files."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa

from tokenmill import progress
from tokenmill.corpus.arrow import column_at, spans_in_order, text_path
from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.files import File
from tokenmill.corpus.options import Options
from tokenmill.corpus.streams import Stream
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import cache_folder, writing

READ_BYTES = 1 << 20  # Without a buffer, Arrow reads a row group's whole column at once.
DECODE_BYTES = 1 << 22
FIRST_DECODE_ROWS = 16
MAX_DECODE_ROWS = 1 << 14

_BINARY = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


class _Damaged(Exception):
    pass


@contextmanager
def _reading() -> Iterator[None]:
    """Tells what is wrong with a file's content from what is wrong with the disk or the network."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) or isinstance(error, FileNotFoundError | MemoryError):
            raise
        raise _Damaged(" ".join(str(error).split())[:200]) from None


def _open_parquet(source: BinaryIO) -> Any:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(source, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True)
    metadata = parquet.metadata
    rows = sum(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    if rows < metadata.num_rows:
        raise _Damaged(f"its row groups hold {rows:,} of its {metadata.num_rows:,} rows")
    return parquet


def _group_sizes(metadata: Any, file: File) -> list[int]:
    """The share of the file's size that each row group stands for."""
    stored = [metadata.row_group(group).total_byte_size + 1 for group in range(metadata.num_row_groups)]
    total, done, sizes = sum(stored), 0, []
    for size in stored:
        sizes.append((file.size or 0) * (done + size) // total - (file.size or 0) * done // total)
        done += size
    return sizes


def row_group_spans(
    source: BinaryIO, file: File, options: Options, part_bytes: int
) -> list[tuple[tuple[int, int], int]]:
    """Runs of row groups, each with its size. A damaged file has none, and reading it will say so."""
    try:
        with _reading():
            parquet = _open_parquet(source)
    except _Damaged:
        return []
    text_path(parquet.schema_arrow, options, file.name)
    sizes = _group_sizes(parquet.metadata, file)
    spans, start, size = [], 0, 0
    for group, own in enumerate(sizes):
        size += own
        if size >= part_bytes or group == len(sizes) - 1:
            spans.append(((start, group + 1), size))
            start, size = group + 1, 0
    return spans


class TableFile:
    """Reads the text column. `consumed` says how much of the file that has taken so far."""

    def __init__(self, file: File, kind: str, groups: tuple[int, int] | None, options: Options) -> None:
        self.consumed = 0
        self._file, self._kind, self._groups, self._options = file, kind, groups, options
        self._row = 0

    def chunks(self, source: BinaryIO | Stream, batch_bytes: int) -> Iterator[AnyChunk]:
        try:
            with ExitStack() as stack, _reading():
                if isinstance(source, Stream):
                    source = _spooled(source, stack.enter_context(TemporaryFile(dir=cache_folder())))
                source.seek(0)
                for column in self._parquet(source) if self._kind == "parquet" else self._arrow(source):
                    for spans in spans_in_order(column, self._row):
                        yield from spans.chunks(self._file.name, self._options, batch_bytes)
                    self._row += len(column)
        except pa.ArrowMemoryError as error:
            raise TokenmillError(
                f"{self._file.name}, from row {self._row + 1:,}: damaged, or too large for this machine ({error}); "
                "fetch it again, or write it in smaller batches"
            ) from None
        except _Damaged as cause:
            place = f"{self._file.name}, from row {self._row + 1:,}" if self._row else self._file.name
            damage = f"{place}: cut off, damaged or not {self._kind.title()} ({cause})"
            if not self._options.skips:
                raise TokenmillError(
                    f"{damage}; fetch it again, or pass --on-error skip to leave out the rest"
                ) from None
            progress.note(f"{damage}; the rest of it counts as one skipped row")
            yield skipped_row()

    def _parquet(self, source: BinaryIO) -> Iterator[Any]:
        parquet = _open_parquet(source)
        metadata, sizes = parquet.metadata, _group_sizes(parquet.metadata, self._file)
        path = text_path(parquet.schema_arrow, self._options, self._file.name)
        start, stop = self._groups or (0, metadata.num_row_groups)
        self._row = sum(metadata.row_group(group).num_rows for group in range(start))
        at_once = FIRST_DECODE_ROWS
        for index in range(start, stop):
            group, before, rows = metadata.row_group(index), self.consumed, 0
            at_once = min(at_once, _rows_at_once(group.num_rows, group.total_byte_size))
            for batch in parquet.iter_batches(at_once, [index], [".".join(path)], use_threads=False):
                rows += batch.num_rows
                self.consumed = before + sizes[index] * rows // max(group.num_rows, rows, 1)
                # Repeated values are stored once, so only decoding shows how large rows are.
                at_once = min(4 * at_once, _rows_at_once(batch.num_rows, batch.get_total_buffer_size()))
                parquet.reader.set_batch_size(at_once)
                yield column_at(batch, path)
            if rows != group.num_rows:
                raise _Damaged(f"a row group of {group.num_rows:,} rows gave {rows:,}")

    def _arrow(self, source: BinaryIO) -> Iterator[Any]:
        is_file = source.read(6) == b"ARROW1"
        bounded = _Bounded(source)
        reader = pa.ipc.open_file(bounded) if is_file else pa.ipc.open_stream(bounded)
        path = text_path(reader.schema, self._options, self._file.name)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            self.consumed = source.tell()
            batch.column(batch.schema.names.index(path[0])).validate()
            column = column_at(batch, path)
            _require_sound(column)
            yield column
        if not is_file and source.read(1):
            raise _Damaged("more follows the end of its stream")


class _Bounded:
    """A file that never makes room for more than it holds, whatever a damaged length asks for."""

    closed = False

    def __init__(self, source: BinaryIO) -> None:
        self._source, self._size = source, source.seek(0, os.SEEK_END)
        self.seek, self.tell = source.seek, source.tell
        source.seek(0)

    def read(self, size: int) -> bytes:
        return self._source.read(min(size, self._size))


def _require_sound(column: Any) -> None:
    """Checks all that points into memory. Bad UTF-8 is left to be found by its row."""
    if pa.types.is_dictionary(column.type):
        column = pa.DictionaryArray.from_arrays(column.indices, _as_binary(column.dictionary), safe=False)
    _as_binary(column).validate(full=True)


def _as_binary(array: Any) -> Any:
    return array.view(_BINARY[array.type]) if array.type in _BINARY else array


def _rows_at_once(rows: int, size: int) -> int:
    """How many rows to decode together, if `rows` of them take `size` bytes."""
    return min(max(DECODE_BYTES * rows // (size + 1), 1), MAX_DECODE_ROWS)


def _spooled(stream: Stream, spool: BinaryIO) -> BinaryIO:
    """These formats keep their index at the end, so what cannot seek is copied to disk."""
    for piece in stream.pieces():
        with writing(cache_folder()):
            spool.write(piece)
    return spool
