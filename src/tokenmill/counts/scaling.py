"""Counts times a number."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tokenmill.counts.runs import PARTITIONS, Run, WordCounts, read_range, sum_of
from tokenmill.text.hashing import hashes_of

MAX_WEIGHTED_BYTES = 1 << 58  # No sum over the words of so much text overflows, even if a normalizer lengthens them.

_LOT_BITS = 32
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # `sampling` draws from the same hashes, and must not draw the same lots.


class ScaledRun:
    """The sum of some runs, times `factor`. Summing comes first, so that rounding cannot depend on the runs."""

    def __init__(self, runs: Sequence[Run], factor: Fraction) -> None:
        self._runs, self._factor = runs, factor
        self.index = sum((run.index for run in runs), np.zeros((2, PARTITIONS + 1), np.int64))  # An upper bound.

    def read(self, first: int, stop: int) -> WordCounts:
        return scaled(sum_of(read_range(first, stop, self._runs)), self._factor)


def scaled(tally: WordCounts, factor: Fraction) -> WordCounts:
    """Rounds by a lot drawn from each word's hash, so that sums stay unbiased.

    Times 2.5, half of the words that occur once get 2, and the others 3. A word that gets 0 is left out.
    """
    whole, part = divmod(factor, 1)
    counts = tally.counts * whole
    if part:
        lots = (hashes_of(tally.words).view(np.uint64) * _SCRAMBLE >> np.uint64(_LOT_BITS)) / (1 << _LOT_BITS)
        counts += (tally.counts * float(part) + lots).astype(np.int64)
    result = WordCounts(tally.words, counts)
    return result if whole else result.take(np.flatnonzero(counts))
