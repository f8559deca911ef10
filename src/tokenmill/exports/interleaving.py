"""Shuffles the documents of several sources into one view, with a share of the tokens for each."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from tokenmill import progress
from tokenmill.dataset.selecting import shuffle
from tokenmill.store.reader import Documents
from tokenmill.store.view import View, base_of, join
from tokenmill.types import Array, Int64s

RUN = 1 << 17  # The documents that are put in order together.
MIN_RUN = 1 << 7  # Of one source.


def interleave(sources: Sequence[Documents], weights: Sequence[Fraction], seed: int) -> tuple[View, list[int]]:
    """The next document comes from the source that is furthest behind its share. Also gives each source's tokens.

    No document repeats, so the view ends where the first source does.
    """
    if not sources[1:]:
        return shuffle(sources[0], seed), [sources[0].tokens]
    end = min(source.tokens / weight for source, weight in zip(sources, weights, strict=True) if weight)
    firsts = [0, *accumulate(base_of(source).documents for source in sources)]
    run = max(RUN // len(sources), MIN_RUN)
    queues = {
        at: _Queue(shuffle(sources[at], seed, at), firsts[at], weight, int(end * weight), run)
        for at, weight in enumerate(weights)
        if weight
    }

    def numbers() -> Iterator[Int64s]:
        horizon = 0.0
        with progress.phase("ordering", unit="documents") as phase:
            while horizon < np.inf:
                horizon = min([queue.refill() for queue in queues.values()])
                due = (queue.pop_before(horizon) for queue in queues.values())
                times, found = map(np.concatenate, zip(*due, strict=True))
                yield found[times.argsort(kind="stable")]
                phase.advance(len(found))

    view = join(sources, numbers())
    return view, [queues[at].tokens if at in queues else 0 for at in range(len(sources))]


class _Queue:
    """One source's documents, up to a `quota` of tokens. Each is due at the tokens before it over `weight`."""

    def __init__(self, source: View, first: int, weight: Fraction, quota: int, run: int) -> None:
        self._source, self._first, self._rate, self._quota, self._run = source, first, float(weight), quota, run
        self._lengths = source.lengths(run)
        self._documents = self.tokens = 0  # That were queued so far.
        self._times: Array = np.empty(0)
        self._numbers = np.empty(0, np.int64)

    def refill(self) -> float:
        """Queues more if few are left. Gives the time at which the first document that is not yet queued is due."""
        if not self._is_used_up() and (len(self._times) < self._run or self._times[0] == self.tokens / self._rate):
            lengths = next(self._lengths)
            before = lengths.cumsum() - lengths + self.tokens
            kept = int(before.searchsorted(self._quota, "right"))
            numbers = self._source.numbers[self._documents : self._documents + kept].astype(np.int64)
            self._numbers = np.concatenate([self._numbers, numbers + self._first])
            self._times = np.concatenate([self._times, before[:kept] / self._rate])
            self._documents, self.tokens = self._documents + kept, self.tokens + int(lengths[:kept].sum())
        return np.inf if self._is_used_up() else self.tokens / self._rate

    def pop_before(self, time: float) -> tuple[Array, Int64s]:
        count = self._times.searchsorted(time)
        due = self._times[:count], self._numbers[:count]
        self._times, self._numbers = self._times[count:], self._numbers[count:]
        return due

    def _is_used_up(self) -> bool:
        return self._documents == self._source.documents or self.tokens > self._quota
