"""The documents of several sources in another order than their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from math import isqrt
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill import progress
from tokenmill.dataset.order import _MIN_SIDE, _ROUND_PAIRS, SHUFFLING, key_of
from tokenmill.execution.resources import Resources
from tokenmill.exports.gathering import MAX_SPANS, Gatherer, Spans, group_by, tokens_per_read
from tokenmill.storage.files import writing
from tokenmill.storage.mapping import mapped
from tokenmill.store.reader import Documents
from tokenmill.types import Array, Int64s

RUN = 1 << 17  # The documents that are put in order together.
MIN_RUN = 1 << 7  # Of one source.

Rows = Int64s  # One for each document: the number of its source, and its start and length there.
_ROW = np.dtype((np.int64, 3))


class Reordered:
    """A `Text` of spans of the sources. Their order waits in the file `scratch`."""

    def __init__(
        self, sources: Sequence[Documents], order: Iterable[Rows], scratch: Path, resources: Resources
    ) -> None:
        self._gatherer, self._scratch = Gatherer(sources, resources.threads), scratch
        self._batch_tokens = tokens_per_read(resources)
        self.name, self.documents = "the export", 0
        taken = np.zeros(len(sources), np.int64)
        with progress.phase("ordering", unit="documents") as phase, writing(scratch), scratch.open("wb") as file:
            for rows in order:
                file.write(rows.tobytes())
                np.add.at(taken, rows[:, 0], rows[:, 2])
                self.documents += len(rows)
                phase.advance(len(rows))
        self.taken, self.tokens = taken.tolist(), int(taken.sum())  # The tokens of each source, and of all.

    def lengths(self, run: int) -> Iterator[Int64s]:
        return (rows[:, 2].copy() for rows in self._read_rows(run))

    def stream(self, batch_bytes: int, threads: int = 1, *, masks: bool = False) -> Iterator[Array]:
        """The sizes and threads are those of its `resources`. A batch may end inside a document."""
        for run in self._read_rows(MAX_SPANS):
            sources, starts, lengths = run[run[:, 2] > 0].T
            ends, total = lengths.cumsum(), int(lengths.sum())
            for first in range(0, total, self._batch_tokens):
                stop = min(first + self._batch_tokens, total)
                some = slice(ends.searchsorted(first, "right"), ends.searchsorted(stop) + 1)
                offsets = ends[some] - lengths[some]
                targets = np.maximum(offsets, first)
                spans = Spans(starts[some] + targets - offsets, np.minimum(ends[some], stop) - targets, targets - first)
                values = np.empty(stop - first, np.uint8 if masks else self._gatherer.dtype)
                self._gatherer.copy(sources[some], spans, values, masks=masks)
                yield values

    def _read_rows(self, run: int) -> Iterator[Rows]:
        with self._scratch.open("rb") as file:
            while content := file.read(run * _ROW.itemsize):
                yield np.frombuffer(content, _ROW)


def map_offsets(sources: Sequence[Documents], scratch: Path) -> list[Int64s]:
    """For each source, where its documents start and where the last one stops. They are kept in `scratch`."""
    with writing(scratch), scratch.open("w+b") as file:
        for source in sources:
            position = 0
            for lengths in source.lengths(RUN):
                ends = lengths.cumsum() + position
                file.write((ends - lengths).data)
                position = ends.item(-1)
            file.write(np.int64(position).tobytes())
        file.flush()
        return np.split(mapped(file).view(np.int64), np.cumsum([source.documents + 1 for source in sources])[:-1])


def shuffle_documents(offsets: Sequence[Int64s], weights: Sequence[Fraction], seed: int) -> Iterator[Rows]:
    """Each source is shuffled, and the next document comes from the one that is furthest behind its share of tokens.

    No document repeats, so the order ends where the first source does.
    """
    weighted = [(at, weight) for at, weight in enumerate(weights) if weight]
    end, run = min(offsets[at].item(-1) / weight for at, weight in weighted), max(RUN // len(weighted), MIN_RUN)
    queues = [_Queue(at, offsets[at], weight, int(end * weight), seed) for at, weight in weighted]
    horizon = 0.0
    while horizon < np.inf:
        horizon = min([queue.refill(run) for queue in queues])
        times, rows = map(np.concatenate, zip(*(queue.pop_before(horizon) for queue in queues), strict=True))
        yield rows[times.argsort(kind="stable")] if queues[1:] else rows


class _Queue:
    """One source's shuffled documents, up to a `quota` of tokens. Each is due at the tokens before it over `weight`."""

    def __init__(self, source: int, offsets: Int64s, weight: Fraction, quota: int, seed: int) -> None:
        self._source, self._offsets, self._rate, self._quota = source, offsets, float(weight), quota
        self._documents = len(offsets) - 1
        self._permutation = Permutation(self._documents, key_of(seed, SHUFFLING, source))
        self._position = self._tokens = 0  # The documents that were queued so far, and their tokens.
        self._times: Array = np.empty(0)
        self._rows: Rows = np.empty(0, _ROW)

    def refill(self, run: int) -> float:
        """Queues more if few are left. Gives the time at which the first document that is not yet queued is due."""
        if not self._is_used_up() and (len(self._times) < run or self._times[0] == self._tokens / self._rate):
            numbers = self._permutation.look_up(np.arange(self._position, min(self._position + run, self._documents)))
            starts = self._offsets[numbers]
            lengths = self._offsets[numbers + 1] - starts
            before = lengths.cumsum() - lengths + self._tokens
            kept = before.searchsorted(self._quota, "right")
            rows = np.column_stack([np.full_like(starts, self._source), starts, lengths])
            self._rows = np.concatenate([self._rows, rows[:kept]])
            self._times = np.concatenate([self._times, before[:kept] / self._rate])
            self._position, self._tokens = self._position + len(numbers), self._tokens + int(lengths.sum())
        return np.inf if self._is_used_up() else self._tokens / self._rate

    def pop_before(self, time: float) -> tuple[Array, Rows]:
        count = self._times.searchsorted(time)
        due = self._times[:count], self._rows[:count]
        self._times, self._rows = self._times[count:], self._rows[count:]
        return due

    def _is_used_up(self) -> bool:
        return self._position == self._documents or self._tokens > self._quota


class Permutation:
    """`dataset.order.shuffled` for many positions at once. Each round's amounts are hashed once, into a table."""

    def __init__(self, count: int, key: int) -> None:
        self._count, self._side = count, max(isqrt(count - 1) + 1, _MIN_SIDE)
        numbers = range(2 * _ROUND_PAIRS * self._side)
        amounts = [xxh3_64_intdigest(number.to_bytes(8, "little"), key) % self._side for number in numbers]
        self._amounts = np.array(amounts, np.int64).reshape(_ROUND_PAIRS, 2, self._side)

    def look_up(self, positions: Int64s) -> Int64s:
        found, pending = positions.copy(), np.arange(len(positions))
        while len(pending):
            row, column = np.divmod(found[pending], self._side)
            for by_row, by_column in self._amounts:
                column = (column + by_row[row]) % self._side
                row = (row + by_column[column]) % self._side
            found[pending] = row * self._side + column
            pending = pending[found[pending] >= self._count]
        return found


def widen_to_documents(order: Iterable[Rows], offsets: Mapping[int, Int64s]) -> Iterator[Rows]:
    """In the sources that have `offsets`, a span that starts a document becomes all of it, and any other goes."""
    for rows in order:
        for source, places in group_by(rows[:, 0]):
            if (bounds := offsets.get(source)) is not None:
                starts = rows[places, 1]
                numbers = bounds.searchsorted(starts, "right") - 1
                rows[places, 2] = np.where(bounds[numbers] == starts, bounds[numbers + 1] - starts, 0)
        yield rows[rows[:, 2] > 0]
