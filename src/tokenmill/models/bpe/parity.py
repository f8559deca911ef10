"""Parity-aware BPE: each merge is the best one for the language that is compressed least so far.

The languages lie one after another in the cells of `merge.py`. So within a pair's slice of the arena, which is in
order, each language has a range of its own. Each has a queue too, and one more queue holds the counts over all
languages, for the ordinary merges at the start. The plain queue only passes new pairs on to these.

Of equally frequent pairs the one whose text sorts last wins, as in `tokenizers.trainers.ParityBpeTrainer`.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.kernels import inline, kernel, subroutine
from tokenmill.models.algorithms import Parity, Recipe
from tokenmill.models.bpe.merge import (
    EXHAUSTED,
    GAP,
    HALF,
    LOW_HALF,
    QUEUED,
    TOKENS,
    VISITS_PER_CALL,
    CellLayout,
    Cells,
    Merger,
    Pairs,
    Scratch,
    SymbolText,
    TokenTable,
    define_token,
    get_weight,
    has_capacity,
    merge_pair,
    recount,
)
from tokenmill.models.bpe.queue import COUNT, ENTRY, PAIR, SLICE
from tokenmill.text.strings import offsets_of
from tokenmill.types import Floats, Int32s, Int64s

_NONE = -1
_MORE_ENTRIES = 256  # When the heaps grow, each gets room for so many more, and a quarter of its size.


class _Languages(NamedTuple):
    bounds: Int64s  # Language `i` has the cells `bounds[i]` to `bounds[i + 1]`.
    ratios: Floats
    first_lengths: Int64s  # Of all its text, in tokens.
    lengths: Int64s
    parity_from: int  # The first token that is not made by an ordinary merge.


class _Queues(NamedTuple):
    """Binary heaps, one after another. Heap `i` has room for the entries `starts[i]` to `starts[i + 1]`."""

    entries: Int64s
    sizes: Int64s
    starts: Int64s
    # To break ties: a token's text is its span of `symbols`, from its origin.
    symbols: Int32s
    origins: Int64s
    spans: Int32s


class ParityMerger(Merger):
    def __init__(self, words: Cells, symbols: list[SymbolText], recipe: Recipe, parity: Parity) -> None:
        super().__init__(words, symbols, recipe)
        firsts = np.cumsum([0, *parity.words])
        starts = np.append(0, words.word_ends)  # The GAP before each word.
        filled = np.cumsum(words.symbols != GAP, dtype=np.int32)[starts]
        lengths = np.diff(np.append(0, np.cumsum(np.diff(filled) * words.counts))[firsts])
        ratios = np.array(parity.ratios, np.float64)
        self._languages = _Languages(starts[firsts], ratios, lengths, lengths.copy(), len(symbols) + parity.after)
        all_symbols = np.concatenate([words.symbols, np.arange(len(symbols), dtype=np.int32)])
        origins, sizes = len(words.symbols) + np.arange(len(symbols)), np.zeros(len(ratios) + 1, np.int64)
        self._queues = _Queues(
            np.empty(0, np.int64), sizes, np.zeros(len(sizes) + 1, np.int64), all_symbols, origins, self._tokens.spans
        )

    def _step(self, scratch: Scratch, target: int) -> None:
        queues = self._queues._replace(spans=self._tokens.spans)
        if len(queues.origins) < target:
            queues = queues._replace(origins=np.resize(queues.origins, target))
        if (queues.sizes == np.diff(queues.starts)).any():
            queues = _grow(queues)
        self._queues = queues
        _merge_some(self._words, self._tokens, self._pairs, scratch, self._languages, queues, target)


def _grow(queues: _Queues) -> _Queues:
    """Grows the array where it lies, and moves the heaps up in it, so that no entry is held twice."""
    capacities = np.maximum(np.diff(queues.starts), queues.sizes + queues.sizes // 4 + _MORE_ENTRIES)
    starts, entries = offsets_of(capacities), queues.entries
    entries.resize(starts[-1] * ENTRY, refcheck=False)
    for heap in reversed(range(len(capacities))):
        old, new, size = queues.starts[heap] * ENTRY, starts[heap] * ENTRY, queues.sizes[heap] * ENTRY
        entries[new : new + size] = entries[old : old + size]
    return queues._replace(starts=starts)


@kernel
def _merge_some(
    words: CellLayout,
    tokens: TokenTable,
    pairs: Pairs,
    scratch: Scratch,
    languages: _Languages,
    queues: _Queues,
    target: int,
) -> None:
    """Merges until there are `target` tokens, a queue must grow, or progress is due."""
    counters, visits = pairs.counters, 0
    while counters[TOKENS] < target and has_capacity(pairs) and visits < VISITS_PER_CALL:
        if counters[QUEUED] and not _distribute_pairs(words, tokens, pairs, languages, queues):
            return
        heap = _choose_heap(languages, queues, counters[TOKENS])
        if heap == _NONE:
            counters[EXHAUSTED] = True
            return
        head = queues.starts[heap] * ENTRY
        queued, pair, places = queues.entries[head + COUNT], queues.entries[head + PAIR], queues.entries[head + SLICE]
        left, right, start, size = pair >> HALF, pair & LOW_HALF, places >> HALF & LOW_HALF, places & LOW_HALF
        count = _count_in(words, tokens, pairs, languages, heap, pair, start, start + size)
        visits += size
        if tokens.min_count <= count < queued:
            _sift_down(queues, heap, count, pair, places)
            continue
        queues.sizes[heap] -= 1
        last = head + queues.sizes[heap] * ENTRY
        _sift_down(
            queues, heap, queues.entries[last + COUNT], queues.entries[last + PAIR], queues.entries[last + SLICE]
        )
        if count == queued and define_token(tokens, counters[TOKENS], left, right):
            _, size = recount(words, tokens, pairs.arena, scratch.left_places, pair, start, size)
            queues.origins[counters[TOKENS]] = pairs.arena[start]
            _subtract_savings(words, pairs, languages, tokens.spans[counters[TOKENS]], start, size)
            merge_pair(words, tokens, pairs, scratch, counters[TOKENS], start, size)
            counters[TOKENS] += 1


@subroutine
def _choose_heap(languages: _Languages, queues: _Queues, token: int) -> int:
    """The queue that gives the next merge. A language that has run out of pairs leaves its turns to the others."""
    if token < languages.parity_from and queues.sizes[len(languages.ratios)]:
        return len(languages.ratios)
    chosen, lowest = _NONE, 0.0
    for language in range(len(languages.ratios)):
        if queues.sizes[language]:
            rate = languages.first_lengths[language] / languages.lengths[language] / languages.ratios[language]
            if chosen == _NONE or rate < lowest:
                chosen, lowest = language, rate
    return chosen


@subroutine
def _distribute_pairs(
    words: CellLayout, tokens: TokenTable, pairs: Pairs, languages: _Languages, queues: _Queues
) -> bool:
    """Moves the new pairs to the queues of the languages that have them. Returns False if one must grow first."""
    is_full = False
    while pairs.counters[QUEUED] and not is_full:
        pairs.counters[QUEUED] -= 1
        entry = pairs.counters[QUEUED] * ENTRY
        pair, places = pairs.queue[entry + PAIR], pairs.queue[entry + SLICE]
        if pairs.counters[TOKENS] < languages.parity_from:
            is_full |= _push(queues, len(languages.ratios), pairs.queue[entry + COUNT], pair, places)
        index, language = places >> HALF & LOW_HALF, 0
        stop = index + (places & LOW_HALF)
        while index < stop:
            count = 0
            while index < stop and pairs.arena[index] < languages.bounds[language + 1]:
                count += get_weight(words, pairs.arena[index] + 0)
                index += 1
            if count >= tokens.min_count:
                is_full |= _push(queues, language, count, pair, places)
            language += 1
    return not is_full


@subroutine
def _count_in(
    words: CellLayout,
    tokens: TokenTable,
    pairs: Pairs,
    languages: _Languages,
    heap: int,
    pair: int,
    start: int,
    stop: int,
) -> int:
    """How often a pair still occurs in a queue's text.

    If another language has had it merged, its slice holds the places of other pairs by now. The count is rightly 0.
    """
    left, right, end, count = pair >> HALF, pair & LOW_HALF, len(words.cells), 0
    if heap < len(languages.ratios):
        end, high = languages.bounds[heap + 1], stop
        while start < high:
            middle = (start + high) >> 1
            start, high = (middle + 1, high) if pairs.arena[middle] < languages.bounds[heap] else (start, middle)
    for index in range(start, stop):
        place = pairs.arena[index] + 0
        if place >= end:
            break
        if words.cells[place] == left and words.cells[place + tokens.spans[left]] == right:
            count += get_weight(words, place)
    return count


@subroutine
def _subtract_savings(words: CellLayout, pairs: Pairs, languages: _Languages, span: int, start: int, size: int) -> None:
    """Takes from each language's length the tokens that a merge will save. `aaa` has two pairs, and saves one."""
    language = free = 0
    for index in range(start, start + size):
        place = pairs.arena[index] + 0
        while place >= languages.bounds[language + 1]:
            language += 1
        if place >= free:
            languages.lengths[language] -= get_weight(words, place)
            free = place + span


@subroutine
def _sorts_later(queues: _Queues, pair: int, other: int) -> bool:
    """Compares the left tokens, or else the right ones. Symbols are numbered in the order of their code points."""
    shift = HALF if pair >> HALF != other >> HALF else 0
    token, rival = pair >> shift & LOW_HALF, other >> shift & LOW_HALF
    for step in range(min(queues.spans[token], queues.spans[rival])):
        symbol, rivals = queues.symbols[queues.origins[token] + step], queues.symbols[queues.origins[rival] + step]
        if symbol != rivals:
            return bool(symbol > rivals)
    return bool(queues.spans[token] > queues.spans[rival])


@inline
def _outranks(queues: _Queues, at: int, count: int, pair: int) -> bool:
    if queues.entries[at + COUNT] != count:
        return bool(queues.entries[at + COUNT] > count)
    return _sorts_later(queues, queues.entries[at + PAIR], pair)


@inline
def _put(entries: Int64s, at: int, count: int, pair: int, places: int) -> None:
    entries[at + COUNT], entries[at + PAIR], entries[at + SLICE] = count, pair, places


@subroutine
def _push(queues: _Queues, heap: int, count: int, pair: int, places: int) -> bool:
    """Adds an entry to a queue, and returns whether that has filled it."""
    entries, first, node = queues.entries, queues.starts[heap], queues.sizes[heap]
    while node:
        parent = (first + (node - 1) // 2) * ENTRY
        if _outranks(queues, parent, count, pair):
            break
        _put(entries, (first + node) * ENTRY, entries[parent + COUNT], entries[parent + PAIR], entries[parent + SLICE])
        node = (node - 1) // 2
    _put(entries, (first + node) * ENTRY, count, pair, places)
    queues.sizes[heap] += 1
    return bool(first + queues.sizes[heap] == queues.starts[heap + 1])


@subroutine
def _sift_down(queues: _Queues, heap: int, count: int, pair: int, places: int) -> None:
    """Replaces the head of a queue, and moves the new entry down to its place."""
    entries, first, size, node = queues.entries, queues.starts[heap], queues.sizes[heap], 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        at = (first + child) * ENTRY
        if child + 1 < size and _outranks(queues, at + ENTRY, entries[at + COUNT], entries[at + PAIR]):
            child, at = child + 1, at + ENTRY
        if not _outranks(queues, at, count, pair):
            break
        _put(entries, (first + node) * ENTRY, entries[at + COUNT], entries[at + PAIR], entries[at + SLICE])
        node = child
    _put(entries, (first + node) * ENTRY, count, pair, places)
