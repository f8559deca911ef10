"""The values that `--keep` names, as a Parquet file for each part. This module loads PyArrow.

A file's bytes follow from its values and its schema alone, however they came in batches. So the batches wait in a
temporary file until the part ends, and row groups are cut by the values. A part that turns out to have narrower types
than the whole job, such as integers where later rows have floats, is written again at the end.
"""

import base64
import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.files.folders import Folder
from tokenmill.files.local import cache_folder, writing
from tokenmill.store.checksums import CheckedFile, ColumnWriter
from tokenmill.store.manifest import digest
from tokenmill.text.columns import conform, unify_schemas, without_labels
from tokenmill.text.strings import offsets_of
from tokenmill.types import Array, Int64s

GROUP_ROWS = 1 << 15  # A row group ends with the row that takes it to either limit. `origin` reads a whole one.
GROUP_BYTES = 1 << 22
HELD_BYTES = 1 << 20  # Of waiting batches, before they go to the disk.


def encode_schema(schema: Any) -> str:
    """For JSON, with the names of the files that gave each type. Unifying puts those names in one order."""
    return base64.b64encode(unify_schemas(schema, without_labels(schema)).serialize()).decode()


def decode_schema(text: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def identify_schema(schema: Any) -> str:
    return digest(without_labels(schema).serialize())


class KeptWriter(ColumnWriter):
    def __init__(self, folder: Folder, name: str, closing: ExitStack) -> None:
        super().__init__(folder, name, closing)
        self._waiting = closing.enter_context(tempfile.SpooledTemporaryFile(HELD_BYTES, dir=str(cache_folder())))  # noqa: SIM115
        self._sizes: list[int] = []
        self._schema: Any = None

    def append(self, values: Any) -> None:
        self._schema = unify_schemas(self._schema, values.schema)
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), values.schema) as stream:
            stream.write(values)
        with writing(cache_folder()):
            self._sizes.append(self._waiting.write(sink.getvalue()))

    def finish(self) -> None:
        with writing(cache_folder()):
            self._waiting.seek(0)
        self.write_tables((pa.ipc.open_stream(self._waiting.read(n)).read_all() for n in self._sizes), self._schema)

    def write_tables(self, tables: Iterable[Any], schema: Any) -> None:
        self.fields["schema"], schema = identify_schema(schema), without_labels(schema)
        sink = io.BytesIO()
        with pq.ParquetWriter(sink, schema, compression="zstd", write_statistics=False) as writer:
            for group in _cut_row_groups(conform(table, schema) for table in tables):
                writer.write_table(group)
                self.write(sink.getvalue())
                sink.seek(0)
                sink.truncate()
        self.write(sink.getvalue())


def _cut_row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    held, rows, size = [], 0, 0
    for table in tables:
        ends, start = offsets_of(np.sum([_weigh(column.combine_chunks()) for column in table.columns], axis=0)), 0
        while start < len(table):
            stop = min(len(table), start + GROUP_ROWS - rows, int(ends.searchsorted(ends[start] + GROUP_BYTES - size)))
            held.append(table[start:stop])
            rows, size, start = rows + stop - start, size + int(ends[stop] - ends[start]), stop
            if rows == GROUP_ROWS or size >= GROUP_BYTES:
                yield pa.concat_tables(held).combine_chunks()
                held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _weigh(values: Any) -> Int64s:
    """About the bytes of each value. What Arrow leaves under a null is arbitrary, and must not count."""
    kind = values.type
    sizes: Array = np.zeros(len(values), np.int64)
    if pa.types.is_struct(kind):
        sizes = sum(map(_weigh, values.flatten()), sizes)
    elif kind in (pa.string(), pa.binary()):
        sizes = np.diff(np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset))
    elif pa.types.is_list(kind) or pa.types.is_map(kind):
        sizes = np.diff(offsets_of(_weigh(values.values))[values.offsets.to_numpy()])
    if values.null_count:
        sizes = sizes * values.is_valid().to_numpy(zero_copy_only=False)
    return sizes.astype(np.int64) + 8


class KeptFile(io.RawIOBase):
    """A part's Parquet file. PyArrow reads it through this object, so that every byte is checked."""

    def __init__(self, file: CheckedFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start, self._position = self._position, min(self._position + size, self._file.size)
        return self._file.read(start, self._position)

    def read_schema(self) -> Any:
        return pq.read_schema(self)

    def read_groups(self, names: Sequence[str] | None = None, first: int = 0) -> Iterator[tuple[int, Any]]:
        """The row groups from the one with the row `first` on, each after the number of its own first row."""
        # Reading ahead leaves this object with Arrow's threads, which abort the process if they free it during exit.
        reader, start = pq.ParquetFile(self, pre_buffer=False).reader, 0
        # `ParquetFile` would take the name `meta.score` for a path into a struct.
        leaves = [at for at, path in enumerate(reader.column_paths) if names is None or path[0] in names]
        for group in range(reader.num_row_groups):
            stop = start + reader.metadata.row_group(group).num_rows
            if stop > first:
                yield start, reader.read_row_group(group, leaves, use_threads=False)
            start = stop
