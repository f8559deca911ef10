"""Applies merges to the symbols of words, as `tokenizers` does: the lowest rank first, the leftmost of equals.

Each merge in a word waits for the one before it. So short words are merged side by side, one merge for each in turn,
and the processor overlaps their waits. A long word keeps a tournament of its pairs, so its cost is never quadratic.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.decorators import inline, kernel, subroutine
from tokenmill.jit.intrinsics import clear_lowest, highest_bit, least_of_32, low_bits, lowest_bit, unsigned
from tokenmill.models.bpe.ranks import NO_RANK, NO_SYMBOL, Ranks, prefetch_rank, rank_of
from tokenmill.types import Int32s, Int64s

_LANES = 64
_CELL_BITS = 5
_CELLS = 1 << _CELL_BITS  # Of a lane. A NO_SYMBOL stands on either side of the word, so every token has neighbours.
_SHORT = _CELLS - 2
_NO_SHORT_MERGE = NO_RANK << _CELL_BITS

_PLACE_BITS = 40
_NO_LONG_MERGE = NO_RANK << _PLACE_BITS


class _Lanes(NamedTuple):
    symbols: Int32s
    merges: Int32s  # For the pair that starts at each cell, its rank and that cell.
    pairs: Int32s  # The two cells of each pair that this turn's merges made, and that has no rank yet.
    tokens: Int64s  # For each lane, a bit for each cell where a token starts.
    waiting: Int64s  # For each unfinished lane, its best merge and then its number.


class _Tournament(NamedTuple):
    """A token covers a stretch of symbols, and the first and the last both hold its id and its span."""

    spans: Int32s
    merges: Int64s  # From the word's length on, the rank and place of each pair; below, the least of each two.


def apply_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s) -> None:
    """Replaces the symbols of each word by its tokens, and brings `offsets` up to date."""
    longest = int(np.diff(offsets).max(initial=0))
    lanes = _Lanes(*np.empty((3, _LANES * _CELLS), np.int32), *np.empty((2, _LANES), np.int64))
    _apply(ranks, symbols, offsets, lanes, _Tournament(np.empty(longest, np.int32), np.empty(2 * longest, np.int64)))


@kernel
def _apply(ranks: Ranks, symbols: Int32s, offsets: Int64s, lanes: _Lanes, tournament: _Tournament) -> None:
    """Merges `symbols[offsets[w] : offsets[w + 1]]` for each word, and packs the tokens to the front, in place.

    A word has no more tokens than symbols, so nothing is overwritten before it is read.
    """
    size = begin = 0
    for first in range(0, len(offsets) - 1, _LANES):
        count, start = min(_LANES, len(offsets) - 1 - first), begin
        for lane in range(count):
            length = offsets[first + lane + 1] - start
            _fill_lane(ranks, symbols, start, length if length <= _SHORT else 0, lanes, lane)
            start += length
        _merge_lanes(ranks, lanes, count)
        for lane in range(count):
            end = offsets[first + lane + 1]
            if end - begin <= _SHORT:
                size = _empty_lane(lanes, lane, symbols, size)
            else:
                size = _merge_long(ranks, symbols, begin, end - begin, tournament, size)
            begin, offsets[first + lane + 1] = end, size


@inline
def _fill_lane(ranks: Ranks, symbols: Int32s, begin: int, length: int, lanes: _Lanes, lane: int) -> None:
    base, earlier = lane * _CELLS, NO_SYMBOL
    for cell in range(_CELLS):
        lanes.symbols[unsigned(base + cell)], lanes.merges[unsigned(base + cell)] = NO_SYMBOL, _NO_SHORT_MERGE
    for cell in range(length):
        symbol = lanes.symbols[unsigned(base + cell + 1)] = symbols[unsigned(begin + cell)]
        lanes.merges[unsigned(base + cell)] = rank_of(ranks.slots, earlier, symbol) << _CELL_BITS | cell
        earlier = symbol
    lanes.tokens[lane], lanes.waiting[lane] = low_bits(length + 2), lane


@inline
def _merge_lanes(ranks: Ranks, lanes: _Lanes, count: int) -> None:
    while count:
        unfinished = 0
        for index in range(count):
            lane = lanes.waiting[index] & _LANES - 1
            best = least_of_32(lanes.merges, 4 * lane * _CELLS)
            lanes.waiting[unsigned(unfinished)] = best * _LANES + lane
            unfinished += best < _NO_SHORT_MERGE
        count = unfinished
        for index in range(count):
            _merge_once(ranks, lanes, lanes.waiting[index] & _LANES - 1, lanes.waiting[index] // _LANES, index)
        for pair in range(2 * count):  # Their ranks have arrived meanwhile.
            left, right = lanes.pairs[2 * pair], lanes.pairs[2 * pair + 1]
            rank = rank_of(ranks.slots, lanes.symbols[unsigned(left)], lanes.symbols[unsigned(right)])
            lanes.merges[unsigned(left)] = rank << _CELL_BITS | left & _CELLS - 1


@inline
def _merge_once(ranks: Ranks, lanes: _Lanes, lane: int, merge: int, index: int) -> None:
    """Joins the token at a cell to the next one. Lists the two pairs that this makes, and sends for their ranks.

    Lowest bit first, at cell 3:  tokens   1101 0110
                                  earlier  1100 0000     Its highest bit is the left neighbour.
                                  later    0000 0110     The absorbed token, and the right neighbour.
    """
    base, cell, token = lane * _CELLS, merge & _CELLS - 1, ranks.results[unsigned(merge >> _CELL_BITS)]
    earlier, later = lanes.tokens[lane] & low_bits(cell), lanes.tokens[lane] >> cell + 1 << cell + 1
    left, absorbed, right = highest_bit(earlier), lowest_bit(later), lowest_bit(clear_lowest(later))
    lanes.tokens[lane] ^= 1 << absorbed
    lanes.symbols[unsigned(base + cell)], lanes.merges[unsigned(base + absorbed)] = token, _NO_SHORT_MERGE
    prefetch_rank(ranks.slots, lanes.symbols[unsigned(base + left)], token)
    prefetch_rank(ranks.slots, token, lanes.symbols[unsigned(base + right)])
    lanes.pairs[4 * index], lanes.pairs[4 * index + 1] = base + left, base + cell
    lanes.pairs[4 * index + 2], lanes.pairs[4 * index + 3] = base + cell, base + right


@inline
def _empty_lane(lanes: _Lanes, lane: int, target: Int32s, size: int) -> int:
    tokens = clear_lowest(lanes.tokens[lane])
    while clear_lowest(tokens):
        target[unsigned(size)] = lanes.symbols[unsigned(lane * _CELLS + lowest_bit(tokens))]
        size, tokens = size + 1, clear_lowest(tokens)
    return size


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
    return rank_of(ranks.slots, word[unsigned(left)], later) << _PLACE_BITS | left


@inline
def _enter(merges: Int64s, node: int, merge: int) -> None:
    """Sets a leaf, and the nodes above it as far as they change."""
    while merges[unsigned(node)] != merge:
        merges[unsigned(node)] = merge
        if node == 1:
            break
        merge, node = min(merge, merges[unsigned(node ^ 1)]), node >> 1
