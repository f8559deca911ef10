"""Applies merges to the symbols of words, as `tokenizers` does: the lowest rank first, the leftmost of equals.

A long word keeps a tournament tree of its pairs, so its cost is never quadratic. Short words are merged side by side.

Each merge in a word waits for the one before it, and for the ranks of the two pairs that it made. So each word gets a
lane, and a turn makes one merge in every lane: the processor overlaps their waits. A lane is a run of cells, one for
each symbol and one on either side of the word, so that every token has neighbours. Once "h" and "e" have merged:

    SYMBOLS   none   t      he     he     n      none      A token's first and last cell both hold its id,
    SPANS     1      1      2      2      1      1         and the number of its cells.
    MERGES    -      t+he   he+n   -      -      -         The rank of the pair that starts at a cell, and that cell.

The least of MERGES is the next merge. Vectors find it, at a cost that grows with the lane's width, so words are taken
in classes by their length.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import least_of, low_bits, prefetch, unsigned
from tokenmill.jit.kernels import inline, subroutine
from tokenmill.models.bpe.ranks import NO_RANK, NO_SYMBOL, Ranks, find_rank, find_slot, pack_key, read_rank
from tokenmill.types import Int32s, Int64s

_NARROWEST, _CELL_BITS = 16, 7
_WIDEST = 1 << _CELL_BITS
_EDGES = 2  # The cells beside a word.
LONGEST = _WIDEST - _EDGES
_NO_MERGE = NO_RANK << _CELL_BITS
_LANES = 48

# Rows of one array, so that a loop over them needs one register.
_SYMBOLS, _SPANS, _MERGES, _CELLS_END = range(0, 4 * _LANES * _WIDEST, _LANES * _WIDEST)
# For each lane, its word. For each unfinished one, its first cell and its next merge.
# For each pair that this turn has made, its cell, its key and its slot.
_WORDS, _BASES, _BESTS, _PAIRS, _KEYS, _SLOTS, _LISTS_END = range(0, 14 * _LANES, 2 * _LANES)

_least_of_16, _least_of_32, _least_of_64, _least_of_128 = map(least_of, (16, 32, 64, 128))

_PLACE_BITS = 40
_NO_LONG_MERGE = NO_RANK << _PLACE_BITS


class _Lanes(NamedTuple):
    cells: Int32s
    lists: Int64s


class _Tournament(NamedTuple):
    """A token covers a range of symbols, and the first and the last both hold its id and its span."""

    spans: Int32s
    merges: Int64s  # From the word's length on, the rank and place of each pair; below, the least of each two.


class MergeScratch(NamedTuple):
    lanes: _Lanes
    tournament: _Tournament

    @classmethod
    def of(cls, longest: int) -> "MergeScratch":
        """For words of up to `longest` symbols."""
        lanes = _Lanes(np.empty(_CELLS_END, np.int32), np.empty(_LISTS_END, np.int64))
        return cls(lanes, _Tournament(np.empty(longest, np.int32), np.empty(2 * longest, np.int64)))


@subroutine
def apply_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s, scratch: MergeScratch) -> None:
    """Merges the `lengths[w]` symbols from `offsets[w]` on, and packs the tokens to the front, in place.

    A word has no more tokens than symbols, so nothing is overwritten before it is read.
    """
    _merge_short(ranks, symbols, offsets, lengths, scratch.lanes)
    size = begin = 0
    for word in range(len(lengths)):
        if lengths[word] > LONGEST:
            size = _merge_long(ranks, symbols, begin, lengths[word], scratch.tournament, size)
        else:
            for place in range(begin, begin + lengths[word]):
                symbols[unsigned(size)] = symbols[unsigned(place)]
                size += 1
        begin, offsets[word + 1] = offsets[word + 1], size


@subroutine
def _merge_short(ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s, lanes: _Lanes) -> None:
    """Merges each word of up to LONGEST symbols where it stands, and brings its item of `lengths` up to date."""
    width, shortest = _NARROWEST, 2
    while width <= _WIDEST:
        count = 0
        for word in range(len(lengths)):
            lanes.lists[unsigned(_WORDS + count)] = word
            count += (shortest <= lengths[word]) & (lengths[word] <= width - _EDGES)
            if count == _LANES or word == len(lengths) - 1:
                _merge_words(ranks, symbols, offsets, lengths, lanes, count, width)
                count = 0
        width, shortest = 2 * width, width - _EDGES + 1


@subroutine
def _merge_words(
    ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s, lanes: _Lanes, count: int, width: int
) -> None:
    """Merges the first `count` of WORDS."""
    cells, lists = lanes
    for cell in range(count * width):
        cells[unsigned(_SPANS + cell)], cells[unsigned(_MERGES + cell)] = 1, _NO_MERGE
    for lane in range(count):
        word, lists[unsigned(_BASES + lane)] = unsigned(lists[unsigned(_WORDS + lane)]), lane * width
        _fill_lane(ranks, symbols, offsets[word], lengths[word], cells, lane * width)
    unfinished = _choose_merges(ranks, lanes, count, width)
    while unfinished:
        _merge_once_per_lane(ranks, lanes, unfinished)
        unfinished = _choose_merges(ranks, lanes, unfinished, width)
    for lane in range(count):
        word = unsigned(lists[unsigned(_WORDS + lane)])
        lengths[word] = _drain_lane(cells, lane * width, lengths[word], symbols, offsets[word])


@inline
def _fill_lane(ranks: Ranks, symbols: Int32s, begin: int, length: int, cells: Int32s, base: int) -> None:
    earlier = cells[unsigned(_SYMBOLS + base + 1)] = symbols[unsigned(begin)]
    cells[unsigned(_SYMBOLS + base)] = cells[unsigned(_SYMBOLS + base + length + 1)] = NO_SYMBOL
    for place in range(1, length):
        symbol = cells[unsigned(_SYMBOLS + base + place + 1)] = symbols[unsigned(begin + place)]
        _set_rank(cells, base + place, find_rank(ranks, earlier, symbol))
        earlier = symbol


@inline
def _set_rank(cells: Int32s, cell: int, rank: int) -> None:
    """With the cell below the rank, the leftmost of equal ranks is the least."""
    cells[unsigned(_MERGES + cell)] = rank << _CELL_BITS | cell & _WIDEST - 1


@inline
def _choose_merges(ranks: Ranks, lanes: _Lanes, count: int, width: int) -> int:
    """Finds the next merge of the first `count` of BASES. Keeps those that have one, and returns their number."""
    lists, unfinished = lanes.lists, 0
    for index in range(count):
        base = lists[unsigned(_BASES + index)]
        best = _find_least(lanes.cells, 4 * (_MERGES + base), width)
        prefetch(ranks.results, 4 * (best >> _CELL_BITS))
        lists[unsigned(_BASES + unfinished)], lists[unsigned(_BESTS + unfinished)] = base, best
        unfinished += best < _NO_MERGE
    return unfinished


@inline
def _find_least(cells: Int32s, position: int, width: int) -> int:
    if width <= 32:
        return _least_of_16(cells, position) if width == 16 else _least_of_32(cells, position)
    return _least_of_64(cells, position) if width == 64 else _least_of_128(cells, position)


@inline
def _merge_once_per_lane(ranks: Ranks, lanes: _Lanes, count: int) -> None:
    cells, lists = lanes
    for index in range(count):
        best = lists[unsigned(_BESTS + index)]
        cell = lists[unsigned(_BASES + index)] | best & _WIDEST - 1  # Exact, since a width divides _WIDEST.
        _join(lanes, cell, ranks.results[unsigned(best >> _CELL_BITS)], 2 * index)
    for pair in range(2 * count):
        slot = lists[unsigned(_SLOTS + pair)] = find_slot(ranks, lists[unsigned(_KEYS + pair)])
        prefetch(ranks.slots, 8 * slot)
    for pair in range(2 * count):  # Their slots have been prefetched meanwhile.
        rank = read_rank(ranks, lists[unsigned(_SLOTS + pair)], lists[unsigned(_KEYS + pair)])
        _set_rank(cells, lists[unsigned(_PAIRS + pair)], rank)


@inline
def _join(lanes: _Lanes, cell: int, token: int, pair: int) -> None:
    """Makes `token` of the one at `cell` and the next. Lists its pairs with its two neighbours, from `pair` on."""
    cells, lists = lanes
    absorbed = cell + cells[unsigned(_SPANS + cell)]
    left, right = cell - cells[unsigned(_SPANS + cell - 1)], absorbed + cells[unsigned(_SPANS + absorbed)]
    lists[unsigned(_PAIRS + pair)], lists[unsigned(_PAIRS + pair + 1)] = left, cell
    lists[unsigned(_KEYS + pair)] = pack_key(cells[unsigned(_SYMBOLS + cell - 1)], token)
    lists[unsigned(_KEYS + pair + 1)] = pack_key(token, cells[unsigned(_SYMBOLS + right)])
    cells[unsigned(_SYMBOLS + cell)] = cells[unsigned(_SYMBOLS + right - 1)] = token
    cells[unsigned(_SPANS + cell)] = cells[unsigned(_SPANS + right - 1)] = right - cell
    cells[unsigned(_MERGES + absorbed)] = _NO_MERGE


@inline
def _drain_lane(cells: Int32s, base: int, length: int, symbols: Int32s, begin: int) -> int:
    """Writes a lane's tokens from `symbols[begin]` on, and returns their number."""
    cell, count = base + 1, 0
    while cell <= base + length:
        symbols[unsigned(begin + count)] = cells[unsigned(_SYMBOLS + cell)]
        cell, count = cell + cells[unsigned(_SPANS + cell)], count + 1
    return count


@subroutine
def _merge_long(ranks: Ranks, symbols: Int32s, begin: int, count: int, tournament: _Tournament, size: int) -> int:
    """Writes the word's tokens from `symbols[size]` on, and returns where they end."""
    word, (spans, merges) = symbols[begin : begin + count], tournament
    for place in range(count):
        spans[place], merges[count + place] = 1, _rank_pair_at(ranks, word, place, place + 1)
    for node in range(count - 1, 0, -1):
        merges[node] = min(merges[2 * node], merges[2 * node + 1])
    while merges[1] < _NO_LONG_MERGE:
        place = merges[1] & low_bits(_PLACE_BITS)
        right = place + spans[place]
        stop = right + spans[unsigned(right)]
        word[place] = word[unsigned(stop - 1)] = ranks.results[unsigned(merges[1] >> _PLACE_BITS)]
        spans[place] = spans[unsigned(stop - 1)] = stop - place
        _set_leaf(merges, count + right, _NO_LONG_MERGE)
        if place:
            left = place - spans[place - 1]
            _set_leaf(merges, count + left, _rank_pair_at(ranks, word, left, place))
        _set_leaf(merges, count + place, _rank_pair_at(ranks, word, place, stop))
    place = 0
    while place < count:
        symbols[size] = word[place]
        size, place = size + 1, place + spans[place]
    return size


@inline
def _rank_pair_at(ranks: Ranks, word: Int32s, left: int, right: int) -> int:
    later = word[unsigned(right)] if right < len(word) else NO_SYMBOL
    return find_rank(ranks, word[unsigned(left)], later) << _PLACE_BITS | left


@inline
def _set_leaf(merges: Int64s, node: int, merge: int) -> None:
    """Sets a leaf, and the nodes above it as far as they change."""
    while merges[unsigned(node)] != merge:
        merges[unsigned(node)] = merge
        if node == 1:
            break
        merge, node = min(merge, merges[unsigned(node ^ 1)]), node >> 1
