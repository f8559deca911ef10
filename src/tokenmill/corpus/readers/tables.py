"""Tables in this process: `datasets`, Arrow, and what converts to Arrow without a copy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.corpus.chunks import ROW_BYTES
from tokenmill.corpus.columns import is_one_value
from tokenmill.corpus.missing import MissingText
from tokenmill.corpus.options import ColumnPath, ReadOptions, ReadState
from tokenmill.corpus.readers import arrow_columns
from tokenmill.corpus.readers.arrow_columns import Rows, column_at, count_missing, python_rows, text_paths
from tokenmill.corpus.readers.iterables import Items, is_instance
from tokenmill.corpus.report import joined, reported
from tokenmill.corpus.sources import digest_of
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import BATCH_BYTES
from tokenmill.text.batch import Chunk, Shard
from tokenmill.text.strings import offsets_of

MAX_DIGEST_BYTES = 4 << 30  # Every rank reads this much of a dataset at every start, to tell whether it has changed.
SAMPLE_ROWS = 1024
PYTHON_ROWS = 128  # The rows that become Python values at a time.


@dataclass(eq=False)
class Table:
    """A column of strings. `order` lists the rows to read, if not all in turn. `recipe` is what `datasets` calls it."""

    name: str
    column: Any
    options: ReadOptions
    state: ReadState
    order: Any = None
    recipe: str | None = None

    def __len__(self) -> int:
        return len(self.column if self.order is None else self.order)

    @cached_property
    def size(self) -> int:
        column = self.column  # Some releases of Arrow have no `nbytes` for views.
        nbytes = column.get_total_buffer_size() if str(column.type).endswith("_view") else column.nbytes
        return int(nbytes * len(self) / max(len(self.column), 1))

    def rows(self, start: int, stop: int) -> Iterator[Rows]:
        if self.order is None:
            yield from arrow_columns.rows_in_order(self.column.slice(start, stop - start), start)
            return
        for first in range(start, stop, arrow_columns.WINDOW_ROWS):
            wanted = self.order.slice(first, min(arrow_columns.WINDOW_ROWS, stop - first))
            yield self._scattered.take(wanted.to_numpy().astype(np.int64), first)

    @cached_property
    def _scattered(self) -> arrow_columns.Scattered:
        return arrow_columns.Scattered(self.column)

    def shards(self, shard_bytes: int) -> list["TableShard"]:
        """A shard starts with the first row past each multiple of `shard_bytes`, however the column is chunked."""
        cuts, weight = {0: 0}, 0  # The weight before each cut row.
        for rows in self.rows(0, len(self)):
            weights = weight + offsets_of(rows.lengths + ROW_BYTES)
            for row in np.flatnonzero(np.diff(weights // shard_bytes)).tolist():
                cuts[rows.first_row + row + 1] = int(weights[row + 1])
            weight = int(weights[-1])
        cuts[len(self)] = weight
        said: set[object] = set()
        return [TableShard(self, a, b, cuts[b] - cuts[a] - ROW_BYTES * (b - a), said) for a, b in pairwise(cuts)]

    def identity(self, max_digest_bytes: int = MAX_DIGEST_BYTES) -> object:
        """By content, unless that would take long.

        The fingerprint that `datasets` keeps is of the recipe. It stays when a function gives other rows than before,
        and is random, so another on each rank, when caching is off or the function cannot be pickled.
        """
        if self.recipe is None or self.size <= max_digest_bytes:
            return _digest(self.rows(0, len(self)))
        sample = [len(self) * number // SAMPLE_ROWS for number in range(SAMPLE_ROWS)]
        return self.recipe, len(self), _digest(rows for row in sample for rows in self.rows(row, row + 1))


def _digest(every: Iterable[Rows]) -> str:
    return digest_of((rows.text(a, b), rows.lengths[a:b]) for rows in every for a, b, _ in rows.runs(BATCH_BYTES))


class TableShard(Shard):
    def __init__(self, table: Table, start: int, stop: int, size: int, said: set[object]) -> None:
        self.table, self.start, self.stop, self._said = table, start, stop, said
        self.name, self.size = f"{table.name} [{start}:{stop}]", size

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        table, every = self.table, self.table.rows(self.start, self.stop)
        chunks = (chunk for rows in every for chunk in rows.chunks(table.name, table.options, batch_bytes))
        return joined(reported(chunks, table.name, table.state, self._said), batch_bytes)


@dataclass(frozen=True)
class _PythonRows:
    """The rows of a table or dataset as Python values, for lists and joined columns. It can be read again."""

    table: Any
    paths: list[ColumnPath]

    def __iter__(self) -> Iterator[Any]:
        for at in range(0, len(self.table), PYTHON_ROWS):
            yield from python_rows(self.table[at : at + PYTHON_ROWS], self.paths)


def table_source(thing: Any, options: ReadOptions, name: str) -> Table | Items:
    state = ReadState.of(options)
    if is_instance(thing, "pandas", "Series"):
        thing = pa.array(thing.array)
    elif is_instance(thing, "polars", "DataFrame", "Series"):
        thing = thing.to_arrow()
    is_dataset = is_instance(thing, "datasets", "Dataset")
    if is_dataset or isinstance(thing, pa.Table | pa.RecordBatch):
        table = thing.data.table if is_dataset else thing
        paths = text_paths(table.schema, state, name, table.select)
        # `select`, `shuffle` and `filter` leave the table as it is, and list the rows that remain.
        order = thing._indices.column(0) if is_dataset and thing._indices is not None else None
        count_missing(missing := MissingText(name, paths, state), table, table.schema, paths, order)
        missing.finish(len(thing))
        if not is_one_value(paths):
            rows = _PythonRows(thing.with_format("arrow") if is_dataset else thing, paths)
            return Items(rows, options, name, batched=False, stored=True, paths=paths)
        if is_dataset:
            return Table(name, column_at(table, paths[0]), options, state, order, f"{thing._fingerprint} {paths[0]}")
        thing = column_at(table, paths[0])
    if not arrow_columns.is_text(thing.type):
        raise TokenmillError(f"{name} is not text but {thing.type}; pass a column of strings")
    return Table(name, thing if isinstance(thing, pa.ChunkedArray) else pa.chunked_array([thing]), options, state)
