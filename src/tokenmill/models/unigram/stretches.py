"""The text that training works on: counted words, with the very long ones cut up."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import load8
from tokenmill.text.strings import Strings
from tokenmill.text.utf8 import character_start, is_continuation
from tokenmill.types import Bytes, Int64s

STRETCH_BYTES = 8192  # Bounds the scratch space of a thread, and lets threads share one giant word.
TASK_CHARACTERS = 1 << 16


class Stretches(NamedTuple):
    text: Bytes
    offsets: Int64s  # In bytes.
    starts: Int64s  # The same places, in characters.
    counts: Int64s


def cut_words(words: Strings, counts: Int64s) -> Stretches:
    """Shares the text of `words`. A cut costs only the few occurrences of pieces that would lie across it."""
    parts = -(-words.lengths // STRETCH_BYTES)
    offsets, starts = np.zeros((2, int(parts.sum()) + 1), np.int64)
    _cut(words.text, words.offsets, offsets, starts)
    return Stretches(words.text, offsets, starts, np.repeat(counts, parts))


def tasks(starts: Int64s, size: int = TASK_CHARACTERS) -> Iterator[tuple[int, int]]:
    """Ranges of items with about equal work, where item `i` is `starts[i + 1] - starts[i]` characters of it."""
    firsts = np.searchsorted(starts, np.arange(0, starts[-1], size))
    return pairwise(sorted({*firsts.tolist(), len(starts) - 1}))


@kernel
def _cut(text: Bytes, word_offsets: Int64s, offsets: Int64s, starts: Int64s) -> None:
    """Writes where each stretch ends: to `offsets` in bytes, and to `starts` in characters."""
    stretch = characters = 0
    for word in range(len(word_offsets) - 1):
        end = word_offsets[word + 1]
        for begin in range(word_offsets[word], end, STRETCH_BYTES):
            stop = end if begin + STRETCH_BYTES >= end else character_start(text, begin + STRETCH_BYTES)
            for position in range(offsets[stretch], stop):
                characters += not is_continuation(load8(text, position))
            stretch += 1
            offsets[stretch], starts[stretch] = stop, characters
