"""Merges many short words side by side.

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

from tokenmill.jit.decorators import inline, subroutine
from tokenmill.jit.intrinsics import least_of, prefetch, unsigned
from tokenmill.models.bpe.ranks import NO_RANK, NO_SYMBOL, Ranks, key_of, rank_at, rank_of, slot_of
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


class Lanes(NamedTuple):
    cells: Int32s
    lists: Int64s


def new_lanes() -> Lanes:
    return Lanes(np.empty(_CELLS_END, np.int32), np.empty(_LISTS_END, np.int64))


@subroutine
def merge_short(ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s, lanes: Lanes) -> None:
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
    ranks: Ranks, symbols: Int32s, offsets: Int64s, lengths: Int64s, lanes: Lanes, count: int, width: int
) -> None:
    """Merges the first `count` of WORDS."""
    cells, lists = lanes
    for cell in range(count * width):
        cells[unsigned(_SPANS + cell)], cells[unsigned(_MERGES + cell)] = 1, _NO_MERGE
    for lane in range(count):
        word, lists[unsigned(_BASES + lane)] = unsigned(lists[unsigned(_WORDS + lane)]), lane * width
        _fill(ranks, symbols, offsets[word], lengths[word], cells, lane * width)
    unfinished = _choose(ranks, lanes, count, width)
    while unfinished:
        _take_turn(ranks, lanes, unfinished)
        unfinished = _choose(ranks, lanes, unfinished, width)
    for lane in range(count):
        word = unsigned(lists[unsigned(_WORDS + lane)])
        lengths[word] = _empty(cells, lane * width, lengths[word], symbols, offsets[word])


@inline
def _fill(ranks: Ranks, symbols: Int32s, begin: int, length: int, cells: Int32s, base: int) -> None:
    earlier = cells[unsigned(_SYMBOLS + base + 1)] = symbols[unsigned(begin)]
    cells[unsigned(_SYMBOLS + base)] = cells[unsigned(_SYMBOLS + base + length + 1)] = NO_SYMBOL
    for place in range(1, length):
        symbol = cells[unsigned(_SYMBOLS + base + place + 1)] = symbols[unsigned(begin + place)]
        _enter(cells, base + place, rank_of(ranks, earlier, symbol))
        earlier = symbol


@inline
def _enter(cells: Int32s, cell: int, rank: int) -> None:
    """With the cell below the rank, the leftmost of equal ranks is the least."""
    cells[unsigned(_MERGES + cell)] = rank << _CELL_BITS | cell & _WIDEST - 1


@inline
def _choose(ranks: Ranks, lanes: Lanes, count: int, width: int) -> int:
    """Finds the next merge of the first `count` of BASES. Keeps those that have one, and returns their number."""
    lists, unfinished = lanes.lists, 0
    for index in range(count):
        base = lists[unsigned(_BASES + index)]
        best = _least(lanes.cells, 4 * (_MERGES + base), width)
        prefetch(ranks.results, 4 * (best >> _CELL_BITS))
        lists[unsigned(_BASES + unfinished)], lists[unsigned(_BESTS + unfinished)] = base, best
        unfinished += best < _NO_MERGE
    return unfinished


@inline
def _least(cells: Int32s, position: int, width: int) -> int:
    if width <= 32:
        return _least_of_16(cells, position) if width == 16 else _least_of_32(cells, position)
    return _least_of_64(cells, position) if width == 64 else _least_of_128(cells, position)


@inline
def _take_turn(ranks: Ranks, lanes: Lanes, count: int) -> None:
    cells, lists = lanes
    for index in range(count):
        best = lists[unsigned(_BESTS + index)]
        cell = lists[unsigned(_BASES + index)] | best & _WIDEST - 1  # Exact, since a width divides _WIDEST.
        _join(lanes, cell, ranks.results[unsigned(best >> _CELL_BITS)], 2 * index)
    for pair in range(2 * count):
        slot = lists[unsigned(_SLOTS + pair)] = slot_of(ranks, lists[unsigned(_KEYS + pair)])
        prefetch(ranks.slots, 8 * slot)
    for pair in range(2 * count):  # Their slots have arrived meanwhile.
        rank = rank_at(ranks, lists[unsigned(_SLOTS + pair)], lists[unsigned(_KEYS + pair)])
        _enter(cells, lists[unsigned(_PAIRS + pair)], rank)


@inline
def _join(lanes: Lanes, cell: int, token: int, pair: int) -> None:
    """Makes `token` of the one at `cell` and the next. Lists its pairs with its two neighbours, from `pair` on."""
    cells, lists = lanes
    absorbed = cell + cells[unsigned(_SPANS + cell)]
    left, right = cell - cells[unsigned(_SPANS + cell - 1)], absorbed + cells[unsigned(_SPANS + absorbed)]
    lists[unsigned(_PAIRS + pair)], lists[unsigned(_PAIRS + pair + 1)] = left, cell
    lists[unsigned(_KEYS + pair)] = key_of(cells[unsigned(_SYMBOLS + cell - 1)], token)
    lists[unsigned(_KEYS + pair + 1)] = key_of(token, cells[unsigned(_SYMBOLS + right)])
    cells[unsigned(_SYMBOLS + cell)] = cells[unsigned(_SYMBOLS + right - 1)] = token
    cells[unsigned(_SPANS + cell)] = cells[unsigned(_SPANS + right - 1)] = right - cell
    cells[unsigned(_MERGES + absorbed)] = _NO_MERGE


@inline
def _empty(cells: Int32s, base: int, length: int, symbols: Int32s, begin: int) -> int:
    """Writes a lane's tokens from `symbols[begin]` on, and returns their number."""
    cell, count = base + 1, 0
    while cell <= base + length:
        symbols[unsigned(begin + count)] = cells[unsigned(_SYMBOLS + cell)]
        cell, count = cell + cells[unsigned(_SPANS + cell)], count + 1
    return count
