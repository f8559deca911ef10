"""Seeded orders that are computed for one position at a time, so that there is no index to build or hold.

A seed's mix and a seed's split follow from this file, and must be the same in every release. Change nothing here that
changes a result: tests/dataset/test_order.py pins them.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import isqrt, lcm
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.types import Array

MAX_SEED = 2**64 - 1
SHUFFLING, INTERLEAVING, SPLITTING, SAMPLING = 1, 2, 3, 4  # Each use of a seed has keys of its own.

_WORD = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
ROUND_PAIRS = 4
MIN_SIDE = 8  # A smaller grid would need more rounds to be shuffled evenly.


def draw(key: int, number: Any) -> Any:
    """64 random bits: output `number` of SplitMix64 from the state `key`. `number` is an int or a uint64 array."""
    bits = (key + (number + 1) * _GOLDEN) & _WORD
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _WORD
    return bits ^ bits >> 31


def key_of(seed: int, *numbers: int) -> int:
    """A key for `draw`. Each number is hashed in by itself, so seed 1 in epoch 0 is unlike seed 0 in epoch 1."""
    key: int = draw(seed, 0)
    for number in numbers:
        key = draw(key, number)
    return key


def shuffled(position: int, count: int, key: int) -> int:
    """What stands at `position` when `range(count)` is shuffled.

    This is a Feistel network. The numbers fill a square grid, whose rows and columns are rotated in turn, each by its
    own random amount. That loses no number. One that lands in a spare cell, past `count`, goes through again.
    The amounts come from XXH3, which is as fixed as `draw` and in Python several times as fast.
    """
    side = max(isqrt(count - 1) + 1, MIN_SIDE)
    while True:
        row, column = divmod(position, side)
        for first in range(0, 2 * ROUND_PAIRS * side, 2 * side):
            column = (column + xxh3_64_intdigest((first + row).to_bytes(8, "little"), key)) % side
            row = (row + xxh3_64_intdigest((first + side + column).to_bytes(8, "little"), key)) % side
        position = row * side + column
        if position < count:
            return position


class Strata:
    """Parts all positions in two, so that `left` of every `total` go to the left: systematic sampling with jitter.

    The positions fall into strata, and the rarer side gets one position of each, at random. For 3 of 10:

        position   0 1 2 | 3 4 5 | 6 7 8 9 | 10 11 12 | ...
        side       R L R | R R L | L R R R |  R  R  L | ...

    So before any position, each side has its share to within one, and the count takes a few multiplications.
    """

    def __init__(self, left: int, total: int, key: int) -> None:
        self._left_is_rare = 2 * left <= total
        self._rare, self._total, self._key = min(left, total - left), total, key

    def locate(self, position: int) -> tuple[bool, int]:
        """Whether a position goes to the left, and how many before it do."""
        is_rare, before = False, 0
        if self._rare:
            stratum = self._stratum_of(position)
            chosen = self._chosen(stratum)
            is_rare, before = chosen == position, stratum + (chosen < position)
        return (is_rare, before) if self._left_is_rare else (not is_rare, position - before)

    def lefts(self, first: int, stop: int) -> Array:
        """Whether each of the positions `first` to `stop` goes to the left. `total` must be under 2**32."""
        chosen = self._chosen(np.arange(self._stratum_of(first), self._stratum_of(stop) + 1, dtype=np.uint64))
        sides = np.full(stop - first, not self._left_is_rare)
        sides[chosen[(chosen >= first) & (chosen < stop)] - first] = self._left_is_rare
        return sides

    def _stratum_of(self, position: int) -> int:
        return ((position + 1) * self._rare - 1) // self._total

    def _chosen(self, stratum: Any) -> Any:
        """Stratum k starts at k * total // rare. Whole periods are taken out first, so that no uint64 overflows."""
        periods, within = divmod(stratum, self._rare)
        start, stop = within * self._total // self._rare, (within + 1) * self._total // self._rare
        return periods * self._total + start + draw(self._key, stratum) % (stop - start)


class Interleaving:
    """Deals all positions out to sources, in proportion to their weights.

    `Strata` parts the positions between the first half of the sources and the second, each half's between its quarters,
    and so on. Each level is off by less than one, so even among 2,000 sources none strays from its share by 11.
    """

    def __init__(self, weights: Sequence[Fraction], key: int) -> None:
        scale = lcm(*(weight.denominator for weight in weights))
        self._totals = [0, *accumulate(weight.numerator * (scale // weight.denominator) for weight in weights)]
        self._sources, self._key = len(weights), key

    def locate(self, position: int) -> tuple[int, int]:
        """The source of a position, and how many positions before it have that source."""
        first, stop = 0, self._sources
        while stop - first > 1:
            middle = (first + stop) // 2
            is_left, lefts = self._halves(first, middle, stop).locate(position)
            first, stop, position = (first, middle, lefts) if is_left else (middle, stop, position - lefts)
        return first, position

    def counts(self, positions: int) -> list[int]:
        """How many of the first so many positions each source has."""

        def among(first: int, stop: int, positions: int) -> list[int]:
            if stop - first == 1 or not positions:
                return [positions] * (stop - first)
            middle = (first + stop) // 2
            _, lefts = self._halves(first, middle, stop).locate(positions)
            return among(first, middle, lefts) + among(middle, stop, positions - lefts)

        return among(0, self._sources, positions)

    def _halves(self, first: int, middle: int, stop: int) -> Strata:
        totals = self._totals
        return Strata(totals[middle] - totals[first], totals[stop] - totals[first], draw(self._key, middle))
