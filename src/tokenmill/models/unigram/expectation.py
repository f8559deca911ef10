"""The E-step of Unigram training: how often each piece is expected in the text, by the forward-backward algorithm.

Most edges of the lattice are pieces of up to 8 characters, and the longest of those that end at a character decides the
others. So each such piece has a row, with the probability of its suffix of each length, or 0:

    length     8  7  6  5  4        3       2  1
    "ting"     0  0  0  0  p(ting)  p(ing)  0  p(g)

A character is then one step on a vector, with no branch. Adding 0 changes nothing, so every sum is to the last bit what
a loop over the edges gives. That loop serves sequences so long that their probability needs an exponent of its own.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tokenmill.execution.threads import ScratchPool, ordered_map
from tokenmill.jit.intrinsics import broadcast, copy_bytes, ldexp, prefetch, rarely, unsigned
from tokenmill.jit.kernels import inline, kernel, operation, subroutine
from tokenmill.models.trie import NONE
from tokenmill.text.buffers import aligned_zeros
from tokenmill.types import Floats, Int32s, Int64s

MAX_ROWS = 1 << 18  # Each takes 64 bytes in every thread. With more pieces, only the shorter ones get a row.

_ROW = 8
_SHORT = 128  # The characters of a sequence that goes into a batch.
_BATCH = 1 << 9  # Prefixes, about.
_PREFIXES = _ROW + _BATCH + _SHORT + _ROW  # At most, with a row's reach to either side.
_EDGE_FLOWS = _PREFIXES
# In a batch, the empty prefix has this probability in place of 1. A power of two changes no digit of any result, and
# doubles the length at which a prefix falls so low that digits could be lost.
_BATCH_START, _BATCH_SMALL = 2.0**800, 2.0**-800

# A sum of path probabilities that leaves this range moves its binary exponent into an integer.
_SMALL, _LARGE = 2.0**-400, 2.0**400
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023  # Of a float.
_PIECE, _BEGIN, _END, _EDGE = range(4)

_FLOATS, _INTEGERS = ir.VectorType(ir.DoubleType(), _ROW), ir.VectorType(ir.IntType(64), _ROW)


class Matches(NamedTuple):
    longest: Int32s  # For each character, the longest piece that ends with it.
    starts: Int64s  # Of each sequence in `longest`.


class Suffixes(NamedTuple):
    lengths: Int32s  # Of each piece, in characters.
    shorter: Int32s  # The longest other piece that it ends with.


class _Model(NamedTuple):
    pieces: Suffixes
    probabilities: Floats
    rows: Floats  # The first is all 0, for an empty prefix.
    places: Int32s  # By piece + 1: where its row is, or else `~` where that of its longest suffix with one is.
    width: int  # The length up to which pieces have a row.
    short: int


class _Batch(NamedTuple):
    """Scratch space for short sequences. Their prefixes lie one after another, each sequence's empty one first."""

    longest: Int32s
    places: Int32s
    sums: Floats  # The probability of each prefix. From _EDGE_FLOWS on, a row with the flows of the edges that end it.
    flows: Floats  # The expected number of splits that have a boundary after each prefix.


class _Alone(NamedTuple):
    """Scratch space for one sequence of any length."""

    mantissas: Floats  # With `exponents`, the probability of each prefix.
    exponents: Int64s
    flows: Floats
    edges: Int32s  # Rows of _EDGE numbers.
    terms: Floats  # For each edge, the probability of the prefix before it, times its own.


class _Totals(NamedTuple):
    """A thread's expected counts, in fixed point: integers add up the same in any order."""

    pieces: Int64s
    rows: Int64s


class EStep:
    """One pass over sequences of up to `widest` characters, with their `weights` in fixed point. Thread-safe."""

    def __init__(self, text: Matches, weights: Floats, widest: int, pieces: Suffixes, probabilities: Floats) -> None:
        self._text, self._weights = text, weights
        by_length = np.bincount(pieces.lengths, minlength=_ROW + 1)
        up_to = np.cumsum(by_length[: _ROW + 1])
        width = max(int(np.searchsorted(up_to, MAX_ROWS, "right")) - 1, 1)
        rows, places = aligned_zeros(_ROW * (up_to[width] + 1), np.float64), np.zeros(len(probabilities) + 1, np.int32)
        short = _SHORT if probabilities.max(initial=0) <= 1 else 0  # Then no sum in a batch can overflow.
        self._model = _Model(pieces, probabilities, rows, places, width, short)
        _fill_rows(self._model)
        self._scratch = ScratchPool(partial(_new_scratch, self._model, widest, int(np.count_nonzero(by_length))))

    def add(self, first: int, last: int) -> None:
        with self._scratch.borrow() as scratch:
            _run_e_step(self._text, self._weights, first, last, self._model, *scratch)

    def sum(self, threads: int) -> Int64s:
        """The expected counts of all that was added."""

        def fold(totals: _Totals) -> Int64s:
            _fold_rows(self._model, totals)
            return totals.pieces

        parts = ordered_map(fold, [totals for _, _, totals in self._scratch.recall()], threads)
        return sum(parts, np.zeros(len(self._model.probabilities), np.int64))


def _new_scratch(model: _Model, widest: int, edges_per_character: int) -> tuple[_Batch, _Alone, _Totals]:
    longest, places = np.zeros((2, _PREFIXES), np.int32)
    mantissas, flows = np.empty((2, widest + 1))
    edges = widest * edges_per_character
    return (
        _Batch(longest, places, aligned_zeros(_EDGE_FLOWS + _ROW * _PREFIXES, np.float64), np.empty(_PREFIXES)),
        _Alone(mantissas, np.zeros(widest + 1, np.int64), flows, np.empty(edges * _EDGE, np.int32), np.empty(edges)),
        _Totals(np.zeros(len(model.probabilities), np.int64), aligned_zeros(len(model.rows), np.int64)),
    )


@kernel
def _fill_rows(model: _Model) -> None:
    """Fills `model.rows` and `model.places`."""
    (lengths, shorter), place = model.pieces, 0
    for whole in range(len(lengths)):
        if lengths[whole] <= model.width:
            place += _ROW
            piece, model.places[whole + 1] = whole, place
            while piece != NONE:
                model.rows[place + _ROW - lengths[piece]] = model.probabilities[piece]
                piece = shorter[piece]
    for whole in range(len(lengths)):
        piece = whole
        while lengths[piece] > model.width:
            piece = shorter[piece]
            model.places[whole + 1] = ~model.places[piece + 1]


@kernel
def _fold_rows(model: _Model, totals: _Totals) -> None:
    """Adds `totals.rows` to `totals.pieces`."""
    lengths, shorter = model.pieces
    for whole in range(len(lengths)):
        piece = whole if lengths[whole] <= model.width else NONE
        while piece != NONE:
            totals.pieces[piece] += totals.rows[model.places[whole + 1] + _ROW - lengths[piece]]
            piece = shorter[piece]


@kernel
def _run_e_step(
    text: Matches, weights: Floats, first: int, last: int, model: _Model, batch: _Batch, alone: _Alone, totals: _Totals
) -> None:
    """Adds the expected counts of sequences `first` to `last` to `totals`."""
    while first < last:
        stop, prefixes = _lay_out_batch(text, first, last, model, batch)
        has_small, prefix = _run_forward_in_batch(prefixes, model, batch, totals), _ROW
        for sequence in range(first, stop):
            start = text.starts[unsigned(sequence)]
            size = text.starts[unsigned(sequence + 1)] - start
            if size <= model.short and not (has_small and _raise_small_sums(batch.sums, prefix, prefix + size + 1)):
                batch.flows[unsigned(prefix + size)] = weights[unsigned(sequence)]
            else:
                edges = _run_forward(text.longest, start, size, model.pieces, model.probabilities, alone)
                alone.flows[size] = weights[sequence]
                _run_backward(edges, alone, totals.pieces)
            prefix += size * (size <= model.short) + 1
        _run_backward_in_batch(prefixes, model, batch, totals)
        first = stop


@inline
def _lay_out_batch(text: Matches, first: int, last: int, model: _Model, batch: _Batch) -> tuple[int, int]:
    """Takes the next sequences, and of a long one just its empty prefix. Returns where they and their prefixes stop."""
    prefix = _ROW
    while first < last and prefix < _ROW + _BATCH:
        start = text.starts[unsigned(first)]
        size = text.starts[unsigned(first + 1)] - start
        size *= size <= model.short
        batch.longest[unsigned(prefix)] = NONE
        copy_bytes(batch.longest, 4 * (prefix + 1), text.longest, 4 * start, 4 * size)
        first, prefix = first + 1, prefix + size + 1
    for index in range(_ROW, prefix):
        batch.places[unsigned(index)] = model.places[unsigned(batch.longest[unsigned(index)] + 1)]
        prefetch(model.rows, 8 * _get_row(batch, index))
    batch.flows[:prefix] = 0.0
    batch.sums[_EDGE_FLOWS + _ROW * prefix : _EDGE_FLOWS + _ROW * (prefix + _ROW)] = 0.0
    return first, prefix


@inline
def _get_row(batch: _Batch, prefix: int) -> int:
    place: int = batch.places[unsigned(prefix)] + 0
    return place ^ place >> 63  # Undoes `~`.


@subroutine
def _run_forward_in_batch(prefixes: int, model: _Model, batch: _Batch, totals: _Totals) -> bool:
    """Finds the probability of each prefix. Returns whether any is too small to be exact."""
    sums, (lengths, shorter), previous, least = batch.sums, model.pieces, 0.0, _BATCH_START
    for end in range(_ROW, prefixes):
        prefetch(totals.rows, 8 * _get_row(batch, end))  # For the way back.
        row = batch.places[unsigned(end)] + 0
        total = _BATCH_START * (row == 0)
        if rarely(row < 0):
            row, piece = ~row, unsigned(batch.longest[unsigned(end)])
            while lengths[piece] > model.width:
                total += sums[unsigned(end - lengths[piece])] * model.probabilities[piece]
                piece = unsigned(shorter[piece])
        for lane in range(_ROW - 1):
            total += sums[unsigned(end - _ROW + lane)] * model.rows[unsigned(row + lane)]
        previous = sums[unsigned(end)] = total + previous * model.rows[unsigned(row + _ROW - 1)]
        least = min(least, previous)
    return least < _BATCH_SMALL


@inline
def _raise_small_sums(sums: Floats, begin: int, end: int) -> bool:
    """Returns whether a sequence has any. It then gets no flow in the batch, but must not cause a division by 0."""
    found = False
    for prefix in range(begin, end):
        if sums[prefix] < _BATCH_SMALL:
            sums[prefix], found = 1.0, True
    return found


@subroutine
def _run_backward_in_batch(prefixes: int, model: _Model, batch: _Batch, totals: _Totals) -> None:
    """The flow through a boundary is that of the edges that begin there, and is divided among those that end there."""
    sums, (lengths, shorter), previous = batch.sums, model.pieces, 0.0
    for end in range(prefixes - 1, _ROW - 1, -1):
        flow, row = batch.flows[unsigned(end)], _get_row(batch, end)
        for length in range(_ROW, 1, -1):
            flow += sums[unsigned(_EDGE_FLOWS + _ROW * (end + length) + _ROW - length)]
        flow += previous
        previous = _divide_flow(flow, sums, end, model.rows, row)
        _add_flows(totals.rows, row, sums, end)
        if rarely(batch.places[unsigned(end)] < 0):
            piece = unsigned(batch.longest[unsigned(end)])
            while lengths[piece] > model.width:
                begin = unsigned(end - lengths[piece])
                part = sums[begin] * model.probabilities[piece] / sums[unsigned(end)] * flow
                totals.pieces[piece] += np.int64(part)
                if lengths[piece] > _ROW:
                    batch.flows[begin] += part
                else:
                    sums[_EDGE_FLOWS + _ROW * end + _ROW - lengths[piece]] = part
                piece = unsigned(shorter[piece])


def _point_to(builder: Any, numbers: Any, index: Any, kind: Any, skipped: int = 0) -> Any:
    """A pointer to one number or a row of them, at `numbers[index + skipped]`."""
    position = builder.mul(builder.add(index, index.type(skipped)), index.type(8))
    return numbers.pointer(position, kind, 8 * getattr(kind, "count", 1))


def _point_to_flows(builder: Any, sums: Any, end: Any) -> Any:
    return _point_to(builder, sums, builder.mul(end, end.type(_ROW)), _FLOATS, _EDGE_FLOWS)


@operation
def _divide_flow(builder: Any, flow: Any, sums: Any, end: Any, rows: Any, row: Any) -> Any:
    """Stores `sums[end - 8 : end] * rows[row : row + 8] / sums[end] * flow` as the flows of `end`. Returns the last."""
    before = builder.load(_point_to(builder, sums, end, _FLOATS, -_ROW), align=8)
    terms = builder.fmul(before, builder.load(_point_to(builder, rows, row, _FLOATS), align=8))
    shares = builder.fdiv(terms, broadcast(builder, builder.load(_point_to(builder, sums, end, flow.type)), _ROW))
    builder.store(builder.fmul(shares, broadcast(builder, flow, _ROW)), _point_to_flows(builder, sums, end), align=8)
    return builder.fmul(builder.extract_element(shares, end.type(_ROW - 1)), flow)


@operation
def _add_flows(builder: Any, totals: Any, row: Any, sums: Any, end: Any) -> None:
    """Adds the flows of `end`, rounded down, to `totals[row : row + 8]`."""
    flows = builder.fptosi(builder.load(_point_to_flows(builder, sums, end), align=8), _INTEGERS)
    place = _point_to(builder, totals, row, _INTEGERS)
    builder.store(builder.add(builder.load(place, align=8), flows), place, align=8)


@inline
def _run_forward(longest: Int32s, start: int, size: int, pieces: Suffixes, probabilities: Floats, alone: _Alone) -> int:
    """Finds the probability of each prefix, and lists the edges of the lattice. Returns their number."""
    edges = exponent = 0
    alone.mantissas[0], alone.flows[0] = 1.0, 0.0
    for end in range(1, size + 1):
        piece, total = longest[unsigned(start + end - 1)], 0.0
        while piece != NONE:
            begin = unsigned(end - pieces.lengths[unsigned(piece)])
            term = alone.mantissas[begin] * probabilities[unsigned(piece)]
            if alone.exponents[begin] == exponent:
                total += term
            elif alone.exponents[begin] > exponent or total == 0.0:
                total, exponent = ldexp(total, exponent - alone.exponents[begin]) + term, alone.exponents[begin]
            else:
                total += ldexp(term, alone.exponents[begin] - exponent)
            row = edges * _EDGE
            alone.edges[unsigned(row + _PIECE)], alone.edges[unsigned(row + _BEGIN)] = piece, begin
            alone.edges[unsigned(row + _END)], alone.terms[unsigned(edges)] = end, term
            edges += 1
            piece = pieces.shorter[unsigned(piece)]
        if not _SMALL < total < _LARGE:
            # The bits of 1.5 * 2**-500 are [0|523|fraction], and 523 - 1023 is -500.
            shift = int(np.float64(total).view(np.int64) >> _FRACTION_BITS) - _EXPONENT_BIAS
            total, exponent = ldexp(total, -shift), exponent + shift
        alone.mantissas[unsigned(end)], alone.exponents[unsigned(end)] = total, exponent
        alone.flows[unsigned(end)] = 0.0
    return edges


@inline
def _run_backward(edges: int, alone: _Alone, totals: Int64s) -> None:
    """Divides the flow through each boundary among the pieces that end there, by their part in its probability."""
    for edge in range(edges - 1, -1, -1):
        row = edge * _EDGE
        begin, end = np.uint32(alone.edges[unsigned(row + _BEGIN)]), np.uint32(alone.edges[unsigned(row + _END)])
        share = alone.terms[unsigned(edge)] / alone.mantissas[end]
        if alone.exponents[begin] != alone.exponents[end]:
            share = ldexp(share, alone.exponents[begin] - alone.exponents[end])
        flow = share * alone.flows[end]
        alone.flows[begin] += flow
        totals[np.uint32(alone.edges[unsigned(row + _PIECE)])] += np.int64(flow)
