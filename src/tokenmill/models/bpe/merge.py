"""The merge loop of BPE training. A merge costs its occurrences, whatever the length of the words.

All words lie in one array of cells, with a gap between each two. A token covers a range of cells, and the first and
the last hold its id. Each pair of tokens owns a slice of an arena that lists, in order, where it has occurred.

Nothing is updated when an occurrence is destroyed. A pair gets all its occurrences at once, when the younger of its
tokens is made, and can only lose them afterwards. So its queued count is an upper bound, and it is enough to recount
the pair at the head of the queue: if it still leads, it is the true winner.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jit.intrinsics import copy_bytes, load64, prefetch, unsigned, wrapping_add, wrapping_multiply
from tokenmill.jit.kernels import inline, kernel, subroutine
from tokenmill.models.algorithms import Recipe
from tokenmill.models.bpe.queue import ENTRY, PAIR, SLICE, push, remove_head, replace_head
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.spec.steps import BYTE_CHARACTERS
from tokenmill.text.bits import new_bits, set_bit
from tokenmill.types import Array, Bits, Ids, Int32s, Int64s

GAP = -1
UNLIMITED = 1 << 62

HALF = 32  # A pair is `left << HALF | right`, and a slice of the arena `start << HALF | size`.
LOW_HALF = (1 << HALF) - 1
TOKENS, QUEUED, _ARENA_USED, _NEXT_SYMBOL, EXHAUSTED, _COUNTERS = range(6)
_WEIGHT_BLOCK_BITS = 6
_LOADED_BITS = 57
_PREFETCH_DISTANCE = 24
VISITS_PER_CALL = 1 << 23
_HASH_BASE = 0x2545F4914F6CDD1D

_OTHER, _COLON, _SPACE, _BREAK = range(4)  # What a token starts or ends with, as far as the limits on superwords care.
_KINDS = {":": _COLON, BYTE_CHARACTERS[ord(" ")]: _SPACE} | {BYTE_CHARACTERS[byte]: _BREAK for byte in b"\t\n\v\f\r"}
_AS_SPACES = {ord(character): " " for character, kind in _KINDS.items() if kind >= _SPACE}


class SymbolText(NamedTuple):
    """A token as the merge loop sees it: `text` as it starts a word, and `tail` as it is joined to another."""

    text: str
    tail: str
    length: int


class Cells(NamedTuple):
    """Words as numbers of symbols, with a GAP before, between and after them."""

    symbols: Int32s
    word_ends: Int64s
    counts: Int64s  # Of each word, in rising order within each language.


class CellLayout(NamedTuple):
    cells: Int32s
    inner: Bits  # The cells that start no token. Unlike the cells, these bits fit in the processor's cache.
    # Words are ordered by count, so that equal counts form a few long bands.
    band_ends: Int64s
    band_weights: Int64s
    block_bands: Int32s  # The band of the first cell of each block.


class TokenTable(NamedTuple):
    spans: Int32s  # In cells.
    lengths: Int64s  # In characters.
    lefts: Int32s
    rights: Int32s
    # Polynomial hashes of the tokens' texts, to tell a forbidden one before it is merged.
    text_hashes: Int64s
    tail_hashes: Int64s
    tail_scales: Int64s
    # Only under a limit of `max_words`: the words in each token, and the kinds of its first and last characters.
    words: Int32s
    firsts: Int32s
    lasts: Int32s
    forbidden: Int64s  # Sorted.
    max_words: int
    max_length: int
    min_count: int


_BY_TOKEN = TokenTable._fields[: TokenTable._fields.index("forbidden")]


class Pairs(NamedTuple):
    counters: Int64s
    queue: Int64s
    arena: Ids


class Scratch(NamedTuple):
    """By occurrence: where a new pair starts and its other token. By token: a tally of those."""

    left_places: Ids
    left_tokens: Int32s
    right_places: Ids
    right_tokens: Int32s
    weights: Int64s
    sizes: Int64s
    seen: Int32s


class Merger:
    """Yields the merges in order. The n-th makes the token numbered `len(symbols) + n`."""

    def __init__(self, words: Cells, symbols: list[SymbolText], recipe: Recipe) -> None:
        cells, word_ends, counts = words
        band_lasts = np.flatnonzero(np.diff(counts, append=-1))
        band_ends = np.append(word_ends[band_lasts], len(cells))
        block_bands = np.searchsorted(band_ends, np.arange(0, len(cells), 1 << _WEIGHT_BLOCK_BITS), side="right")
        band_weights = np.append(counts[band_lasts], 0)
        self._words = CellLayout(cells, new_bits(len(cells)), band_ends, band_weights, block_bands.astype(np.int32))
        texts = [symbol.text for symbol in symbols] if recipe.words_per_token else []
        self._tokens = TokenTable(
            np.ones(len(symbols), np.int32),
            np.array([symbol.length for symbol in symbols], np.int64),
            np.zeros(len(symbols), np.int32),
            np.zeros(len(symbols), np.int32),
            _hash_texts(symbol.text for symbol in symbols),
            _hash_texts(symbol.tail for symbol in symbols),
            _wrap_to_int64(pow(_HASH_BASE, len(symbol.tail), 1 << 64) for symbol in symbols),
            np.array([len(text.translate(_AS_SPACES).split()) for text in texts], np.int32),
            np.array([_KINDS.get(text[:1], _OTHER) for text in texts], np.int32),
            np.array([_KINDS.get(text[-1:], _OTHER) for text in texts], np.int32),
            np.sort(_hash_texts([*BYTE_TOKENS, *recipe.reserved])),
            recipe.words_per_token or UNLIMITED,
            min(recipe.max_token_length or UNLIMITED, UNLIMITED),
            min(max(recipe.min_frequency, 1), UNLIMITED),
        )
        counters = np.zeros(_COUNTERS, np.int64)
        counters[TOKENS], counters[_ARENA_USED] = len(symbols), len(cells)
        # A merged occurrence adds one place to the arena and uses up a cell. Pages are paid for only when touched.
        self._pairs = Pairs(counters, np.empty(0, np.int64), np.empty(2 * len(cells), np.uint32))
        self._symbols = len(symbols)

    def merges(self, wanted: int, phase: progress.Phase) -> Iterator[tuple[int, int]]:
        """Up to `wanted` more merges: fewer if the pairs run out."""
        counters = self._pairs.counters
        target = int(counters[TOKENS]) + wanted
        grown: dict[str, Any] = {name: _resize(getattr(self._tokens, name), target) for name in _BY_TOKEN}
        self._tokens = self._tokens._replace(**grown)
        places = np.empty((2, len(self._words.cells)), np.uint32)
        others = np.empty((2, len(self._words.cells)), np.int32)
        weights, sizes = np.zeros((2, target), np.int64)
        scratch = Scratch(places[0], others[0], places[1], others[1], weights, sizes, np.empty(target, np.int32))
        if counters[_NEXT_SYMBOL] < self._symbols:
            self._queue_first_pairs(scratch)
        while (made := int(counters[TOKENS])) < target and not counters[EXHAUSTED]:
            self._ensure_capacity(target)
            self._step(scratch, target)
            new = slice(made, counters[TOKENS])
            phase.advance(int(counters[TOKENS]) - made)
            yield from zip(self._tokens.lefts[new].tolist(), self._tokens.rights[new].tolist(), strict=True)

    def _step(self, scratch: Scratch, target: int) -> None:
        _merge_some(self._words, self._tokens, self._pairs, scratch, target)

    def _queue_first_pairs(self, scratch: Scratch) -> None:
        ends = np.zeros(self._symbols + 1, np.int64)
        _group_by_symbol(self._words.cells, ends, self._pairs.arena)
        while self._pairs.counters[_NEXT_SYMBOL] < self._symbols:
            self._ensure_capacity(self._symbols)
            _queue_symbols(self._words, self._tokens, self._pairs, scratch, ends)

    def _ensure_capacity(self, tokens: int) -> None:
        """One step queues at most two pairs for each token."""
        needed = (int(self._pairs.counters[QUEUED]) + 2 * tokens + 1) * ENTRY
        if needed > len(self._pairs.queue):
            queue = self._pairs.queue[: self._pairs.counters[QUEUED] * ENTRY]
            self._pairs = self._pairs._replace(queue=_resize(queue, max(2 * needed, len(self._words.cells) // 2)))


def check_size(cells: int, recipe: Recipe) -> None:
    if cells > recipe.max_cells:
        raise TokenmillError(
            f"the distinct words hold {cells:,} characters, and BPE can take {recipe.max_cells:,}; "
            "give a smaller --max-words, or use --split auto"
        )


def _resize(array: Array, size: int) -> Array:
    grown = np.empty(size, array.dtype)
    kept = min(len(array), size)
    grown[:kept] = array[:kept]
    return grown


def _wrap_to_int64(numbers: Iterable[int]) -> Int64s:
    return np.fromiter(numbers, np.uint64).view(np.int64)


def _hash_texts(texts: Iterable[str]) -> Int64s:
    def hash_of(text: str) -> int:
        state = 0
        for character in text:
            state = (state * _HASH_BASE + ord(character) + 1) % (1 << 64)
        return state

    return _wrap_to_int64(map(hash_of, texts))


@kernel
def _group_by_symbol(cells: Int32s, ends: Int64s, arena: Ids) -> None:
    """Lists in `arena` the places where a pair starts, by their symbol: a counting sort.

    The arena's second half gets the symbol after each, which saves coming back to the cells in another order.
    `ends[symbol]` finishes as the end of that symbol's places. `a | b >= 0` says that neither cell is a GAP.
    """
    for place in range(len(cells) - 1):
        if cells[place] | cells[place + 1] >= 0:
            ends[unsigned(cells[place] + 1)] += 1
    for symbol in range(1, len(ends)):
        ends[symbol] += ends[symbol - 1]
    for place in range(len(cells) - 1):
        if cells[place] | cells[place + 1] >= 0:
            index = ends[unsigned(cells[place])]
            arena[unsigned(index)], arena[unsigned(len(cells) + index)] = place, cells[place + 1]
            ends[unsigned(cells[place])] = index + 1


@kernel
def _queue_symbols(words: CellLayout, tokens: TokenTable, pairs: Pairs, scratch: Scratch, ends: Int64s) -> None:
    """Queues the pairs of one symbol after another, until the queue must grow or a signal should be heard."""
    visits = 0
    while pairs.counters[_NEXT_SYMBOL] < len(ends) - 1 and has_capacity(pairs) and visits < VISITS_PER_CALL:
        symbol = pairs.counters[_NEXT_SYMBOL]
        start = ends[symbol - 1] if symbol else 0
        count = ends[symbol] - start
        copy_bytes(scratch.right_places, 0, pairs.arena, 4 * start, 4 * count)
        copy_bytes(scratch.right_tokens, 0, pairs.arena, 4 * (len(words.cells) + start), 4 * count)
        _queue_pairs(words, tokens, pairs, scratch, symbol, count > 0, count, start)
        pairs.counters[_NEXT_SYMBOL] += 1
        visits += count


@kernel
def _merge_some(words: CellLayout, tokens: TokenTable, pairs: Pairs, scratch: Scratch, target: int) -> None:
    """Merges until there are `target` tokens, the queue must grow, or progress is due. `counters` has the state."""
    counters, queue, visits = pairs.counters, pairs.queue, 0
    while counters[TOKENS] < target and has_capacity(pairs) and visits < VISITS_PER_CALL:
        if not counters[QUEUED]:
            counters[EXHAUSTED] = True
            return
        pair, start, size = queue[PAIR], queue[SLICE] >> HALF & LOW_HALF, queue[SLICE] & LOW_HALF
        left, right = pair >> HALF, pair & LOW_HALF
        visits += size
        count, size = recount(words, tokens, pairs.arena, scratch.left_places, pair, start, size)
        if count >= tokens.min_count:
            replace_head(queue, counters[QUEUED], count, pair, start << HALF | size)
            if queue[PAIR] != pair:
                continue
        remove_head(queue, counters[QUEUED])
        counters[QUEUED] -= 1
        if count >= tokens.min_count and define_token(tokens, counters[TOKENS], left, right):
            merge_pair(words, tokens, pairs, scratch, counters[TOKENS], start, size)
            counters[TOKENS] += 1


@inline
def has_capacity(pairs: Pairs) -> bool:
    return bool((pairs.counters[QUEUED] + 2 * pairs.counters[TOKENS] + 1) * ENTRY <= len(pairs.queue))


@inline
def get_weight(words: CellLayout, place: int) -> int:
    band = words.block_bands[unsigned(place >> _WEIGHT_BLOCK_BITS)]
    while place >= words.band_ends[unsigned(band)]:
        band += 1
    weight: int = words.band_weights[unsigned(band)]
    return weight


@inline
def _load_bits(words: CellLayout, place: int) -> int:
    """The bits of `inner` from `place` on: _LOADED_BITS at least."""
    return load64(words.inner, place >> 3) >> (place & 7)


@inline
def recount(
    words: CellLayout, tokens: TokenTable, arena: Ids, spare: Ids, pair: int, start: int, size: int
) -> tuple[int, int]:
    """Drops the dead occurrences from a slice. Returns the weight and the number of the others.

    A merge only ever removes a boundary between tokens. So an occurrence lives while its three boundaries are there.
    """
    middle = tokens.spans[pair >> HALF] + 0
    end, count, kept = middle + tokens.spans[pair & LOW_HALF], 0, 0
    boundaries = 1 | 1 << min(middle, _LOADED_BITS) | 1 << min(end, _LOADED_BITS)
    for index in range(size):
        prefetch(words.inner, arena[unsigned(start + min(index + _PREFETCH_DISTANCE, size - 1))] >> 3)
        place = arena[unsigned(start + index)] + 0
        if end < _LOADED_BITS:
            alive = _load_bits(words, place) & boundaries == 0
        else:
            inside = _load_bits(words, place) | _load_bits(words, place + middle) | _load_bits(words, place + end)
            alive = inside & 1 == 0
        spare[unsigned(kept)] = place
        kept += alive
    for index in range(kept):
        arena[unsigned(start + index)] = spare[index]
        count += get_weight(words, spare[index] + 0)
    return count, kept


@subroutine
def define_token(tokens: TokenTable, token: int, left: int, right: int) -> bool:
    """Records the token that joins `left` and `right`. Returns whether it may be learned.

    In base 10, the hash of `12` + `345` is 12 * 1000 + 345: the left hash times the right scale, plus the right hash.
    """
    tokens.lefts[token], tokens.rights[token] = left, right
    tokens.spans[token] = tokens.spans[left] + tokens.spans[right]
    tokens.lengths[token] = tokens.lengths[left] + tokens.lengths[right]
    scale, tail = tokens.tail_scales[right], tokens.tail_hashes[right]
    text = tokens.text_hashes[token] = wrapping_add(wrapping_multiply(tokens.text_hashes[left], scale), tail)
    tokens.tail_hashes[token] = wrapping_add(wrapping_multiply(tokens.tail_hashes[left], scale), tail)
    tokens.tail_scales[token] = wrapping_multiply(tokens.tail_scales[left], scale)
    if tokens.max_words != UNLIMITED and not _define_superword(tokens, token, left, right):
        return False
    low, high = 0, len(tokens.forbidden)
    while low < high:
        middle = (low + high) >> 1
        if tokens.forbidden[middle] == text:
            return False
        low, high = (middle + 1, high) if tokens.forbidden[middle] < text else (low, middle)
    return True


@inline
def _define_superword(tokens: TokenTable, token: int, left: int, right: int) -> bool:
    """Counts a token's words. It may not go on past `: `, since many a prompt ends with the colon."""
    last, first = tokens.lasts[left], tokens.firsts[right]
    tokens.firsts[token], tokens.lasts[token] = tokens.firsts[left], tokens.lasts[right]
    tokens.words[token] = tokens.words[left] + tokens.words[right] - (last < _SPACE and first < _SPACE)
    return bool(tokens.words[token] <= tokens.max_words and not (last == _COLON and first == _SPACE))


@inline
def merge_pair(
    words: CellLayout, tokens: TokenTable, pairs: Pairs, scratch: Scratch, token: int, start: int, size: int
) -> None:
    cells, left, span = words.cells, tokens.lefts[token], tokens.spans[token]
    lefts = rights = 0
    for index in range(min(size, _PREFETCH_DISTANCE)):
        prefetch(cells, pairs.arena[unsigned(start + index)] * 4)
    for index in range(size):
        prefetch(cells, pairs.arena[unsigned(start + min(index + _PREFETCH_DISTANCE, size - 1))] * 4)
        place = pairs.arena[unsigned(start + index)] + 0
        if cells[unsigned(place)] != left:  # The occurrence before overlapped this one, as in `aaa`.
            continue
        cells[unsigned(place + tokens.spans[left])] = GAP
        set_bit(words.inner, place + tokens.spans[left])
        cells[unsigned(place)] = cells[unsigned(place + span - 1)] = token
        earlier, later = cells[unsigned(place - 1)], cells[unsigned(place + span)]
        scratch.left_places[unsigned(lefts)] = place - tokens.spans[unsigned(max(earlier, 0))]
        scratch.left_tokens[unsigned(lefts)] = earlier
        lefts += earlier != GAP
        scratch.right_places[unsigned(rights)], scratch.right_tokens[unsigned(rights)] = place, later
        rights += later != GAP
    # The merged pair's slice is free now, and large enough for one side.
    for token_is_left, count, at in ((False, lefts, start), (True, rights, pairs.counters[_ARENA_USED])):
        end = _queue_pairs(words, tokens, pairs, scratch, token, token_is_left, count, at)
    pairs.counters[_ARENA_USED] = end


@subroutine
def _queue_pairs(
    words: CellLayout,
    tokens: TokenTable,
    pairs: Pairs,
    scratch: Scratch,
    token: int,
    is_left: bool,
    count: int,
    at: int,
) -> int:
    """Sorts `count` new pairs of `token` by their other token into the arena from `at`. Returns where they end."""
    places = scratch.right_places if is_left else scratch.left_places
    others = scratch.right_tokens if is_left else scratch.left_tokens
    weights, sizes, distinct = scratch.weights, scratch.sizes, 0
    for index in range(count):
        other = unsigned(others[index])
        scratch.seen[unsigned(distinct)] = other
        distinct += sizes[other] == 0
        sizes[other] += 1
        weights[other] += get_weight(words, places[index] + 0)
    for index in range(distinct):
        partner = scratch.seen[index]
        size, sizes[partner] = sizes[partner], at
        fits = tokens.lengths[token] + tokens.lengths[partner] <= tokens.max_length
        if fits and weights[partner] >= tokens.min_count:
            pair = token << HALF | partner if is_left else partner << HALF | token
            push(pairs.queue, pairs.counters[QUEUED], weights[partner], pair, at << HALF | size)
            pairs.counters[QUEUED] += 1
        at += size
    for index in range(count):
        other = unsigned(others[index])
        pairs.arena[unsigned(sizes[other])] = places[index]
        sizes[other] += 1
    for index in range(distinct):
        weights[scratch.seen[index]] = sizes[scratch.seen[index]] = 0
    return at
