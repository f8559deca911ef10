"""Chooses the words that a trainer sees, where there are more than `--max-words`.

This is priority sampling. A word's priority is its count over a uniform number drawn from its hash, and the highest
priorities are kept. A word whose count exceeds the best priority left out is sure to be kept, with its true count; a
rarer one stands for those like it, with that priority as its weight. Every sum over words stays unbiased.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tokenmill.counts.runs import WordCounts
from tokenmill.text.hashing import hashes_of
from tokenmill.types import Floats, Int64s

_DRAW_BITS = 48  # The low bits of a hash. Its high bits order the words.
_SLACK = 1.25  # Candidates are weeded when there are this many times too many.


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


class Selection:
    """One pass over `read()` sizes the selection. It holds the words meanwhile, if they take at most `room` bytes."""

    def __init__(self, read: Callable[[], Iterable[WordCounts]], max_words: int | None, room: int) -> None:
        self._read, self.threshold = read, 0.0
        self._parts: list[_Candidates] = []
        self.distinct_words = self.all_words = self.words = held = 0
        for tally in read():
            self.distinct_words += len(tally.counts)
            self.all_words += int(tally.counts.sum())
            part = _candidates(tally).above(self.threshold)
            self._parts.append(part)
            self.words += len(part.priorities)
            held += part.tally.nbytes if part.tally else 0
            if max_words and self.words > max_words * _SLACK:
                self._weed(max_words)
                held = sum(part.tally.nbytes for part in self._parts if part.tally)
            if held > room:
                for part in self._parts:
                    part.tally = None
                held = room = 0
        if max_words and self.words > max_words:
            self._weed(max_words)
        self.size = sum(int(part.lengths.sum()) for part in self._parts)

    def take(self) -> WordCounts:
        """The words with their weights. Call it once."""
        tallies, self._parts = [part.tally for part in self._parts], []
        if not all(tallies):
            tallies = [_candidates(tally).above(self.threshold).tally for tally in self._read()]
        words, counts = WordCounts.concatenate([tally for tally in tallies if tally])
        if self.threshold:
            # Rounded up or down by lot, so that small weights stay unbiased too.
            lots = np.random.default_rng(0).random(len(counts))
            counts = np.maximum(counts, (self.threshold + lots).astype(np.int64))
        return WordCounts(words, counts)

    def _weed(self, max_words: int) -> None:
        priorities = np.concatenate([part.priorities for part in self._parts])
        priorities.partition(-max_words - 1)
        self.threshold = float(priorities[-max_words - 1])
        for index, part in enumerate(self._parts):
            self._parts[index] = part.above(self.threshold)
        self.words = sum(len(part.priorities) for part in self._parts)


def _candidates(tally: WordCounts) -> _Candidates:
    draws = ((hashes_of(tally.words) & (1 << _DRAW_BITS) - 1) + 1) / (1 << _DRAW_BITS)
    return _Candidates(tally.counts / draws, tally.words.lengths, tally)
