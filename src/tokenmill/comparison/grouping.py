"""Which source each document of a comparison belongs to: that of its file, its corpus argument or a column's value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.corpus import Corpus, fingerprint_of, parts_of, shards_by_source, shards_of, sources_of
from tokenmill.corpus.sources import Files
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import SHARD_BYTES
from tokenmill.text.batch import Batch, Shard
from tokenmill.types import Int64s

MAX_VALUES = 1000
NO_VALUE = "(none)"

_MAX_VALUE_BYTES = 200
_VALUE_BATCH_BYTES = 1 << 18


class Stretch(NamedTuple):
    """Shards that hold one source, or else `many` files that are a source each."""

    shards: Sequence[Shard]
    first: int  # The number of its first source.
    many: bool = False


@dataclass
class Grouping:
    """Sources that come one after another. A batch falls into segments, each of which lies in one source."""

    names: list[str]
    stretches: list[Stretch]
    interleaved = False

    def __post_init__(self) -> None:
        self._stretch: Stretch | None = None
        self._current = 0

    @classmethod
    def of_corpora(cls, corpora: Sequence[tuple[str, Corpus]]) -> "Grouping":
        stretches = [Stretch(shards_of(corpus), number) for number, (_, corpus) in enumerate(corpora)]
        return cls([name for name, _ in corpora], stretches)

    @classmethod
    def of_files(cls, corpus: Corpus) -> "Grouping":
        """Small files share batches, unless bad rows are let through: a batch does not say in which file those were."""
        parts, sources = parts_of(corpus), sources_of(corpus)
        if any(source.options.on_error != "fail" for source in sources):
            return cls.of_corpora(parts)
        stretches, first = [], 0
        for source, shards in zip(sources, shards_by_source(sources, SHARD_BYTES), strict=True):
            files = len(source.files) if isinstance(source, Files) else 1
            stretches.append(Stretch(shards, first, files > 1))
            first += files
        return cls([name for name, _ in parts], stretches)

    def edges(self, stretch: Stretch, batch: Batch) -> Int64s:
        """The documents before each segment, and after the last. Any thread may ask."""
        return np.array([0, *(batch.file_ends if stretch.many else ()), len(batch.documents)], np.int64)

    def sources(self, stretch: Stretch, batch: Batch) -> Int64s:
        """The source of each segment. Every batch must be asked for, once and in order."""
        if stretch is not self._stretch:
            self._stretch, self._current = stretch, stretch.first
        first = self._current
        self._current += len(batch.file_ends) * stretch.many
        # The empty segment after the last file has no source of its own.
        return np.minimum(np.arange(first, self._current + 1), len(self.names) - 1)

    def finish(self) -> None:
        """Called after the last batch."""


class ByColumn(Grouping):
    """Each document is a segment. The column is read as a second corpus, in step with the text."""

    interleaved = True

    def __init__(self, corpus: Corpus, column: str) -> None:
        if fingerprint_of(corpus) is None:
            raise UsageError("--by reads the corpus twice, and a pipe or a generator cannot be; save it to a file")
        super().__init__([], [Stretch(shards_of(corpus), 0)])
        self._column, self._numbers = column, dict[bytes, int]()
        self._is_text = True  # So far. A reader of plain text gives that, whatever column it is asked for.
        self._values = self._read(shards_of(Corpus(corpus, column=column)))

    def edges(self, stretch: Stretch, batch: Batch) -> Int64s:
        return np.arange(len(batch.documents) + 1)

    def sources(self, stretch: Stretch, batch: Batch) -> Int64s:
        if batch.continued:
            return np.array([self._current], np.int64)
        numbers = np.fromiter(islice(self._values, len(batch.documents)), np.int64)
        if len(numbers) < len(batch.documents):
            raise self._unfit("fewer values than there are documents")
        self._is_text &= all(self._numbers.get(batch.documents[at]) == number for at, number in enumerate(numbers))
        self._current = int(numbers[-1]) if len(numbers) else self._current
        return numbers

    def finish(self) -> None:
        if next(self._values, None) is not None:
            raise self._unfit("more values than there are documents")
        if self._is_text and self.names:
            raise self._unfit("the text itself for its values, or the corpus has no columns")

    def _read(self, shards: Sequence[Shard]) -> Iterator[int]:
        for chunk in (chunk for shard in shards for chunk in shard.chunks(_VALUE_BATCH_BYTES)):
            values = chunk.parse().documents
            if values.lengths.max(initial=0) > _MAX_VALUE_BYTES:
                raise self._unfit(f"a value of over {_MAX_VALUE_BYTES} bytes")
            text = values.text[: values.size].tobytes()
            for begin, end in pairwise(values.offsets.tolist()):
                if (value := text[begin:end]) not in self._numbers:
                    if len(self.names) == MAX_VALUES:
                        raise self._unfit(f"over {MAX_VALUES:,} different values")
                    self._numbers[value] = len(self.names)
                    self.names.append(value.decode() or NO_VALUE)
                yield self._numbers[value]

    def _unfit(self, problem: str) -> TokenmillError:
        return TokenmillError(
            f"the column {self._column!r} has {problem}; give --by one that names each document's language or kind"
        )
