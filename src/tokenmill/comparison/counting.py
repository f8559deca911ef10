"""Counts the words and ids of each batch of a comparison, adds them up by source, and derives the figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import BLOCK, bytes_between, bytes_equal, count_bits, low_bits, shift_right, unsigned
from tokenmill.jit.kernels import kernel
from tokenmill.text.strings import Strings
from tokenmill.types import Bits, Bytes, Ids, Int64s, Json

_TAB, _RETURN, _SPACE = b"\t\r "

UNKNOWN, FALLBACK = 1, 2  # Kinds of ids.


class Usage(NamedTuple):
    """What one tokenizer makes of each segment of a batch."""

    tokens: Int64s
    unknown: Int64s
    fallbacks: Int64s
    dropped: Int64s  # Characters that got no id.
    ends: Int64s  # Of each segment's part of `distinct`.
    distinct: Ids


def count_words(documents: Strings) -> Int64s:
    """For each document, the runs of characters between ASCII white space, as `bytes.split` finds them."""
    words = np.zeros(len(documents), np.int64)
    _count_words(documents.text, documents.offsets, words)
    return words


def count_ids(ids: Ids, edges: Int64s, kinds: Bytes) -> Usage:
    """Segment `i` has the ids from `edges[i]` to `edges[i + 1]`. `kinds` has an item for each id of the vocabulary."""
    unknown, fallbacks, dropped, ends = np.zeros((4, len(edges) - 1), np.int64)
    usage = Usage(np.diff(edges), unknown, fallbacks, dropped, ends, np.empty(len(ids) + 1, np.uint32))
    kept = _count_ids(ids, edges, kinds, np.zeros(len(kinds), np.uint32), usage)
    return usage._replace(distinct=usage.distinct[:kept].copy())


@kernel
def _count_words(text: Bytes, offsets: Int64s, words: Int64s) -> None:
    """A word starts at each filled byte that follows a blank one.

    Lowest bit first:  filled       0110 0111
                       filled << 1  0011 0011     `in_word` carries the last bit into the next block.
                       starts       0100 0100
    """
    for document in range(len(offsets) - 1):
        end, in_word = offsets[document + 1], 0
        for position in range(offsets[document], end, BLOCK):
            blank = bytes_between(text, position, _TAB, _RETURN) | bytes_equal(text, position, _SPACE)
            filled = ~blank & low_bits(min(end - position, BLOCK))
            words[document] += count_bits(filled & ~(filled << 1 | in_word))
            in_word = shift_right(filled, BLOCK - 1)


@kernel
def _count_ids(ids: Ids, edges: Int64s, kinds: Bytes, uses: Ids, usage: Usage) -> int:
    """Fills in `usage`, and returns the length of its `distinct`. `uses` is all 0 before and after each segment."""
    kept = 0
    for segment in range(len(edges) - 1):
        first = kept
        for index in range(edges[segment], edges[segment + 1]):
            token = usage.distinct[unsigned(kept)] = ids[unsigned(index)]
            kept += uses[token] == 0
            uses[token] += 1
        for index in range(first, kept):
            token = usage.distinct[index]
            usage.unknown[segment] += (uses[token] + 0) * (kinds[token] == UNKNOWN)
            usage.fallbacks[segment] += (uses[token] + 0) * (kinds[token] == FALLBACK)
            uses[token] = 0
        usage.ends[segment] = kept
    return kept


@kernel
def mark_used(
    distinct: Ids, ends: Int64s, sources: Int64s, bits: Bits, owners: Int64s, used: Int64s, seen: Bytes
) -> None:
    """Adds to `used[source]` the ids of its segments that are new to it, and marks them all in `seen`.

    `bits` has a row for each of `owners`, with a bit for each id. A source takes over the row of an earlier one.
    """
    width, begin = len(bits) // len(owners), 0
    for segment in range(len(sources)):
        source, row = sources[segment], sources[segment] % len(owners)
        if begin < ends[segment] and owners[row] != source:
            owners[row] = source
            for block in range(row * width, (row + 1) * width):
                bits[block] = 0
        for index in range(begin, ends[segment]):
            token = distinct[index] + 0
            block, bit = row * width + (token >> 6), 1 << (token & 63)
            used[source] += bits[block] & bit == 0
            bits[block] |= bit
            seen[token] = 1
        begin = ends[segment]


class Totals:
    """One tokenizer's counts by source. Only `open_sources` neighbouring sources can be under way at once."""

    def __init__(self, vocab_size: int, sources: int, open_sources: int) -> None:
        self.vocab_size = vocab_size
        self.tokens, self.unknown, self.fallbacks, self.dropped = np.zeros((4, sources), np.int64)
        self.used, self.failures = np.zeros((2, sources), np.int64)
        self.seen = np.zeros(vocab_size, np.uint8)  # In any source.
        self._bits, self._owners = np.zeros(open_sources * (vocab_size // 64 + 1), np.int64), np.arange(open_sources)

    def add(self, usage: Usage, sources: Int64s) -> None:
        """`sources` has the source of each segment of `usage`."""
        np.add.at(self.tokens, sources, usage.tokens)
        np.add.at(self.unknown, sources, usage.unknown)
        np.add.at(self.fallbacks, sources, usage.fallbacks)
        np.add.at(self.dropped, sources, usage.dropped)
        mark_used(usage.distinct, usage.ends, sources, self._bits, self._owners, self.used, self.seen)

    def rows(self, count: int) -> list[list[int]]:
        """For all sources together, and then for each of the first `count`: the arguments of `figures`."""
        each = np.stack([self.tokens, self.unknown, self.fallbacks, self.dropped, self.failures, self.used])[:, :count]
        return [[*each[:-1].sum(axis=1).tolist(), int(np.count_nonzero(self.seen))], *each.T.tolist()]

    def figures(self, row: list[int], baseline: int, source: Json) -> Json:
        tokens, unknown, fallbacks, dropped, failures, used = row
        return {
            "vocab_size": self.vocab_size,
            "tokens": tokens,
            "tokens_saved": _divide(baseline - tokens, baseline),
            "bytes_per_token": _divide(source["bytes"], tokens),
            "tokens_per_word": _divide(tokens, source["words"]),
            "unknown_rate": _divide(unknown, tokens),
            "dropped_characters": dropped,
            "byte_fallback_rate": _divide(fallbacks, tokens),
            "vocabulary_used": _divide(used, self.vocab_size),
            "round_trip_failures": failures,
        }


def measure_fairness(sources: Sequence[Json], number: int) -> Json:
    """How evenly the tokenizer of that `number` serves the sources that have text."""
    costs = {index: at["tokenizers"][number]["tokens"] / at["bytes"] for index, at in enumerate(sources) if at["bytes"]}
    if len(costs) < 2 or not any(costs.values()):
        return {"gini": None, "worst_source": None}
    worst = sources[max(costs, key=costs.__getitem__)]
    rate = worst["tokenizers"][number]["bytes_per_token"]
    return {
        "gini": compute_gini(list(costs.values())),
        "worst_source": {"name": worst["name"], "bytes_per_token": rate},
    }


def compute_gini(values: Sequence[float]) -> float:
    """Half the mean difference between two of the values, as a share of their mean: 0 if all are equal."""
    count = len(values)
    return float(np.sort(values) @ (2 * np.arange(count) - count + 1) / (count * sum(values)))


def _divide(part: int, whole: int) -> float | None:
    return part / whole if whole else None
