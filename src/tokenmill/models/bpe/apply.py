"""Applies merges to the symbols of words, as `tokenizers` does: the lowest rank first, the leftmost of equals.

Short words are merged in `lanes`. A long word keeps a tournament of its pairs, so its cost is never quadratic.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.decorators import inline, kernel, subroutine
from tokenmill.jit.intrinsics import low_bits, unsigned
from tokenmill.models.bpe.lanes import LONGEST, Lanes, merge_short, new_lanes
from tokenmill.models.bpe.ranks import NO_RANK, NO_SYMBOL, Ranks, rank_of
from tokenmill.types import Int32s, Int64s

_PLACE_BITS = 40
_NO_LONG_MERGE = NO_RANK << _PLACE_BITS


class _Tournament(NamedTuple):
    """A token covers a stretch of symbols, and the first and the last both hold its id and its span."""

    spans: Int32s
    merges: Int64s  # From the word's length on, the rank and place of each pair; below, the least of each two.


def apply_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s) -> None:
    """Replaces the symbols of each word by its tokens, and brings `offsets` up to date. It spoils `lengths`."""
    longest = int(lengths.max(initial=0))
    tournament = _Tournament(np.empty(longest, np.int32), np.empty(2 * longest, np.int64))
    _apply(ranks, symbols, offsets, lengths, new_lanes(), tournament)


@kernel
def _apply(
    ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s, lanes: Lanes, tournament: _Tournament
) -> None:
    """Merges the `lengths[w]` symbols from `offsets[w]` on, and packs the tokens to the front, in place.

    A word has no more tokens than symbols, so nothing is overwritten before it is read.
    """
    merge_short(ranks, symbols, offsets, lengths, lanes)
    size = begin = 0
    for word in range(len(lengths)):
        if lengths[word] > LONGEST:
            size = _merge_long(ranks, symbols, begin, lengths[word], tournament, size)
        else:
            for place in range(begin, begin + lengths[word]):
                symbols[unsigned(size)] = symbols[unsigned(place)]
                size += 1
        begin, offsets[word + 1] = offsets[word + 1], size


@subroutine
def _merge_long(ranks: Ranks, symbols: Int32s, begin: int, count: int, tournament: _Tournament, size: int) -> int:
    """Writes the word's tokens from `symbols[size]` on, and returns where they end."""
    word, (spans, merges) = symbols[begin : begin + count], tournament
    for place in range(count):
        spans[place], merges[count + place] = 1, _pair_at(ranks, word, place, place + 1)
    for node in range(count - 1, 0, -1):
        merges[node] = min(merges[2 * node], merges[2 * node + 1])
    while merges[1] < _NO_LONG_MERGE:
        place = merges[1] & low_bits(_PLACE_BITS)
        right = place + spans[place]
        stop = right + spans[unsigned(right)]
        word[place] = word[unsigned(stop - 1)] = ranks.results[unsigned(merges[1] >> _PLACE_BITS)]
        spans[place] = spans[unsigned(stop - 1)] = stop - place
        _enter(merges, count + right, _NO_LONG_MERGE)
        if place:
            left = place - spans[place - 1]
            _enter(merges, count + left, _pair_at(ranks, word, left, place))
        _enter(merges, count + place, _pair_at(ranks, word, place, stop))
    place = 0
    while place < count:
        symbols[size] = word[place]
        size, place = size + 1, place + spans[place]
    return size


@inline
def _pair_at(ranks: Ranks, word: Int32s, left: int, right: int) -> int:
    later = word[unsigned(right)] if right < len(word) else NO_SYMBOL
    return rank_of(ranks, word[unsigned(left)], later) << _PLACE_BITS | left


@inline
def _enter(merges: Int64s, node: int, merge: int) -> None:
    """Sets a leaf, and the nodes above it as far as they change."""
    while merges[unsigned(node)] != merge:
        merges[unsigned(node)] = merge
        if node == 1:
            break
        merge, node = min(merge, merges[unsigned(node ^ 1)]), node >> 1
