"""Every way to split the training text into pieces, in four bytes a character.

Each character names the longest piece that ends with it. The other pieces that end there are suffixes of that one, and
are reached by following `shorter`. So the text is matched once, and pruning only renumbers.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.execution.threads import ordered_map
from tokenmill.jit.intrinsics import load8, low_bits, prefetch, unsigned
from tokenmill.jit.kernels import kernel, uses
from tokenmill.models.trie import NONE, ROOT, advance, build_trie, get_last_piece
from tokenmill.models.unigram.expectation import EStep, Matches, Suffixes
from tokenmill.text.hashing import mix
from tokenmill.text.strings import (
    Strings,
    character_start,
    character_width,
    is_continuation,
    offsets_of,
    read_character,
)
from tokenmill.types import Array, Bytes, Floats, Int32s, Int64s

SEQUENCE_BYTES = 8192  # Bounds the scratch space of a thread, and lets threads share one giant word.
TASK_CHARACTERS = 1 << 16


_E_STEP_CHARACTERS = 2 * TASK_CHARACTERS
_FIXED_POINT_RANGE = 2.0**62
_HASHED_CHARACTERS, _NEXT_BITS = 3, 5
_PREFETCH_DISTANCE = 4


class Sequences(NamedTuple):
    """The text that training works on: counted words, with the very long ones cut up."""

    text: Bytes
    offsets: Int64s  # In bytes.
    starts: Int64s  # The same places, in characters.
    counts: Int64s


def cut_words(words: Strings, counts: Int64s) -> Sequences:
    """Shares the text of `words`. A cut costs only the few occurrences of pieces that would lie across it."""
    parts = -(-words.lengths // SEQUENCE_BYTES)
    offsets, starts = np.zeros((2, int(parts.sum()) + 1), np.int64)
    _cut(words.text, words.offsets, offsets, starts)
    return Sequences(words.text, offsets, starts, np.repeat(counts, parts))


def divide_work(starts: Int64s, size: int = TASK_CHARACTERS) -> Iterator[tuple[int, int]]:
    """Ranges of items with about equal work, where item `i` is `starts[i + 1] - starts[i]` characters of it."""
    firsts = np.searchsorted(starts, np.arange(0, starts[-1], size))
    return pairwise(sorted({*firsts.tolist(), len(starts) - 1}))


@kernel
def _cut(text: Bytes, word_offsets: Int64s, offsets: Int64s, starts: Int64s) -> None:
    """Writes where each sequence ends: to `offsets` in bytes, and to `starts` in characters."""
    sequence = characters = 0
    for word in range(len(word_offsets) - 1):
        end = word_offsets[word + 1]
        for begin in range(word_offsets[word], end, SEQUENCE_BYTES):
            stop = end if begin + SEQUENCE_BYTES >= end else character_start(text, begin + SEQUENCE_BYTES)
            for position in range(offsets[sequence], stop):
                characters += not is_continuation(load8(text, position))
            sequence += 1
            offsets[sequence], starts[sequence] = stop, characters


class Splits(NamedTuple):
    """The best splits of some texts: the total score of each, and its number of pieces."""

    scores: Floats
    sizes: Int64s


@uses(EStep)
class Lattice:
    """The pieces are distinct, and every character of the text and of the pieces is one of them."""

    def __init__(self, sequences: Sequences, pieces: list[str], threads: int) -> None:
        self._threads = threads
        lengths = np.fromiter(map(len, pieces), np.int32, len(pieces))
        joined = Strings.of(["".join(pieces)])  # Far quicker than encoding each.
        characters = np.append(np.flatnonzero(joined.text[: joined.size] & 0xC0 != 0x80), joined.size)
        symbol_texts = Strings(joined.text, characters[offsets_of(lengths)])
        trie = build_trie(symbol_texts)
        self._pieces = Suffixes(lengths, trie.shorter)
        order = _group_by_start(sequences)
        counts, sizes = sequences.counts.astype(np.float64), np.diff(sequences.starts)
        self._text = self._match(trie.nodes, sequences.text, sequences.offsets[order], sizes[order])
        self._insides = self._match(trie.nodes, symbol_texts.text, symbol_texts.offsets, lengths)
        self._widest = int(sizes.max(initial=0))
        self._unit = 2.0 ** math.floor(math.log2(_FIXED_POINT_RANGE / max(float((counts * sizes).sum()), 1.0)))
        self._weights = counts[order] * self._unit  # In fixed point. The unit is a power of two, so this is exact.

    def expect(self, probabilities: Floats, report: Callable[[int], object]) -> Floats:
        """How often each piece is expected in the text. Reports characters done."""
        step = EStep(self._text, self._weights, self._widest, self._pieces, probabilities)

        def add_up(task: tuple[int, int]) -> None:
            step.add(*task)
            report(int(self._text.starts[task[1]] - self._text.starts[task[0]]))

        list(ordered_map(add_up, divide_work(self._text.starts, _E_STEP_CHARACTERS), self._threads))
        return step.sum(self._threads) / self._unit

    def alternatives(self, scores: Floats) -> Splits:
        """Each piece's best split into other pieces. A character has the score -inf and the size 0."""
        wholes = Splits(np.empty(len(scores)), np.empty(len(scores), np.int64))
        capacity = int(self._pieces.lengths.max(initial=0)) + 1

        def split(task: tuple[int, int]) -> None:
            prefixes = Splits(np.zeros(capacity), np.zeros(capacity, np.int64))
            _split_pieces(self._insides, self._pieces, scores, *task, prefixes, wholes)

        list(ordered_map(split, divide_work(self._insides.starts), self._threads))
        return wholes

    def keep(self, kept: Array) -> None:
        """Drops the pieces where `kept` is false, and renumbers the rest in order."""
        lengths, shorter = self._pieces
        fallbacks = np.arange(len(kept))  # For each piece, the longest kept one that it ends with.
        while len(lost := np.flatnonzero(~kept[fallbacks])):
            fallbacks[lost] = shorter[fallbacks[lost]]
        numbers = np.append((np.cumsum(kept) - 1)[fallbacks], NONE).astype(np.int32)
        self._pieces = Suffixes(lengths[kept], numbers[shorter[kept]])
        self._insides = Matches(self._insides.longest[np.repeat(kept, lengths)], offsets_of(lengths[kept]))
        parts = [*np.array_split(self._text.longest, self._threads), self._insides.longest]
        list(ordered_map(lambda part: _renumber(part, numbers), parts, self._threads))

    def _match(self, nodes: Int32s, text: Bytes, begins: Int64s, sizes: Array) -> Matches:
        """Of the sequences that have so many characters from these bytes on."""
        starts = offsets_of(sizes)
        matches = Matches(np.empty(starts[-1], np.int32), starts)
        list(ordered_map(lambda task: _match(nodes, text, begins, *task, matches), divide_work(starts), self._threads))
        return matches


def _group_by_start(sequences: Sequences) -> Int64s:
    """An order in which neighbours start alike, and so find their pieces in the processor's cache."""
    keys = np.empty(len(sequences.counts), np.int32)
    _hash_starts(sequences.text, sequences.offsets, keys)
    return np.argsort(keys.astype(np.uint16), kind="stable")


@kernel
def _hash_starts(text: Bytes, offsets: Int64s, keys: Int32s) -> None:
    """A key is a hash of a sequence's first characters, followed by some bits of the next one."""
    for sequence in range(len(keys)):
        position, hashed, code = offsets[sequence], 0, 0
        for _ in range(_HASHED_CHARACTERS + 1):
            if position < offsets[sequence + 1]:
                hashed = mix(hashed, code)
                code, width = read_character(text, position)
                position += width
        keys[sequence] = (hashed & low_bits(16 - _NEXT_BITS)) << _NEXT_BITS | code & low_bits(_NEXT_BITS)


@kernel
def _match(nodes: Int32s, text: Bytes, begins: Int64s, first: int, last: int, matches: Matches) -> None:
    """Fills `matches.longest` for sequences `first` to `last`."""
    for sequence in range(first, last):
        prefetch(text, begins[min(sequence + _PREFETCH_DISTANCE, last - 1)])
        node, position = ROOT, begins[sequence]
        for character in range(matches.starts[sequence], matches.starts[sequence + 1]):
            for _ in range(character_width(load8(text, position))):
                node = advance(nodes, node, load8(text, position))
                position += 1
            matches.longest[unsigned(character)] = get_last_piece(nodes, node)


@kernel
def _renumber(longest: Int32s, numbers: Int32s) -> None:
    """Replaces each piece in `longest` by its number after pruning."""
    for index in range(len(longest)):
        longest[index] = numbers[unsigned(longest[index])]


@kernel
def _split_pieces(
    insides: Matches, pieces: Suffixes, scores: Floats, first: int, last: int, prefixes: Splits, wholes: Splits
) -> None:
    """Viterbi inside pieces `first` to `last`: fills `wholes` by piece, using `prefixes` by length as scratch."""
    best, steps = prefixes
    for whole in range(first, last):
        size = pieces.lengths[whole]
        for end in range(1, size + 1):
            piece = insides.longest[unsigned(insides.starts[whole] + end - 1)]
            if end == size:
                piece = pieces.shorter[whole]
            top, top_steps = -np.inf, 0
            while piece != NONE:
                begin = unsigned(end - pieces.lengths[unsigned(piece)])
                score = best[begin] + scores[unsigned(piece)]
                if score > top:
                    top, top_steps = score, steps[begin] + 1
                piece = pieces.shorter[unsigned(piece)]
            best[end], steps[end] = top, top_steps
        wholes.scores[whole], wholes.sizes[whole] = best[size], steps[size]
