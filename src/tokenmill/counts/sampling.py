"""Chooses the words that a trainer sees, where there are more than `--max-words`.

This is priority sampling. A word's priority is its count over a uniform number drawn from its hash, and the highest
priorities are kept. A word whose count exceeds the best priority left out is sure to be kept, with its true count; a
rarer one stands for those like it, with that priority as its weight. Every sum over words stays unbiased.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tokenmill.counts.runs import WordCounts
from tokenmill.text.hashing import hash_strings
from tokenmill.types import Floats, Int64s

_DRAW_BITS = 48  # The low bits of a hash. Its high bits order the words.
_SLACK = 1.25  # Candidates are thinned out when there are this many times too many.


@dataclass
class _Candidates:
    priorities: Floats
    lengths: Int64s
    tally: WordCounts | None

    def above(self, threshold: float) -> "_Candidates":
        kept = np.flatnonzero(self.priorities > threshold)
        if len(kept) == len(self.priorities):
            return self
        return _Candidates(self.priorities[kept], self.lengths[kept], self.tally and self.tally.take(kept))


class PrioritySample:
    """One pass over `read()` sizes the selection. It holds the words meanwhile, if they take at most `capacity` bytes.

    It has at most `max_words` words, and at most `max_bytes` of text in them.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[WordCounts]],
        max_words: int | None,
        capacity: int,
        max_bytes: int | None = None,
    ) -> None:
        self._max_words, self._max_bytes = max_words, max_bytes
        self._read, self.threshold = read, 0.0
        self._parts: list[_Candidates] = []
        self._is_full = False  # Whether it is `max_words` that leaves words out.
        self.distinct_words = self.all_words = self._distinct_size = self.words = self.size = held = 0
        for tally in read():
            self.distinct_words += len(tally.counts)
            self._distinct_size += tally.words.size
            self.all_words += int(tally.counts.sum())
            part = _draw_priorities(tally).above(self.threshold)
            self._parts.append(part)
            self.words += len(part.priorities)
            self.size += int(part.lengths.sum())
            held += part.tally.nbytes if part.tally else 0
            if self._raise_threshold(_SLACK):
                held = sum(part.tally.nbytes for part in self._parts if part.tally)
            if held > capacity:
                for part in self._parts:
                    part.tally = None
                held = capacity = 0
        self._raise_threshold(1)

    def size_under(self, max_words: int | None) -> tuple[int, int]:
        """The words and bytes that another `max_words` would leave; for a higher one, about. Ask before `take`."""
        if self._is_full and (more := min(max_words or self.distinct_words, self.distinct_words) - self.words) > 0:
            rest = self._distinct_size - self.size
            size = self.size + min(int(rest * _SLACK * more / (self.distinct_words - self.words)), rest)
            return self.words + more, min(size, self._max_bytes or size)
        if max_words is None or max_words >= self.words:
            return self.words, self.size
        priorities = np.concatenate([part.priorities for part in self._parts])
        priorities.partition(-max_words - 1)
        threshold = priorities[-max_words - 1]
        return max_words, sum(int(part.lengths[part.priorities > threshold].sum()) for part in self._parts)

    def take(self) -> WordCounts:
        """The words with their weights. Call it once."""
        tallies, self._parts = [part.tally for part in self._parts], []
        if not all(tallies):
            tallies = [_draw_priorities(tally).above(self.threshold).tally for tally in self._read()]
        words, counts = WordCounts.concatenate([tally for tally in tallies if tally])
        if self.threshold:
            # Rounded up or down at random, so that small weights stay unbiased too.
            draws = np.random.default_rng(0).random(len(counts))
            counts = np.maximum(counts, (self.threshold + draws).astype(np.int64))
        return WordCounts(words, counts)

    def _raise_threshold(self, slack: float) -> bool:
        """Raises the threshold to the best priority that does not fit, if a limit is passed `slack` times over."""
        too_many = self._max_words and self.words > self._max_words * slack
        too_long = self._max_bytes and self.size > self._max_bytes * slack
        if not too_many and not too_long:
            return False
        priorities = np.concatenate([part.priorities for part in self._parts])
        fitting = self._max_words or len(priorities)
        if self._max_bytes:
            lengths = np.concatenate([part.lengths for part in self._parts])[np.argsort(priorities)[::-1]]
            fitting = min(fitting, int(np.searchsorted(np.cumsum(lengths, out=lengths), self._max_bytes, side="right")))
        self._is_full = fitting == self._max_words
        priorities.partition(-fitting - 1)
        self.threshold = float(priorities[-fitting - 1])
        for index, part in enumerate(self._parts):
            self._parts[index] = part.above(self.threshold)
        self.words = sum(len(part.priorities) for part in self._parts)
        self.size = sum(int(part.lengths.sum()) for part in self._parts)
        return True


def _draw_priorities(tally: WordCounts) -> _Candidates:
    draws = ((hash_strings(tally.words) & (1 << _DRAW_BITS) - 1) + 1) / (1 << _DRAW_BITS)
    return _Candidates(tally.counts / draws, tally.words.lengths, tally)
