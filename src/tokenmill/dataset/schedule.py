"""Which block of which source each item of a mix is. This sees only the sources' lengths."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from tokenmill.dataset.order import INTERLEAVING, SHUFFLING, Interleaving, draw, key_of, shuffled


class Phase(NamedTuple):
    first: int  # Its first item.
    weights: Sequence[Fraction]  # One for each source.


class Schedule:
    """An endless order. Phases interleave the sources, and each source runs through one shuffle after another."""

    def __init__(self, lengths: Sequence[int], phases: Sequence[Phase], seed: int) -> None:
        self.lengths, self.phases, self.seed = lengths, phases, seed
        self._firsts = [phase.first for phase in phases]
        self._interleavings = [Interleaving(weights, key_of(seed, INTERLEAVING, first)) for first, weights in phases]
        self._keys = [key_of(seed, SHUFFLING, source) for source in range(len(lengths))]
        self._earlier = [[0] * len(lengths)]  # For each phase, the items that each source gave before it.
        for at, first in enumerate(self._firsts[1:]):
            self._earlier.append(self._counts_in(at, first))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.lengths, self.phases, self.seed)

    def locate(self, item: int) -> tuple[int, int, int]:
        """An item's source, its block in that source, and the source's epoch."""
        at = bisect_right(self._firsts, item) - 1
        source, taken = self._interleavings[at].locate(item - self._firsts[at])
        epoch, position = divmod(self._earlier[at][source] + taken, self.lengths[source])
        return source, shuffled(position, self.lengths[source], draw(self._keys[source], epoch)), epoch

    def counts(self, items: int) -> list[int]:
        """How many of the first so many items each source gives."""
        return self._counts_in(bisect_right(self._firsts, items) - 1, items)

    def longest(self, limits: Sequence[int]) -> int:
        """The most items for which no source gives more than its limit."""

        def passes_a_limit(items: int) -> bool:
            return any(map(operator.gt, self.counts(items), limits))

        return bisect_left(range(sum(limits) + 1), True, key=passes_a_limit) - 1

    def _counts_in(self, at: int, items: int) -> list[int]:
        return list(map(operator.add, self._earlier[at], self._interleavings[at].counts(items - self._firsts[at])))
