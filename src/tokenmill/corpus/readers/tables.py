"""Tables in this process: `datasets`, Arrow, and what converts to Arrow without a copy."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.corpus.chunks import ROW_BYTES, AnyChunk
from tokenmill.corpus.columns import is_one_value
from tokenmill.corpus.options import ColumnPath, ReadOptions, ReadState
from tokenmill.corpus.readers import arrow_columns
from tokenmill.corpus.readers.arrow_columns import WINDOW_ROWS, Rows, column_at, field_paths, text_paths
from tokenmill.corpus.readers.arrow_rows import PYTHON_ROWS, SomeColumns, TableRows, rows_of
from tokenmill.corpus.readers.iterables import DIGEST_BATCH_BYTES, digest_of_rows, digest_of_values, is_instance
from tokenmill.corpus.report import joined, metered, reported
from tokenmill.corpus.scanning import find_invalid
from tokenmill.corpus.sources import digest_of
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import BATCH_BYTES
from tokenmill.jit.kernels import uses
from tokenmill.text.batch import Chunk, Shard
from tokenmill.text.strings import offsets_of

# Every rank reads a dataset at every start, to tell whether it has changed. Past these sizes, its files tell instead.
MAX_DIGEST_BYTES = 4 << 30
MAX_PYTHON_DIGEST_BYTES = 1 << 30  # Where rows become Python values.
MAX_WINDOW_ROWS = 1 << 12  # Such rows are gathered at a time. A shuffled dataset's are copied.


class Table:
    """An Arrow table whose `paths` lead to the text. If it is a `dataset`'s, that may list some rows in any order."""

    def __init__(self, name: str, table: Any, paths: list[ColumnPath], state: ReadState, dataset: Any = None) -> None:
        self.name, self.state, self._paths, self._dataset = name, state, paths, dataset
        self.options = ReadOptions(**state.chosen, convert=state.convert)
        self._table, self._is_plain = table, is_one_value(paths) and not state.convert
        # `select`, `shuffle` and `filter` leave the table as it is, and list the rows that remain.
        self._order = None if dataset is None or dataset._indices is None else dataset._indices.column(0)
        self._fields = list(dict.fromkeys(path[0] for path in field_paths(table.schema, state)))
        self._reader = TableRows(name, state, table.schema, paths)
        self._reader.count_missing(table, self._order)
        self._reader.missing.finish(len(self))

    def __len__(self) -> int:
        return len(self._table if self._order is None else self._order)

    @cached_property
    def size(self) -> int:
        data = column_at(self._table, self._paths[0]) if self._is_plain else self._table
        has_views = "_view" in str(data.type if self._is_plain else data.schema.types)  # Some releases lack `nbytes`.
        return int((data.get_total_buffer_size() if has_views else data.nbytes) * len(self) / max(len(data), 1))

    def chunks(self, start: int, stop: int, batch_bytes: int, reader: TableRows | None = None) -> Iterator[AnyChunk]:
        reader = reader or self._reader
        if self._is_plain:
            for rows in self._rows(start, stop):
                yield from reader.read_text(rows, lambda a, b: self._slice(self._of_fields, a, b), batch_bytes)
            return
        step = min(max(batch_bytes * len(self) // max(self.size, 1), PYTHON_ROWS), MAX_WINDOW_ROWS)
        for at in range(start, stop, step):
            yield from reader.read(self._slice(self._of_rows, at, min(at + step, stop)), at, batch_bytes)

    def shards(self, shard_bytes: int) -> list["TableShard"]:
        """A shard starts with the first row past each multiple of `shard_bytes`, however the column is chunked."""
        count, said = len(self), set[object]()
        if not self._is_plain:
            edges = pairwise([*range(0, count, max(count * shard_bytes // max(self.size, 1), 1)), count])
            return [TableShard(self, a, b, self.size * (b - a) // count, said) for a, b in edges]
        cuts, weight = {0: 0}, 0  # The weight before each cut row.
        for rows in self._rows(0, count):
            weights = weight + offsets_of(rows.lengths + ROW_BYTES)
            for row in np.flatnonzero(np.diff(weights // shard_bytes)).tolist():
                cuts[rows.first_row + row + 1] = int(weights[row + 1])
            weight = int(weights[-1])
        cuts[count] = weight
        return [TableShard(self, a, b, cuts[b] - cuts[a] - ROW_BYTES * (b - a), said) for a, b in pairwise(cuts)]

    def identity(self) -> object:
        """By all its content, or by its files if that would take long.

        The fingerprint that `datasets` keeps is of the recipe. It stays when a function gives other rows than before,
        and is random, so another on each rank, when caching is off or the function cannot be pickled.
        """
        is_large = self.size > (MAX_DIGEST_BYTES if self._is_plain else MAX_PYTHON_DIGEST_BYTES)
        if is_large and self._dataset is not None and (files := _describe_files(self._dataset.data)):
            order = () if self._order is None else (chunk.to_numpy() for chunk in self._order.chunks)
            return self._dataset._fingerprint, self._paths, files, digest_of((rows, rows[:0]) for rows in order)
        if not self.options.selects:
            return self._digest_text(self.state)
        fields = chain.from_iterable(window.to_pylist() for window in self._windows(self._of_fields))
        return self._digest_text(replace(self.state, keep=None, where=None, on_error="skip")), digest_of_values(fields)

    def _digest_text(self, options: ReadState) -> str:
        if options.convert:
            names = [path[0] for path in self._paths]
            return digest_of_rows(row for part in self._windows(self._of_rows) for row in rows_of(part.select(names)))
        if self._is_plain:
            every = self._rows(0, len(self))
            return digest_of((at.text(a, b), at.lengths[a:b]) for at in every for a, b, _ in at.runs(BATCH_BYTES))
        reader = TableRows(self.name, options, self._table.schema, self._paths)
        texts = (chunk.parse().documents for chunk in self.chunks(0, len(self), DIGEST_BATCH_BYTES, reader))
        return digest_of((each.text[: each.size], each.lengths) for each in texts)

    def _rows(self, start: int, stop: int) -> Iterator[Rows]:
        if self._order is None:
            yield from arrow_columns.rows_in_order(column_at(self._table[start:stop], self._paths[0]), start)
            return
        for first in range(start, stop, WINDOW_ROWS):
            wanted = self._order[first : min(first + WINDOW_ROWS, stop)]
            yield self._scattered.take(wanted.to_numpy().astype(np.int64), first)

    def _windows(self, columns: SomeColumns) -> Iterator[Any]:
        return (self._slice(columns, at, min(at + PYTHON_ROWS, len(self))) for at in range(0, len(self), PYTHON_ROWS))

    def _slice(self, columns: SomeColumns, start: int, stop: int) -> Any:
        rows = np.arange(start, stop) if self._order is None else self._order[start:stop].to_numpy().astype(np.int64)
        return columns.take(rows)

    @cached_property
    def _of_fields(self) -> SomeColumns:
        return SomeColumns(self._table, self._fields)

    @cached_property
    def _of_rows(self) -> SomeColumns:
        return SomeColumns(self._table, [*(path[0] for path in self._paths), *self._fields])

    @cached_property
    def _scattered(self) -> arrow_columns.Scattered:
        return arrow_columns.Scattered(column_at(self._table, self._paths[0]))


def _describe_files(data: Any) -> list[object] | None:
    """The files that a `datasets` table maps, and what it did to each. None if any of it is only in memory."""
    files: list[object] = []
    for block in chain.from_iterable(getattr(data, "blocks", [[data]])):
        try:
            status = os.stat(block.path)
        except (AttributeError, OSError):
            return None
        files.append((os.path.basename(block.path), status.st_size, status.st_mtime_ns, repr(block.replays)))
    return files


@uses(find_invalid)
class TableShard(Shard):
    def __init__(self, table: Table, start: int, stop: int, size: int, said: set[object]) -> None:
        self.table, self.start, self.stop, self._said = table, start, stop, said
        self.name, self.size = f"{table.name} [{start}:{stop}]", size
        self.library_bytes = table.options.library_bytes
        self.process_bytes = table.options.process_bytes(has_tables=True)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        table, done = self.table, 0

        def count(chunk: AnyChunk) -> AnyChunk:
            nonlocal done
            done += chunk.source_bytes
            return chunk

        chunks = metered(map(count, table.chunks(self.start, self.stop, batch_bytes)), self.size, lambda: done)
        return joined(reported(chunks, table.name, table.state, self._said), batch_bytes)

    def preview(self) -> "TableShard":
        return TableShard(self.table, self.start, self.stop, self.size or 0, set())


def table_source(thing: Any, options: ReadOptions, name: str) -> Table:
    """A single column holds the text, or the messages."""
    state, dataset = ReadState.of(options), None
    if is_instance(thing, "datasets", "Dataset"):
        dataset, thing = thing, thing.data.table
    elif is_instance(thing, "pandas", "Series"):
        thing = pa.array(thing.array)
    elif is_instance(thing, "polars", "DataFrame", "Series"):
        thing = thing.to_arrow()
    if isinstance(thing, pa.Table | pa.RecordBatch):
        table = pa.table(thing) if isinstance(thing, pa.RecordBatch) else thing
        return Table(name, table, text_paths(table.schema, state, name, table.select), state, dataset)
    if not (options.convert or arrow_columns.is_text(thing.type)):
        raise TokenmillError(f"{name} is not text but {thing.type}; pass a column of strings")
    column = "messages" if options.convert else "text"
    return Table(name, pa.table({column: thing}), [(column,)], state)
