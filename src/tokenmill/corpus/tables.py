"""Tables in this process: `datasets`, Arrow, and what converts to Arrow without a copy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.corpus.arrow import WINDOW_ROWS, Scattered, Spans, column_at, is_text, spans_in_order, text_path
from tokenmill.corpus.chunks import ROW_BYTES, joined
from tokenmill.corpus.iterables import is_instance
from tokenmill.corpus.options import Options
from tokenmill.corpus.sources import Digest
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import BATCH_BYTES
from tokenmill.text.batch import Chunk, Shard
from tokenmill.text.strings import offsets_of

MAX_DIGEST_BYTES = 4 << 30  # Every rank reads this much of a dataset at every start, to tell whether it has changed.
SAMPLE_ROWS = 1024


class Table:
    """A column of strings; `order` lists the rows to read, if not all in turn."""

    def __init__(
        self, name: str, column: Any, options: Options, order: Any = None, fingerprint: str | None = None
    ) -> None:
        self.name, self.options = name, options
        self._column, self._order, self._fingerprint = column, order, fingerprint
        self._rows = len(column if order is None else order)

    @cached_property
    def size(self) -> int:
        column = self._column  # Some releases of Arrow have no `nbytes` for views.
        nbytes = column.get_total_buffer_size() if str(column.type).endswith("_view") else column.nbytes
        return int(nbytes * self._rows / max(len(self._column), 1))

    def spans(self, start: int, stop: int) -> Iterator[Spans]:
        if self._order is None:
            yield from spans_in_order(self._column.slice(start, stop - start), start)
            return
        for first in range(start, stop, WINDOW_ROWS):
            rows = self._order.slice(first, min(WINDOW_ROWS, stop - first)).to_numpy().astype(np.int64)
            yield self._scattered.spans(rows, first)

    @cached_property
    def _scattered(self) -> Scattered:
        return Scattered(self._column)

    def shards(self, shard_bytes: int) -> list["TableShard"]:
        """A shard starts with the first row past each multiple of `shard_bytes`, however the column is chunked."""
        cuts, weight = {0: 0}, 0  # The weight before each cut row.
        for spans in self.spans(0, self._rows):
            weights = weight + offsets_of(spans.lengths + ROW_BYTES)
            for row in np.flatnonzero(np.diff(weights // shard_bytes)).tolist():
                cuts[spans.first_row + row + 1] = int(weights[row + 1])
            weight = int(weights[-1])
        cuts[self._rows] = weight
        return [
            TableShard(
                self,
                start,
                stop,
                cuts[stop] - cuts[start] - ROW_BYTES * (stop - start),
                f"{self.name} [{start}:{stop}]",
            )
            for start, stop in pairwise(cuts)
        ]

    def identity(self) -> object:
        """By content, unless that would take long.

        The fingerprint that `datasets` keeps is of the recipe. It stays when a function gives other rows than before,
        and is random, so another on each rank, when caching is off or the function cannot be pickled.
        """
        if self._fingerprint is None or self.size <= MAX_DIGEST_BYTES:
            return _digest(self.spans(0, self._rows))
        rows = [self._rows * number // SAMPLE_ROWS for number in range(SAMPLE_ROWS)]
        return self._fingerprint, self._rows, _digest(spans for row in rows for spans in self.spans(row, row + 1))


def _digest(every: Iterable[Spans]) -> str:
    digest = Digest()
    for spans in every:
        offsets = offsets_of(spans.lengths)
        cuts = np.flatnonzero(np.diff(offsets // BATCH_BYTES))  # A long row stands alone, and so is never copied.
        for start, stop in pairwise(sorted({0, *cuts.tolist(), *(cuts + 1).tolist(), len(spans.lengths)})):
            digest.add(spans.text(start, stop), spans.lengths[start:stop])
    return digest.value


@dataclass(frozen=True)
class TableShard(Shard):
    table: Table
    start: int
    stop: int
    size: int
    name: str

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        table = self.table
        every = table.spans(self.start, self.stop)
        chunks = (chunk for spans in every for chunk in spans.chunks(table.name, table.options, batch_bytes))
        return joined(chunks, batch_bytes)


def table_source(thing: Any, options: Options, name: str) -> Table:
    if is_instance(thing, "datasets", "Dataset"):
        path = text_path(thing.data.schema, options, name)
        # `select`, `shuffle` and `filter` leave the table as it is, and list the rows that remain.
        order = None if thing._indices is None else thing._indices.column(0)
        return Table(name, column_at(thing.data.table, path), options, order, f"{thing._fingerprint} {path}")
    if is_instance(thing, "pandas", "Series"):
        thing = pa.array(thing.array)
    elif is_instance(thing, "polars", "DataFrame", "Series"):
        thing = thing.to_arrow()
    if isinstance(thing, pa.Table | pa.RecordBatch):
        thing = column_at(thing, text_path(thing.schema, options, name))
    if not is_text(thing.type):
        raise TokenmillError(f"{name} is not text but {thing.type}; pass a column of strings")
    return Table(name, thing if isinstance(thing, pa.ChunkedArray) else pa.chunked_array([thing]), options)
