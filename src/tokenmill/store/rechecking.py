"""Encodes inputs that may have changed, and compares the result with the store.

Only that can show a file to be unchanged: a checksum of each input would slow down every first run.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.encode.encoder import Encoding
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.store.columns import COLUMNS, KEPT, ROW, TOKEN
from tokenmill.store.inputs import UNLISTED, Input
from tokenmill.store.job import EncodedBatch, ShardPosition
from tokenmill.store.reader import Reader, Stream
from tokenmill.store.reuse import ANOTHER_CORPUS, Differs, Match, name_input
from tokenmill.store.sources import Sources
from tokenmill.store.store import Store
from tokenmill.text.batch import Chunk
from tokenmill.text.statistics import Statistics
from tokenmill.types import Array

RUN = 1 << 14


def recheck(
    store: Store, match: Match, sources: Sources, make_encoder: Callable[[], Encoding], resources: Resources
) -> None:
    """Raises unless the touched inputs, and those that an earlier release may have read otherwise, are as stored."""
    kept = match.kept
    is_counted = kept[0].options != UNLISTED
    positions = dict(zip(range(not is_counted, len(kept)), match.positions, strict=True))
    touched = set(match.touched)
    chosen = sorted(touched | {at for at in match.doubtful if sources.is_read_differently(positions[at])})
    if not chosen:
        return
    # Where the documents of each input are not known, all inputs are compared with all documents.
    runs = [[at for _, at in run] for _, run in groupby(enumerate(chosen), lambda pair: pair[1] - pair[0])]
    runs = runs if is_counted else [list(positions)]
    documents, rows = ([0, *accumulate(getattr(each, name) for each in kept)] for name in ("documents", "rows"))
    encoder, reader = make_encoder(), Reader(store)
    with progress.phase(
        "comparing files with the store", sum(kept[at].size or 0 for run in runs for at in run)
    ) as phase:
        for run in runs:
            first = run[0] * is_counted
            comparison = _Comparison(reader, documents[first], documents[run[-1] + 1], rows[first])
            some = sources.only(positions[at] for at in run)
            with closing(_encode(some, encoder, resources)) as batches:
                changed = comparison.find_changed(batches, [kept[at] for at in run] * is_counted, phase)
            if changed is not None:
                at = run[min(changed, len(run) - 1)]
                name = name_input(kept[at]) if is_counted else "one of its files"
                if at in touched and not store.manifest.settings.is_outdated:
                    raise Differs(f"{ANOTHER_CORPUS} ({name} has changed)")
                raise Differs(f"from another release, with other ids or masks than {name} now gives")
    if touched and not store.manifest.settings.is_outdated:
        more = f" and {len(touched) - 1:,} more were" if len(touched) > 1 else " was"
        file = kept[min(touched)].file
        verb = "touched" if file in {each.file for each in store.inputs() or ()} else "moved"
        progress.note(f"{file}{more} {verb}, but no id has changed")
    else:
        progress.note(f"{store.folder} is from another release, and this one gives the same ids and masks")


def _encode(sources: Sources, encoder: Encoding, resources: Resources) -> Generator[EncodedBatch]:
    """The batches of all inputs. One that is not a file gets an empty batch to mark its end."""

    def encode(chunk: Chunk) -> EncodedBatch:
        return EncodedBatch.encode(chunk.parse(), encoder)

    for shards, is_files in zip(sources.shards(resources, check=False), sources.are_files, strict=True):
        chunks = (each for shard in shards for each in encoder.chunks(shard, resources.batch_bytes, resources.memory))
        is_large = sum(shard.size or 0 for shard in shards) > resources.batch_bytes
        yield from ordered_map(encode, chunks, resources.threads if is_large else 1)
        if not is_files:
            yield EncodedBatch(Statistics(), 0, [[0, 0]], None)


class _Comparison:
    """Walks through the store's documents `first` to `stop`. The inputs to compare begin at the store's row `row`."""

    def __init__(self, reader: Reader, first: int, stop: int, row: int) -> None:
        self._reader, self._first, self._count, self._row = reader, first, stop - first, row
        self._position = reader.document(first)[0] if first < reader.documents else reader.tokens
        self._open_document = 0  # The ids so far of a document that comes in fragments.
        self._stored = {ROW, KEPT, *filter(reader.has_column, COLUMNS)}  # An earlier release wrote fewer.
        self._lengths = Stream(reader.lengths(RUN, first))
        self._columns = {name: Stream(reader.scan_column(name, RUN, first)) for name in COLUMNS}
        self._columns[KEPT] = Stream(reader.table_batches(reader.kept_names, RUN, first))

    def find_changed(self, batches: Generator[EncodedBatch], inputs: list[Input], phase: progress.Phase) -> int | None:
        """The number of the first input that differs, if one does."""
        position, checked = ShardPosition(), 0
        ends = np.cumsum([(each.documents, each.rows) for each in inputs], axis=0).tolist()
        for batch in batches:
            done = position.read.documents
            position.advance(batch)
            alike = self._count_alike(batch, self._count - done)
            for end in position.file_ends[checked:]:
                if (alike is not None and end[0] > done + alike) or (ends and end != ends[checked]):
                    return checked
                checked += 1
            if alike is not None:
                return checked
            phase.advance(batch.source_bytes)
        return None if position.read.documents == self._count else checked

    def _count_alike(self, batch: EncodedBatch, left: int) -> int | None:
        """The batch's documents before the first that differs from the store's; None if none does."""
        if batch.lengths is None or not len(batch.lengths):
            return None
        count, bounds = min(len(batch.lengths) - batch.continues, left), batch.lengths.cumsum()
        lengths = batch.lengths[:count] + self._open_document
        self._open_document = self._open_document + bounds.item(-1) if batch.continues else 0
        found = [left] if len(batch.lengths) > left else []
        found += _find_unequal(lengths, self._lengths)
        span = self._position, min(bounds.item(-1), self._reader.tokens - self._position)
        self._position += span[1]
        for name, values in batch.columns.items():
            if name not in self._stored:
                continue
            if COLUMNS[name].per == TOKEN:
                places = _find_unequal(values[: span[1]], Stream([self._reader.read([span], column=name)]))
                found += bounds.searchsorted(places, "right").tolist()
            elif name == KEPT:
                found += self._find_other_kept(values[:count])
            else:
                found += _find_unequal(
                    values[:count] + self._row if name == ROW else values[:count], self._columns[name]
                )
        return min(found, default=None)

    def _find_other_kept(self, table: Any) -> list[int]:
        import pyarrow as pa

        from tokenmill.text.columns import conform, unify_schemas

        if not len(table):
            return []
        stored = pa.Table.from_batches(self._columns[KEPT].take(len(table)))
        try:
            schema = unify_schemas(stored.schema, table.schema)
            tables = conform(stored, schema), conform(table, schema)
        except TokenmillError:
            return [0]
        if tables[0].equals(tables[1]):
            return []
        rows = zip(*(map(repr, each.to_pylist()) for each in tables), strict=True)  # To Arrow, NaN is not NaN.
        return [at for at, (old, new) in enumerate(rows) if old != new][:1]


def _find_unequal(values: Array, stored: Stream) -> list[int]:
    """The first place where `values` differ from the next that are stored, in a list; or no place."""
    unequal = values != np.concatenate([values[:0], *stored.take(len(values))])
    return [int(unequal.argmax())] if unequal.any() else []
