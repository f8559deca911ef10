"""The candidates that training starts from: the most frequent substrings, by true counts.

The places in the text are split by their first character, then by their second, and so on. Each group on the way is
one substring. A group too light to be among the best is dropped at once, since its parts are lighter still.
"""

import threading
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

_PREFETCH_DISTANCE = 24
_STEPS_PER_CALL = 1 << 23
_PLACE_BITS = 32
_PLACE = (1 << _PLACE_BITS) - 1
_SEPARATOR = 0xD800  # A surrogate, which no text has.
_SLACK = 1.25  # Seeds are trimmed when there are this many times too many.
_INDEX_TASKS = 16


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
    seeds: Int64s  # `length << _PLACE_BITS | place`.


class _TopSeeds:
    """The heaviest seeds so far. Their order is total, so the outcome does not depend on when each arrives."""

    def __init__(self, limit: int, min_weight: float) -> None:
        self.min_weight = min_weight
        self._limit = limit
        self._parts = [(np.empty(0), np.empty(0, np.int64))]
        self._size = 0
        self._lock = threading.Lock()

    def add(self, found: _Found, count: int) -> None:
        with self._lock:
            self._parts.append((found.weights[:count].copy(), found.seeds[:count].copy()))
            self._size += count
            if self._size > _SLACK * self._limit:
                self.trim()

    def trim(self) -> _Found:
        """Keeps the heaviest; of equals the shortest, and then the earliest."""
        weights, seeds = map(np.concatenate, zip(*self._parts, strict=True))
        if len(seeds) > self._limit:
            kept = find_highest(weights, seeds, self._limit)
            weights, seeds = weights[kept], seeds[kept]
            self.min_weight = float(weights.min())
        self._parts, self._size = [(weights, seeds)], len(seeds)
        return _Found(weights, seeds)


def find_highest(values: Floats, ranks: Array, count: int) -> Int64s:
    """The indices of the `count` highest values, in no order. Of equals the lowest rank wins, and then the first."""
    if not 0 < count < len(values):
        return np.arange(min(count, len(values)))
    least = np.partition(values, -count)[-count]
    higher, tied = np.flatnonzero(values > least), np.flatnonzero(values == least)
    return np.concatenate([higher, tied[np.argsort(ranks[tied], kind="stable")[: count - len(higher)]]])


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
    text, bounds = _build_index(sequences, letters, max_length, threads)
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
        groups.weights[:pending] = np.inf
        sizes, kinds = np.zeros((2, symbols + 1), np.int64)
        followers = _Followers(sizes, np.zeros(symbols), kinds, np.empty(size, np.uint32))
        found = _Found(np.empty(task_size // 2), np.empty(task_size // 2, np.int64))
        while pending:
            pending, count = _search(text, groups, pending, followers, found, best.min_weight, branching)
            best.add(found, count)
        phase.advance(size)

    with progress.phase("finding candidate pieces", int(bounds[-1]), "characters") as phase:
        list(ordered_map(search, divide_work(bounds, task_size), threads))
    weights, seeds = best.trim()
    # Positive floats rank as their bits do. In digits of 16 bits, NumPy sorts by radix.
    keys = (seeds, ~weights.view(np.int64))
    order = np.lexsort([(key >> shift).astype(np.uint16) for key in keys for shift in range(0, 64, 16)])
    return dict(zip(_decode_seeds(text.cells, letters, seeds[order]), weights[order].tolist(), strict=True))


def _build_index(sequences: Sequences, letters: Int64s, max_length: int, threads: int) -> tuple[_Text, Int64s]:
    """Also returns where each letter's places begin."""
    size = int(sequences.starts[-1]) + len(sequences.counts) + 1
    if size >> _PLACE_BITS:
        raise TokenmillError(f"Unigram cannot train on {size:,} characters of distinct words; lower --max-words")
    counts = sequences.counts.astype(np.float64)
    distinct = np.unique(counts)
    if len(distinct) > _SYMBOL:
        fractions, exponents = np.frexp(distinct)
        distinct = np.unique(np.ldexp(np.floor(np.ldexp(fractions, _COUNT_BITS)), exponents - _COUNT_BITS))
    symbols = np.full(CODE_POINTS, _STOP, np.int32)
    symbols[letters] = np.arange(1, len(letters) + 1)
    text = _Text(np.zeros(size, np.uint32), distinct, np.empty(size, np.uint32), max_length)
    tasks = list(divide_work(sequences.starts, size // _INDEX_TASKS + 1))
    sizes = np.zeros((len(tasks), len(letters) + 1), np.int64)

    def fill_cells(task: int) -> None:
        first, last = tasks[task]
        ranks = np.searchsorted(distinct, counts[first:last], "right") - 1
        _fill_cells(text, sequences, first, ranks, symbols, sizes[task])

    def fill_places(task: int) -> None:
        begin, end = (int(sequences.starts[sequence]) + sequence for sequence in tasks[task])
        _fill_places(text, begin, end, bounds[:-1] + sizes[:task, 1:].sum(axis=0))

    list(ordered_map(fill_cells, range(len(tasks)), threads))
    bounds = offsets_of(sizes[:, 1:].sum(axis=0))
    list(ordered_map(fill_places, range(len(tasks)), threads))
    return text, bounds


def _decode_seeds(cells: Ids, letters: Int64s, seeds: Int64s) -> list[str]:
    codes = np.empty((seeds >> _PLACE_BITS).sum() + len(seeds), np.uint32)
    _spell_seeds(cells, letters, seeds, codes)
    return codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass").split(chr(_SEPARATOR))[1:]


@kernel
def _spell_seeds(cells: Ids, letters: Int64s, seeds: Int64s, codes: Ids) -> None:
    """Fills `codes` with a _SEPARATOR and the code points of each seed."""
    size = 0
    for index in range(len(seeds)):
        prefetch(cells, cells.itemsize * (seeds[min(index + _PREFETCH_DISTANCE, len(seeds) - 1)] & _PLACE))
        place, length = seeds[index] & _PLACE, seeds[index] >> _PLACE_BITS
        codes[size] = _SEPARATOR
        for step in range(length):
            codes[size + 1 + step] = letters[(cells[place + step] & _SYMBOL) - 1]
        size += 1 + length


@kernel
def _fill_cells(text: _Text, sequences: Sequences, first: int, ranks: Int64s, symbols: Int32s, sizes: Int64s) -> None:
    """Writes a cell for each character of the sequences from `first`, and leaves a _STOP before each sequence.

    `ranks` has an item for each of them. `sizes` gets the number of cells by symbol.
    """
    place = sequences.starts[first] + first
    for sequence in range(first, first + len(ranks)):
        place += 1
        position, rank = sequences.offsets[sequence], ranks[sequence - first]
        while position < sequences.offsets[sequence + 1]:
            code, width = read_character(sequences.text, position)
            symbol = symbols[unsigned(code)]
            text.cells[unsigned(place)] = rank << _HALF | symbol
            sizes[unsigned(symbol)] += 1
            position += width
            place += 1


@kernel
def _fill_places(text: _Text, begin: int, end: int, free: Int64s) -> None:
    """Groups a range of places by their symbol. `free[symbol - 1]` is where the next one of that symbol goes."""
    for place in range(begin, end):
        symbol = text.cells[unsigned(place)] & _SYMBOL
        if symbol != _STOP:
            text.places[unsigned(free[unsigned(symbol - 1)])] = place
            free[unsigned(symbol - 1)] += 1


@kernel
def _search(
    text: _Text, groups: _Groups, pending: int, followers: _Followers, found: _Found, min_weight: float, branching: bool
) -> tuple[int, int]:
    """Splits groups off the stack for a while, listing seeds in `found`. Returns its new height and their number."""
    count = steps = 0
    while pending and count < len(found.seeds) and steps < _STEPS_PER_CALL:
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
            found.weights[count], found.seeds[count] = weight, length << _PLACE_BITS | first_place
            count += 1
    return pending, count


@inline
def _count_followers(text: _Text, begin: int, end: int, length: int, followers: _Followers) -> int:
    """Returns how many different symbols follow the group's text."""
    kinds = 0
    for index in range(begin, min(begin + _PREFETCH_DISTANCE, end)):
        prefetch(text.cells, (text.places[unsigned(index)] + length) * text.cells.itemsize)
    for index in range(begin, end):
        ahead = text.places[unsigned(min(index + _PREFETCH_DISTANCE, end - 1))]
        prefetch(text.cells, (ahead + length) * text.cells.itemsize)
        place = text.places[unsigned(index)]
        symbol = unsigned(text.cells[unsigned(place + length)] & _SYMBOL)
        followers.symbols[unsigned(kinds)] = symbol
        kinds += followers.sizes[symbol] == 0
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
