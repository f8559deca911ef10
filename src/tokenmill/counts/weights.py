"""How much each source of a corpus counts (`--weights` and `--alpha`), and counts multiplied by such a factor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

import numpy as np

from tokenmill.counts.runs import PARTITIONS, Run, WordCounts, read_range, sum_tallies
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.text.hashing import hash_strings

MAX_WEIGHTED_BYTES = 1 << 58  # No sum over the words of so much text overflows, even if a normalizer lengthens them.

_DRAW_BITS = 32
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # `sampling` draws from the same hashes, and must not draw the same numbers.

_MAX_REPEATS = 100  # Factors are made whole numbers if so many times them are.
_TOLERANCE = 1e-9  # Shares such as 0.1 and 0.3 are 1 to 3, though their floats are not quite.


@dataclass(frozen=True)
class Weighting:
    """Each source's share of the text's bytes: in proportion to `weights`, or to its size to the power `alpha`."""

    weights: tuple[float, ...] | None = None
    alpha: float | None = None

    @classmethod
    def of(cls, weights: object = None, alpha: object = None) -> "Weighting":
        """Checks what the user gave."""
        if weights is not None and alpha is not None:
            raise UsageError("--weights and --alpha both set the sources' shares; give only one")
        if alpha is not None and not (is_number(alpha) and 0 <= float(alpha) <= 1):  # type: ignore[arg-type]
            raise UsageError(f"alpha must be a number from 0 (equal shares) to 1 (shares by size), not {alpha!r}")
        checked = None if weights is None else require_positive_numbers("weights", weights)
        return cls(checked, None if alpha is None else float(alpha))  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return self.weights is not None or self.alpha is not None

    def factors(self, sizes: Mapping[str, int]) -> list[Fraction]:
        """What to multiply each source's counts by, given its bytes. None is below 1, so that no word is lost.

        Sources of 800 and 100 bytes with the weights 3 and 1 get 3 and 8: 2,400 bytes against 800.
        """
        if not self:
            return [Fraction(1)] * len(sizes)
        if empty := [name for name, size in sizes.items() if not size]:
            raise TokenmillError(f"{empty[0]} has no text, so it cannot fill a share; leave it out, or check --column")
        shares = self.weights or [size ** (self.alpha or 0.0) for size in sizes.values()]
        exact = [Fraction(share) / size for share, size in zip(shares, sizes.values(), strict=True)]
        factors = _scale_to_integers([factor / min(exact) for factor in exact])
        if sum(factor * size for factor, size in zip(factors, sizes.values(), strict=True)) > MAX_WEIGHTED_BYTES:
            raise UsageError("these shares are too far apart to count with; bring the --weights closer together")
        return factors


def _scale_to_integers(factors: list[Fraction]) -> list[Fraction]:
    """The same proportions in small whole numbers, if there are such. Then no count needs rounding."""
    for repeats in range(1, _MAX_REPEATS + 1):
        if all(abs(factor * repeats - round(factor * repeats)) < _TOLERANCE for factor in factors):
            return [Fraction(round(factor * repeats)) for factor in factors]
    return factors


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def require_positive_numbers(name: str, values: object) -> tuple[float, ...]:
    """The value of the option `name`, which must be a list with a number for each source."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set):
        listed = list(values)
        if listed and all(is_number(value) and value > 0 for value in listed):
            return tuple(map(float, listed))
    raise UsageError(f"{name} must be a list of numbers above 0, one for each source, not {values!r}")


def require_one_each(name: str, values: tuple[float, ...] | None, sources: int) -> None:
    if values is not None and len(values) != sources:
        raise UsageError(
            f"{name} has {len(values)} values and the corpus has {sources} source{'s' * (sources != 1)}; give one "
            "value for each corpus argument (a folder or a quoted glob is one; in Python, write Corpus(a, b))"
        )


class ScaledRun:
    """The sum of some runs, times `factor`. Summing comes first, so that rounding cannot depend on the runs."""

    def __init__(self, runs: Sequence[Run], factor: Fraction) -> None:
        self._runs, self._factor = runs, factor
        self.index = sum((run.index for run in runs), np.zeros((2, PARTITIONS + 1), np.int64))  # An upper bound.

    def read(self, first: int, stop: int) -> WordCounts:
        return scale_counts(sum_tallies(read_range(first, stop, self._runs)), self._factor)


def scale_counts(tally: WordCounts, factor: Fraction) -> WordCounts:
    """Rounds stochastically, by a number drawn from each word's hash, so that sums stay unbiased.

    Times 2.5, half of the words that occur once get 2, and the others 3. A word that gets 0 is left out.
    """
    whole, part = divmod(factor, 1)
    counts = tally.counts * whole
    if part:
        draws = (hash_strings(tally.words).view(np.uint64) * _SCRAMBLE >> np.uint64(_DRAW_BITS)) / (1 << _DRAW_BITS)
        counts += (tally.counts * float(part) + draws).astype(np.int64)
    result = WordCounts(tally.words, counts)
    return result if whole else result.take(np.flatnonzero(counts))
