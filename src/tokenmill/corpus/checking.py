"""Looks into a corpus before the job, so that a column that no row has, or a condition that none meets, stops it early.

The start of the first shard nearly always settles both. Else the starts of some other shards are tried, and then the
rest in order: to the end for a column, since a job would run on without it; and only a little way for a row that
passes, since the job finds that out for itself. What can be read only once is checked as the job reads it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from tokenmill import progress
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.streams import HEAD_BYTES
from tokenmill.errors import TokenmillError
from tokenmill.execution.compiling import prepare_early
from tokenmill.execution.resources import BATCH_BYTES, MIB
from tokenmill.progress import list_names
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.strings import Strings

SAMPLED_SHARDS = 16
SEARCHED_BYTES = 64 * MIB  # Of the source, for a row that passes.


class NoRows(TokenmillError):
    """No row has a column, or meets the condition. The rows are known to have the `found` columns."""

    found: Sequence[str] = ()


@dataclass
class _Evidence:
    """What the rows that are read under some `options` have shown so far."""

    options: ReadOptions
    found: dict[str, None] = field(default_factory=dict)
    has_rows: bool = False
    has_passed: bool = False

    @property
    def missing(self) -> list[str]:
        return [name for name in self.options.fields if name not in self.found]

    @property
    def is_enough(self) -> bool:
        return self.has_passed and not self.missing

    def add(self, batch: Batch) -> None:
        self.found |= dict.fromkeys(batch.found)
        self.has_rows |= bool(batch.rows_read)
        self.has_passed |= len(batch.documents) > batch.skipped

    def describe(self) -> str:
        from tokenmill.execution.sql import quoting_hint

        columns = f"the columns are {list_names(self.found)}" if self.found else "the corpus has no columns"
        if not self.missing:
            return f"no row meets --where {self.options.where!r}; {columns}"
        hint = quoting_hint(self.options.where or "", self.missing[0])
        return f"no row has the column {self.missing[0]!r}{hint}; {columns}"

    def error(self) -> NoRows:
        error = NoRows(self.describe())
        error.found = list(self.found)
        return error

    def require(self) -> None:
        if self.has_rows and (self.missing or (self.options.where and not self.has_passed)):
            raise self.error()


def check_fields(shards: Sequence[Shard], options: ReadOptions, memory: int | None) -> dict[Shard, Shard]:
    """Checks all shards that are read with the `keep` and `where` of `options`. Gives what must stand in for some."""
    evidence = _Evidence(options)
    previews = {shard: shard.preview() for shard in shards}
    once = [shard for shard in shards if previews[shard] is None]
    prepare_early(list(shards), Strings)
    with progress.phase("looking for the columns"):
        is_all_read = _search(list(filter(None, previews.values())), evidence, memory, tells=not once)
    if evidence.is_enough or not (is_all_read or evidence.missing):
        return {}
    if not once:
        evidence.require()
    left = set(once)
    return {shard: _Checked(shard, evidence, left) for shard in once}


def find_columns(shard: Shard) -> Sequence[str]:
    """Gives the columns of the first rows of a shard that has `keep` or `where`, if it can be read twice."""
    preview = shard.preview()
    chunk = preview and next(preview.chunks(HEAD_BYTES), None)
    return chunk.parse().found if chunk else ()


def rejected_all(options: ReadOptions, columns: Sequence[str]) -> NoRows:
    """The error of a job that found no row to pass."""
    return _Evidence(options, dict.fromkeys([*columns, *options.fields])).error()


def _search(shards: Sequence[Shard], evidence: _Evidence, memory: int | None, *, tells: bool) -> bool:
    """Reads until there is enough `evidence`, or it is not worth more. Gives whether all was read."""

    def read(shards: Iterable[Shard], batch_bytes: int, most: int | None) -> Iterator[Batch]:
        for shard in shards:
            chunks = shard.within(memory).chunks(batch_bytes)
            for _ in islice(count(), most):
                with progress.quietly(True):  # The job will say it all.
                    if (chunk := next(chunks, None)) is None:
                        break
                    evidence.add(batch := chunk.parse())
                yield batch

    if any(evidence.is_enough for _ in read(shards[:: len(shards) // SAMPLED_SHARDS + 1], HEAD_BYTES, 1)):
        return False
    size = 0
    for batch in read(shards, BATCH_BYTES, None):
        size += max(batch.source_bytes, batch.size)
        if size > SEARCHED_BYTES and tells and not evidence.is_enough:
            progress.note(f"so far, {evidence.describe()}; looking further")
            tells = False
        if evidence.is_enough or (size > SEARCHED_BYTES and not evidence.missing):
            return False
    return True


class _Checked(Shard):
    """A shard that can be read only once. The last of those `left` to end requires the evidence."""

    def __init__(self, shard: Shard, evidence: _Evidence, left: set[Shard], memory: int | None = None) -> None:
        self._shard, self._evidence, self._left, self._memory = shard, evidence, left, memory
        self.name, self.size, self.pinned, self.page_bytes = shard.name, shard.size, shard.pinned, shard.page_bytes
        self.library_bytes, self.process_bytes = shard.library_bytes, shard.process_bytes

    def within(self, memory: int | None) -> Shard:
        return _Checked(self._shard, self._evidence, self._left, memory)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        evidence, size = self._evidence, 0
        for chunk in self._shard.within(self._memory).chunks(batch_bytes):
            if not evidence.is_enough:
                evidence.add(chunk := chunk.parse())
                before, size = size, size + max(chunk.source_bytes, chunk.size, chunk.rows_read)
                if before <= SEARCHED_BYTES < size and not evidence.is_enough:
                    progress.note(f"so far, {evidence.describe()}")
            yield chunk
        self._left.discard(self._shard)
        if not self._left:
            evidence.require()
