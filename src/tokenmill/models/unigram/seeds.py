"""The candidates that training starts from: the most frequent substrings, by true counts.

The places in the text are split by their first character, then by their second, and so on. Each group on the way is
one substring. A group too light to be among the best is dropped at once, since its parts are lighter still.
"""

import threading
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.intrinsics import prefetch, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.models.unigram.lattice import TASK_CHARACTERS, Sequences, divide_work
from tokenmill.text.strings import CODE_POINTS, offsets_of, read_character
from tokenmill.types import Array, Floats, Ids, Int32s, Int64s

# A cell of the text holds a character's symbol in its low half, and the rank of its word's count in its high half.
_HALF = 16
_SYMBOL = (1 << _HALF) - 1
_STOP = 0  # The symbol between words, and of characters that no seed may hold.
_COUNT_BITS = 11  # Counts rounded to so many significant bits have few enough ranks.

_PREFETCH_DISTANCE = 12
_STEPS_PER_CALL = 1 << 23

_SEED = np.dtype([("weight", np.float64), ("place", np.int64), ("length", np.int64)])


class _Text(NamedTuple):
    cells: Ids
    counts: Floats  # By rank.
    places: Ids  # Indices of cells, grouped by the text that starts there.
    max_length: int


class _Groups(NamedTuple):
    """A stack of ranges of `places`, each with `length` characters in common."""

    begins: Int64s
    ends: Int64s
    lengths: Int64s
    weights: Floats


class _Followers(NamedTuple):
    """One group's places, by the symbol that comes next."""

    sizes: Int64s
    weights: Floats
    symbols: Int64s  # Those that occur.
    spare: Ids


class _Found(NamedTuple):
    weights: Floats
    places: Int64s
    lengths: Int64s


class _TopSeeds:
    """The heaviest seeds so far. Their order is total, so the outcome does not depend on when each arrives."""

    def __init__(self, limit: int, min_weight: float) -> None:
        self.min_weight = min_weight
        self._limit = limit
        self._parts = [np.empty(0, _SEED)]
        self._size = 0
        self._lock = threading.Lock()

    def add(self, found: _Found, count: int) -> None:
        part = np.empty(count, _SEED)
        part["weight"], part["place"], part["length"] = (column[:count] for column in found)
        with self._lock:
            self._parts.append(part)
            self._size += count
            if self._size > 1.5 * self._limit:
                self.trim()

    def trim(self) -> Array:
        """Keeps the heaviest; of equals the shortest, and then the earliest."""
        seeds = np.concatenate(self._parts)
        if len(seeds) > self._limit:
            self.min_weight = float(np.partition(seeds["weight"], -self._limit)[-self._limit])
            heavier, tied = seeds[seeds["weight"] > self.min_weight], seeds[seeds["weight"] == self.min_weight]
            chosen = np.argsort(tied["length"] << 32 | tied["place"])[: self._limit - len(heavier)]
            seeds = np.concatenate([heavier, tied[chosen]])
        self._parts, self._size = [seeds], len(seeds)
        return seeds


def find_seeds(
    sequences: Sequences,
    letters: Int64s,
    limit: int,
    max_length: int,
    *,
    min_count: int,
    branching: bool,
    threads: int,
    task_size: int = TASK_CHARACTERS,
) -> dict[str, float]:
    """The `limit` most frequent substrings of 2 to `max_length` characters, with their counts, the highest first.

    They are made of the first 65,535 code points in `letters`. With `branching`, a substring is left out if it
    always goes on in the same way: "becaus" is of little use beside "because".
    """
    letters = letters[:_SYMBOL]
    text, bounds, weights = _build_index(sequences, letters, max_length)
    best = _TopSeeds(limit, float(min_count))

    def search(task: tuple[int, int]) -> None:
        first, last = task
        # Each length adds at most one group per symbol, and each group has a place of its own.
        size, symbols = int(bounds[last] - bounds[first]), len(letters) + 1
        capacity = min(max_length * symbols, size + last - first)
        groups = _Groups(
            np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.ones(capacity, np.int64), np.empty(capacity)
        )
        pending = last - first
        groups.begins[:pending], groups.ends[:pending] = bounds[first:last], bounds[first + 1 : last + 1]
        groups.weights[:pending] = weights[first:last]
        sizes, kinds = np.zeros((2, symbols), np.int64)
        followers = _Followers(sizes, np.zeros(symbols), kinds, np.empty(size, np.uint32))
        found = _Found(np.empty(task_size // 2), *np.empty((2, task_size // 2), np.int64))
        while pending:
            pending, count = _search(text, groups, pending, followers, found, best.min_weight, branching)
            best.add(found, count)
        phase.advance(size)

    with progress.phase("finding candidate pieces", int(bounds[-1]), "characters") as phase:
        list(ordered_map(search, divide_work(bounds, task_size), threads))
    seeds = best.trim()
    seeds = seeds[np.lexsort((seeds["length"] << 32 | seeds["place"], -seeds["weight"]))]
    return dict(zip(_decode_seeds(text.cells, letters, seeds), seeds["weight"].tolist(), strict=True))


def _build_index(sequences: Sequences, letters: Int64s, max_length: int) -> tuple[_Text, Int64s, Floats]:
    """Also returns where each letter's places begin, and their weight."""
    size = int(sequences.starts[-1]) + len(sequences.counts) + 1
    if size >> 32:
        raise TokenmillError(f"Unigram cannot train on {size:,} characters of distinct words; lower --max-words")
    counts = sequences.counts.astype(np.float64)
    distinct = np.unique(counts)
    if len(distinct) > _SYMBOL:
        fractions, exponents = np.frexp(distinct)
        distinct = np.unique(np.ldexp(np.floor(np.ldexp(fractions, _COUNT_BITS)), exponents - _COUNT_BITS))
    symbols = np.full(CODE_POINTS, _STOP, np.int32)
    symbols[letters] = np.arange(1, len(letters) + 1)
    text = _Text(np.full(size, _STOP, np.uint32), distinct, np.empty(size, np.uint32), max_length)
    sizes, weights = np.zeros(len(letters) + 1, np.int64), np.zeros(len(letters) + 1)
    _fill_cells(text, sequences, np.searchsorted(distinct, counts, "right") - 1, symbols, sizes, weights)
    bounds = offsets_of(sizes[1:])
    _fill_places(text, bounds.copy())
    return text, bounds, weights[1:]


def _decode_seeds(cells: Ids, letters: Int64s, seeds: Array) -> list[str]:
    offsets = offsets_of(seeds["length"])
    places = np.repeat(seeds["place"] - offsets[:-1], seeds["length"])
    places += np.arange(len(places))
    joined = letters.astype("<u4")[(cells[places] & _SYMBOL) - 1].tobytes().decode("utf-32-le")
    return [joined[begin:end] for begin, end in pairwise(offsets.tolist())]


@kernel
def _fill_cells(
    text: _Text, sequences: Sequences, ranks: Int64s, symbols: Int32s, sizes: Int64s, weights: Floats
) -> None:
    """Writes a cell for each character, with a _STOP between sequences. Sums `sizes` and `weights` by symbol."""
    place = 0
    for sequence in range(len(ranks)):
        place += 1
        position, rank = sequences.offsets[sequence], ranks[sequence]
        while position < sequences.offsets[sequence + 1]:
            code, width = read_character(sequences.text, position)
            symbol = symbols[unsigned(code)]
            text.cells[unsigned(place)] = rank << _HALF | symbol
            sizes[unsigned(symbol)] += 1
            weights[unsigned(symbol)] += text.counts[rank]
            position += width
            place += 1


@kernel
def _fill_places(text: _Text, free: Int64s) -> None:
    """Groups the places by their symbol. `free[symbol - 1]` starts as the beginning of that symbol's group."""
    for place in range(len(text.cells)):
        symbol = text.cells[place] & _SYMBOL
        if symbol != _STOP:
            text.places[free[symbol - 1]] = place
            free[symbol - 1] += 1


@kernel
def _search(
    text: _Text, groups: _Groups, pending: int, followers: _Followers, found: _Found, min_weight: float, branching: bool
) -> tuple[int, int]:
    """Splits groups off the stack for a while, listing seeds in `found`. Returns its new height and their number."""
    count = steps = 0
    while pending and count < len(found.places) and steps < _STEPS_PER_CALL:
        pending -= 1
        begin, end = groups.begins[pending], groups.ends[pending]
        length, weight = groups.lengths[pending], groups.weights[pending]
        if weight < min_weight:
            continue
        steps += end - begin
        first_place, extends = text.places[begin], False
        if length < text.max_length:
            kinds = _count_followers(text, begin, end, length, followers)
            extends = kinds == 1 and followers.symbols[0] != _STOP
            pending = _split(text, groups, pending, followers, kinds, min_weight)
        if length > 1 and not (branching and extends):
            found.weights[count], found.places[count], found.lengths[count] = weight, first_place, length
            count += 1
    return pending, count


@inline
def _count_followers(text: _Text, begin: int, end: int, length: int, followers: _Followers) -> int:
    """Returns how many different symbols follow the group's text."""
    kinds = 0
    for index in range(begin, end):
        ahead = text.places[unsigned(min(index + _PREFETCH_DISTANCE, end - 1))]
        prefetch(text.cells, (ahead + length) * text.cells.itemsize)
        place = text.places[unsigned(index)]
        symbol = unsigned(text.cells[unsigned(place + length)] & _SYMBOL)
        if followers.sizes[symbol] == 0:
            followers.symbols[kinds] = symbol
            kinds += 1
        followers.sizes[symbol] += 1
        followers.weights[symbol] += text.counts[unsigned(text.cells[place] >> _HALF)]
    return kinds


@inline
def _split(text: _Text, groups: _Groups, pending: int, followers: _Followers, kinds: int, min_weight: float) -> int:
    """Sorts the group at `pending` by its next symbol, stably, and stacks in its place the parts that weigh enough."""
    begin, end, length, start = groups.begins[pending], groups.ends[pending], groups.lengths[pending], 0
    for symbol in followers.symbols[:kinds]:
        size = followers.sizes[symbol]
        if symbol != _STOP and followers.weights[symbol] >= min_weight:
            groups.begins[pending], groups.ends[pending] = begin + start, begin + start + size
            groups.lengths[pending], groups.weights[pending] = length + 1, followers.weights[symbol]
            pending += 1
        followers.sizes[symbol] = start
        start += size
    if kinds > 1:
        for index in range(begin, end):
            place = text.places[unsigned(index)]
            following = unsigned(text.cells[unsigned(place + length)] & _SYMBOL)
            followers.spare[unsigned(followers.sizes[following])] = place
            followers.sizes[following] += 1
        for index in range(end - begin):
            text.places[unsigned(begin + index)] = followers.spare[index]
    for symbol in followers.symbols[:kinds]:
        followers.sizes[symbol], followers.weights[symbol] = 0, 0.0
    return pending
