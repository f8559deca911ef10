"""Which source each document of a comparison belongs to: that of its file, its corpus argument or a column's value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.checking import NoRows
from tokenmill.corpus.corpus import Corpus, keeping, parts_of, require_passed, shards_by_source, shards_of, sources_of
from tokenmill.corpus.sources import Files, Source
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import SHARD_BYTES
from tokenmill.text.batch import Batch, Shard
from tokenmill.text.statistics import Statistics
from tokenmill.types import Int64s, Json

MAX_VALUES = 1000
NO_VALUE = "(none)"

_MAX_VALUE_BYTES = 200


class ShardGroup(NamedTuple):
    """Shards that hold one source, or else `many` files that are a source each."""

    shards: Sequence[Shard]
    first: int  # The number of its first source.
    many: bool = False


@dataclass
class Grouping:
    """Sources that come one after another. A batch falls into segments, each of which lies in one source."""

    names: list[str]
    groups: list[ShardGroup]
    inputs: list[Source]
    interleaved = False

    def __post_init__(self) -> None:
        self._group: ShardGroup | None = None
        self._current = 0

    @classmethod
    def of_corpora(cls, corpora: Sequence[tuple[str, Corpus]], memory: int) -> "Grouping":
        """They are checked together, since any one may lack a column, or have no row that passes."""
        each = [sources_of(corpus) for _, corpus in corpora]
        shards = iter(shards_by_source(sources := list(chain(*each)), SHARD_BYTES, memory=memory))
        groups = [ShardGroup(list(chain(*islice(shards, len(own)))), number) for number, own in enumerate(each)]
        return cls([name for name, _ in corpora], groups, sources)

    @classmethod
    def of_files(cls, corpus: Corpus, memory: int) -> "Grouping":
        """Small files share batches, unless rows are skipped or filtered: a batch does not count those by file."""
        parts, sources = parts_of(corpus), sources_of(corpus)
        if any(source.options.on_error != "fail" or source.options.where for source in sources):
            return cls.of_corpora(parts, memory)
        groups, first = [], 0
        for source, shards in zip(sources, shards_by_source(sources, SHARD_BYTES, memory=memory), strict=True):
            files = len(source.files) if isinstance(source, Files) else 1
            groups.append(ShardGroup(shards, first, files > 1))
            first += files
        return cls([name for name, _ in parts], groups, sources)

    def edges(self, group: ShardGroup, batch: Batch) -> Int64s:
        """The documents before each segment, and after the last. Any thread may ask."""
        return np.array([0, *(batch.file_ends if group.many else ()), len(batch.documents)], np.int64)

    def sources(self, group: ShardGroup, batch: Batch) -> Int64s:
        """The source of each segment. Every batch must be asked for, once and in order."""
        if group is not self._group:
            self._group, self._current = group, group.first
        first = self._current
        self._current += len(batch.file_ends) * group.many
        # The empty segment after the last file has no source of its own.
        return np.minimum(np.arange(first, self._current + 1), len(self.names) - 1)

    def arrange(self, sources: list[Json]) -> list[Json]:
        """Puts the figures of the sources in the order in which they are listed."""
        return sources

    def finish(self, read: Statistics) -> None:
        """Called after the last batch."""
        require_passed(self.inputs, read)


class ByColumn(Grouping):
    """Each document is a segment, whose source is its value in a kept column."""

    interleaved = True

    def __init__(self, corpus: Corpus, column: str, memory: int) -> None:
        try:
            shards = shards_of(keeping(corpus, column), memory=memory)
        except NoRows as error:  # Its name may be spelled in another case.
            others = [name for name in error.found if name.casefold() == column.casefold()]
            if not others or column in others:
                raise
            shards = shards_of(keeping(corpus, others[0]), memory=memory)
        super().__init__([], [ShardGroup(shards, 0)], sources_of(corpus))
        self._column, self._numbers = column, dict[str, int]()

    def edges(self, group: ShardGroup, batch: Batch) -> Int64s:
        return np.arange(len(batch.documents) + 1)

    def sources(self, group: ShardGroup, batch: Batch) -> Int64s:
        table = batch.upcoming_columns if batch.continues else batch.columns
        if table is None:
            return np.array([self._number_of("") for _ in range(len(batch.documents))], np.int64)
        if table[0].type.num_fields:
            raise self._unfit("lists or objects for its values")
        import pyarrow as pa

        from tokenmill.text.columns import cast_values

        values = cast_values(table[0], pa.string()).combine_chunks().dictionary_encode("encode")
        numbers = np.array([self._number_of(value or "") for value in values.dictionary.to_pylist()], np.int64)
        return numbers[np.from_dlpack(values.indices).astype(np.int64)]

    def arrange(self, sources: list[Json]) -> list[Json]:
        """Numbers ascend. Other values stay as they first came."""
        try:
            return sorted(sources, key=lambda source: math.inf if source["name"] == NO_VALUE else float(source["name"]))
        except ValueError:
            return sources

    def _number_of(self, value: str) -> int:
        if value not in self._numbers:
            if len(value.encode()) > _MAX_VALUE_BYTES:
                raise self._unfit(f"a value of over {_MAX_VALUE_BYTES} bytes")
            if len(self.names) == MAX_VALUES:
                raise self._unfit(f"over {MAX_VALUES:,} different values")
            self._numbers[value] = len(self.names)
            self.names.append(value or NO_VALUE)
        return self._numbers[value]

    def _unfit(self, problem: str) -> TokenmillError:
        return TokenmillError(
            f"the column {self._column!r} has {problem}; give --by one that names each document's language or kind"
        )
