"""Every way to split the training text into pieces, in four bytes a character.

Each character names the longest piece that ends with it. The other pieces that end there are suffixes of that one, and
are reached by following `shorter`. So the text is matched once, and pruning only renumbers.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.execution.threads import ScratchPool, ordered_map
from tokenmill.jit.intrinsics import ldexp, load8, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.models.trie import NONE, ROOT, advance, build_trie, get_last_piece
from tokenmill.text.strings import Strings, character_start, character_width, is_continuation, offsets_of
from tokenmill.types import Array, Bytes, Floats, Int32s, Int64s

SEQUENCE_BYTES = 8192  # Bounds the scratch space of a thread, and lets threads share one giant word.
TASK_CHARACTERS = 1 << 16


# A sum of path probabilities that leaves this range moves its binary exponent into an integer.
_SMALL, _LARGE = 2.0**-400, 2.0**400
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023  # Of a float.
_FIXED_POINT_RANGE = 2.0**62
_PIECE, _BEGIN, _END, _EDGE = range(4)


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


class _Matches(NamedTuple):
    longest: Int32s  # For each character.
    starts: Int64s  # Of each sequence in `longest`.


class _Pieces(NamedTuple):
    lengths: Int32s  # In characters.
    shorter: Int32s


class _Sums(NamedTuple):
    """A thread's running totals, and its scratch space for one sequence."""

    totals: Int64s  # Expected counts in fixed point: integers add up the same in any order.
    mantissas: Floats  # With `exponents`, the probability of each prefix.
    exponents: Int64s
    flows: Floats  # The expected number of splits that have a boundary after each prefix.
    edges: Int32s  # Rows of _EDGE numbers.
    terms: Floats  # For each edge, the probability of the prefix before it, times its own.


class Splits(NamedTuple):
    """The best splits of some texts: the total score of each, and its number of pieces."""

    scores: Floats
    sizes: Int64s


class Lattice:
    """The pieces are distinct, and every character of the text and of the pieces is one of them."""

    def __init__(self, sequences: Sequences, pieces: list[str], threads: int) -> None:
        self._threads = threads
        symbol_texts = Strings.of(pieces)
        trie = build_trie(symbol_texts)
        lengths = np.fromiter(map(len, pieces), np.int32, len(pieces))
        self._pieces = _Pieces(lengths, trie.shorter)
        self._text = self._match(trie.nodes, sequences)
        insides = Sequences(symbol_texts.text, symbol_texts.offsets, offsets_of(lengths), sequences.counts)
        self._insides = self._match(trie.nodes, insides)
        counts, sizes = sequences.counts.astype(np.float64), np.diff(sequences.starts)
        self._widest = int(sizes.max(initial=0))
        self._unit = 2.0 ** math.floor(math.log2(_FIXED_POINT_RANGE / max(float((counts * sizes).sum()), 1.0)))
        self._weights = counts * self._unit  # In fixed point. The unit is a power of two, so this is exact.

    def expect(self, probabilities: Floats, report: Callable[[int], object]) -> tuple[Floats, float]:
        """How often each piece is expected in the text, and the text's log-likelihood. Reports characters done."""
        prefixes, edges = self._widest + 1, self._widest * np.count_nonzero(np.bincount(self._pieces.lengths))
        sums = ScratchPool(
            lambda: _Sums(
                totals=np.zeros(len(probabilities), np.int64),
                mantissas=np.ones(prefixes),
                exponents=np.zeros(prefixes, np.int64),
                flows=np.empty(prefixes),
                edges=np.empty(edges * _EDGE, np.int32),
                terms=np.empty(edges),
            )
        )

        def add_up(task: tuple[int, int]) -> float:
            with sums.borrow() as own:
                likelihood = _run_e_step(self._text, self._pieces, probabilities, self._weights, *task, own)
            report(int(self._text.starts[task[1]] - self._text.starts[task[0]]))
            return likelihood

        likelihood = sum(ordered_map(add_up, divide_work(self._text.starts), self._threads))
        totals = sum((own.totals for own in sums.recall()), np.zeros(len(probabilities), np.int64))
        return totals / self._unit, likelihood / self._unit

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
        self._pieces = _Pieces(lengths[kept], numbers[shorter[kept]])
        self._insides = _Matches(self._insides.longest[np.repeat(kept, lengths)], offsets_of(lengths[kept]))
        parts = [*np.array_split(self._text.longest, self._threads), self._insides.longest]
        list(ordered_map(lambda part: _renumber(part, numbers), parts, self._threads))

    def _match(self, nodes: Int32s, sequences: Sequences) -> _Matches:
        """For each character of sequences `first` to `last`, puts the longest piece that ends there in `longest`."""
        longest = np.empty(sequences.starts[-1], np.int32)
        list(
            ordered_map(
                lambda task: _match(nodes, sequences, *task, longest), divide_work(sequences.starts), self._threads
            )
        )
        return _Matches(longest, sequences.starts)


@kernel
def _match(nodes: Int32s, sequences: Sequences, first: int, last: int, longest: Int32s) -> None:
    for sequence in range(first, last):
        node, position = ROOT, sequences.offsets[sequence]
        for character in range(sequences.starts[sequence], sequences.starts[sequence + 1]):
            for _ in range(character_width(load8(sequences.text, position))):
                node = advance(nodes, node, load8(sequences.text, position))
                position += 1
            longest[unsigned(character)] = get_last_piece(nodes, node)


@kernel
def _renumber(longest: Int32s, numbers: Int32s) -> None:
    """Replaces each piece in `longest` by its number after pruning."""
    for index in range(len(longest)):
        longest[index] = numbers[unsigned(longest[index])]


@kernel
def _run_e_step(
    text: _Matches, pieces: _Pieces, probabilities: Floats, weights: Floats, first: int, last: int, sums: _Sums
) -> float:
    """The E-step on sequences `first` to `last`: adds expected counts to `sums.totals`. Returns the log-likelihood."""
    likelihood = 0.0
    for sequence in range(first, last):
        start = text.starts[sequence]
        size = text.starts[sequence + 1] - start
        edges = _run_forward(text.longest, start, size, pieces, probabilities, sums)
        likelihood += weights[sequence] * (math.log(sums.mantissas[size]) + sums.exponents[size] * math.log(2.0))
        sums.flows[0], sums.flows[size] = 0.0, weights[sequence]
        _run_backward(edges, sums)
    return likelihood


@inline
def _run_forward(longest: Int32s, start: int, size: int, pieces: _Pieces, probabilities: Floats, sums: _Sums) -> int:
    """Finds the probability of each prefix, and lists the edges of the lattice. Returns their number."""
    edges = exponent = 0
    for end in range(1, size + 1):
        piece, total = longest[unsigned(start + end - 1)], 0.0
        while piece != NONE:
            begin = unsigned(end - pieces.lengths[unsigned(piece)])
            term = sums.mantissas[begin] * probabilities[unsigned(piece)]
            if sums.exponents[begin] == exponent:
                total += term
            elif sums.exponents[begin] > exponent or total == 0.0:
                total, exponent = ldexp(total, exponent - sums.exponents[begin]) + term, sums.exponents[begin]
            else:
                total += ldexp(term, sums.exponents[begin] - exponent)
            row = edges * _EDGE
            sums.edges[unsigned(row + _PIECE)], sums.edges[unsigned(row + _BEGIN)] = piece, begin
            sums.edges[unsigned(row + _END)], sums.terms[unsigned(edges)] = end, term
            edges += 1
            piece = pieces.shorter[unsigned(piece)]
        if not _SMALL < total < _LARGE:
            # The bits of 1.5 * 2**-500 are [0|523|fraction], and 523 - 1023 is -500.
            shift = int(np.float64(total).view(np.int64) >> _FRACTION_BITS) - _EXPONENT_BIAS
            total, exponent = ldexp(total, -shift), exponent + shift
        sums.mantissas[unsigned(end)], sums.exponents[unsigned(end)] = total, exponent
        sums.flows[unsigned(end)] = 0.0
    return edges


@inline
def _run_backward(edges: int, sums: _Sums) -> None:
    """Divides the flow through each boundary among the pieces that end there, by their part in its probability."""
    for edge in range(edges - 1, -1, -1):
        row = edge * _EDGE
        begin, end = np.uint32(sums.edges[unsigned(row + _BEGIN)]), np.uint32(sums.edges[unsigned(row + _END)])
        share = sums.terms[unsigned(edge)] / sums.mantissas[end]
        if sums.exponents[begin] != sums.exponents[end]:
            share = ldexp(share, sums.exponents[begin] - sums.exponents[end])
        flow = share * sums.flows[end]
        sums.flows[begin] += flow
        sums.totals[np.uint32(sums.edges[unsigned(row + _PIECE)])] += np.int64(flow)


@kernel
def _split_pieces(
    insides: _Matches, pieces: _Pieces, scores: Floats, first: int, last: int, prefixes: Splits, wholes: Splits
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
