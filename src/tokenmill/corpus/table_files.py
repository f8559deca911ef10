"""Parquet and Arrow files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa

from tokenmill.corpus.arrow import column_at, spans_in_order, text_path
from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.files import File
from tokenmill.corpus.options import Options
from tokenmill.corpus.streams import Stream
from tokenmill.errors import TokenmillError
from tokenmill.runtime import progress
from tokenmill.runtime.files import cache_folder, writing

READ_BYTES = 1 << 20  # Without a buffer, Arrow reads a row group's whole column at once.
DECODE_BYTES = 1 << 22
MAX_DECODE_ROWS = 1 << 14  # A dictionary-encoded column may be far larger than its metadata says.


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

    return pq.ParquetFile(source, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True)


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
        for index in range(start, stop):
            group, before, rows = metadata.row_group(index), self.consumed, 0
            at_once = min(max(DECODE_BYTES * group.num_rows // (group.total_byte_size + 1), 1), MAX_DECODE_ROWS)
            for batch in parquet.iter_batches(at_once, [index], [".".join(path)], use_threads=False):
                rows += batch.num_rows
                self.consumed = before + sizes[index] * rows // max(group.num_rows, rows, 1)
                yield column_at(batch, path)

    def _arrow(self, source: BinaryIO) -> Iterator[Any]:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        path = text_path(reader.schema, self._options, self._file.name)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            self.consumed = source.tell()
            column = batch.column(batch.schema.names.index(path[0]))
            column.validate(full=not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)))
            yield column_at(batch, path)


def _spooled(stream: Stream, spool: BinaryIO) -> BinaryIO:
    """These formats keep their index at the end, so what cannot seek is copied to disk."""
    for piece in stream.pieces():
        with writing(cache_folder()):
            spool.write(piece)
    return spool
