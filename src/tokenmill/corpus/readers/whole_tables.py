"""Whole rows of Arrow tables and of `datasets`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.readers.arrow_rows import PYTHON_ROWS, rows_of
from tokenmill.corpus.readers.iterables import is_instance
from tokenmill.corpus.readers.whole_items import digest_of_rows
from tokenmill.corpus.readers.whole_rows import converted_batches
from tokenmill.text.batch import Chunk, Shard

MAX_DIGEST_BYTES = 1 << 30  # A larger dataset is recognised by its fingerprint and a sample of its rows.
SAMPLE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class RowTable:
    """A table, or a dataset in the Arrow format, as a source. `recipe` is what `datasets` calls it."""

    name: str
    table: Any
    options: ReadOptions
    size: int
    recipe: str | None = None

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        for at in range(start, stop, PYTHON_ROWS):
            some = self.table[at : min(at + PYTHON_ROWS, stop)]
            yield from rows_of(some.select(self.options.converted_columns(some.schema.names)))

    def shards(self, shard_bytes: int) -> list["RowShard"]:
        count = len(self.table)
        step = max(count * shard_bytes // max(self.size, 1), 1)
        return [RowShard(self, start, min(start + step, count)) for start in range(0, count, step)]

    def identity(self) -> object:
        count = len(self.table)
        if self.recipe is None or self.size <= MAX_DIGEST_BYTES:
            return digest_of_rows(self.rows(0, count))
        sample = [count * number // SAMPLE_ROWS for number in range(SAMPLE_ROWS)]
        return self.recipe, count, digest_of_rows(row for at in sample for row in self.rows(at, at + 1))


class RowShard(Shard):
    def __init__(self, source: RowTable, start: int, stop: int) -> None:
        self._source, self._start, self._stop = source, start, stop
        self.name, self.size = f"{source.name} [{start}:{stop}]", source.size * (stop - start) // len(source.table)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        source, left = self._source, self.size or 0
        rows, state = source.rows(self._start, self._stop), ReadState.of(source.options)
        for batch in converted_batches(rows, source.name, state, batch_bytes, self._start):
            share = min((self.size or 0) * len(batch.documents) // (self._stop - self._start) + 1, left)
            yield replace(batch, source_bytes=share)
            left -= share


def row_table(thing: Any, options: ReadOptions, name: str) -> RowTable:
    """A single column holds the messages."""
    if is_instance(thing, "datasets", "Dataset"):
        size = thing.data.nbytes * len(thing) // max(len(thing.data), 1)
        return RowTable(name, thing.with_format("arrow"), options, size, thing._fingerprint)
    if is_instance(thing, "pandas", "Series"):
        thing = pa.array(thing.array)
    elif is_instance(thing, "polars", "DataFrame", "Series"):
        thing = thing.to_arrow()
    if not isinstance(thing, pa.Table | pa.RecordBatch):
        thing = pa.table({"messages": thing})
    return RowTable(name, thing, options, thing.get_total_buffer_size())
