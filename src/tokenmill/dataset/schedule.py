"""Which block of which source each item of a mix is."""

import operator
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.dataset.order import INTERLEAVING, MIN_SIDE, ROUND_PAIRS, SHUFFLING, Interleaving, draw, key_of, shuffled
from tokenmill.types import Int64s

ENDLESS = sys.maxsize - 1  # The most items that can be searched: a longer range has no `len`.
RUN = 1 << 15  # The positions that are shuffled together. Their arrays stay in the processor's cache.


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
        """The most items for which no source gives more than its limit, up to `ENDLESS`."""

        def passes_a_limit(items: int) -> bool:
            return any(map(operator.gt, self.counts(items), limits))

        return bisect_left(range(min(sum(limits), ENDLESS) + 1), True, key=passes_a_limit) - 1

    def split_phases(self, items: range) -> dict[int, slice]:
        """For each phase that has some of the items, in their order: its number, and which of them it has."""
        ascending = items if items.step > 0 else items[::-1]
        bounds = [*(bisect_left(ascending, first) for first in self._firsts), len(items)]
        found = [(at, start, stop) for at, (start, stop) in enumerate(pairwise(bounds)) if start < stop]
        if items.step > 0:
            return {at: slice(start, stop) for at, start, stop in found}
        return {at: slice(len(items) - stop, len(items) - start) for at, start, stop in reversed(found)}

    def block_runs(self, source: int, epoch: int, positions: range) -> Iterator[Int64s]:
        """The blocks that a source gives at some positions of an epoch, in no order: `order.shuffled` in bulk."""
        count, key = self.lengths[source], draw(self._keys[source], epoch)
        side = max(isqrt(count - 1) + 1, MIN_SIDE)
        hashes = (xxh3_64_intdigest(number.to_bytes(8, "little"), key) for number in range(2 * ROUND_PAIRS * side))
        amounts = np.array([bits % side for bits in hashes]).reshape(ROUND_PAIRS, 2, side)
        for first in positions[::RUN]:
            spare = np.arange(first, min(first + RUN, positions.stop))
            while len(spare):
                rows, columns = np.divmod(spare, side)
                for by_row, by_column in amounts:
                    columns = (columns + by_row[rows]) % side
                    rows = (rows + by_column[columns]) % side
                blocks = rows * side + columns
                yield blocks[blocks < count]
                spare = blocks[blocks >= count]

    def _counts_in(self, at: int, items: int) -> list[int]:
        return list(map(operator.add, self._earlier[at], self._interleavings[at].counts(items - self._firsts[at])))
