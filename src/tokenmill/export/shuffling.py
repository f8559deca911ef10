"""The documents of several stores in one shuffled order, for the formats that hold a single row of ids."""

import heapq
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from tokenmill import progress
from tokenmill.dataset.order import SHUFFLING, key_of, shuffled
from tokenmill.execution.threads import ordered_map
from tokenmill.storage.files import writing
from tokenmill.store.manifest import digest
from tokenmill.store.reader import Documents, Span
from tokenmill.types import Array, Int64s

ROWS = 1 << 12  # That are held as Python objects at once.

Row = tuple[int, int, int]  # A source, and a span of it.
_ROW = np.dtype((np.int64, 3))


class Shuffled:
    """Each source is shuffled, and the next document comes from the one that is furthest behind its share of tokens.

    No document repeats, so the order ends where the first source does. It waits in the file `scratch`.
    """

    def __init__(self, sources: Sequence[Documents], weights: Sequence[Fraction], seed: int, scratch: Path) -> None:
        self._sources, self._scratch = sources, scratch
        self.identity = digest(repr([[source.identity for source in sources], weights, seed]).encode())
        self.documents, self.taken = 0, [0] * len(sources)  # The tokens taken from each.
        end = min(source.tokens / weight for source, weight in zip(sources, weights, strict=True) if weight)
        turns = [self._turns(at, int(end * weight), weight, seed) for at, weight in enumerate(weights) if weight]
        rows = (row for _, row in heapq.merge(*turns))
        total = int(end * sum(weights))
        with progress.phase("shuffling", total, "tokens") as phase, writing(scratch), scratch.open("wb") as file:
            while some := list(islice(rows, ROWS)):
                file.write(np.array(some, np.int64).tobytes())
                self.documents += len(some)
                phase.advance(sum(length for _, _, length in some))
        self.tokens = sum(self.taken)

    def lengths(self, run: int) -> Iterator[Int64s]:
        return (rows[:, 2].copy() for rows in self._rows(run))

    def stream(self, batch_bytes: int, threads: int = 1, *, masks: bool = False) -> Iterator[Array]:
        return ordered_map(partial(self._read, masks=masks), self._batches(max(batch_bytes // 4, 1)), threads)

    def _turns(self, at: int, quota: int, weight: Fraction, seed: int) -> Iterator[tuple[float, Row]]:
        """One source's documents, each with the time at which it is due."""
        source, key, rate = self._sources[at], key_of(seed, SHUFFLING, at), float(weight)
        for position in range(source.documents):
            if self.taken[at] > quota:
                return
            start, length = source.document(shuffled(position, source.documents, key))
            yield self.taken[at] / rate, (at, start, length)
            self.taken[at] += length

    def _rows(self, run: int) -> Iterator[Int64s]:
        with self._scratch.open("rb") as file:
            while content := file.read(run * _ROW.itemsize):
                yield np.frombuffer(content, _ROW)

    def _batches(self, tokens: int) -> Iterator[list[Row]]:
        """So many tokens at a time, even out of a huge document."""
        batch, room = [], tokens
        for rows in self._rows(ROWS):
            for at, start, length in rows.tolist():
                while length:
                    taken = min(length, room)
                    batch.append((at, start, taken))
                    start, length, room = start + taken, length - taken, room - taken
                    if not room or len(batch) == ROWS:
                        yield batch
                        batch, room = [], tokens
        if batch:
            yield batch

    def _read(self, batch: list[Row], masks: bool) -> Array:
        spans: dict[int, list[Span]] = {}
        for at, start, length in batch:
            spans.setdefault(at, []).append((start, length))
        ids, pieces = {at: self._sources[at].read(some, masks=masks) for at, some in spans.items()}, []
        for at, _, length in batch:
            pieces.append(ids[at][:length])
            ids[at] = ids[at][length:]
        return np.concatenate(pieces)
