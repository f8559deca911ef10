"""Finds and copies many spans of stores at once, with no Python call and no system call for each.

A few spans are read together with the gaps between them. Many are sorted by the window of a file that they lie in. Each
window is mapped into memory while a kernel copies from it, and unmapped before the next, so the process never holds
much of the store.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.execution.threads import ordered_map
from tokenmill.jit.intrinsics import copy_bytes, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.store.columns import MASK
from tokenmill.store.manifest import CHECKSUMS
from tokenmill.store.reader import Reader, Span, Stream
from tokenmill.types import Array, Bytes, Ids, Int64s

WINDOW_TOKENS = 1 << 22
MIN_MAPPED = 16  # Spans in a window. Fewer are read quicker one by one, and a cold disk then reads nothing around them.
MAX_SPANS = 1 << 18  # That are sorted at once.
MAX_READ = 1 << 12  # Spans that are read one by one, at once.
MAX_GAP = 1 << 13  # Tokens. Reading so many for nothing costs less than another system call.
SHORT_GAP = 1 << 11  # Before a short span, or many such would take far more memory than their ids.
STRIDE = 16  # The documents of a view from one mark to the next.


class Spans(NamedTuple):
    starts: Int64s
    lengths: Int64s
    targets: Int64s  # Where each is copied to.

    @classmethod
    def end_to_end(cls, spans: Iterable[Span]) -> "Spans":
        starts, lengths = list(zip(*spans, strict=True)) or [(), ()]
        targets = [0, *accumulate(lengths)][:-1]
        return cls(np.array(starts, np.int64), np.array(lengths, np.int64), np.array(targets, np.int64))

    def select(self, which: Array | slice) -> "Spans":
        return Spans(self.starts[which], self.lengths[which], self.targets[which])


class ViewIndex(NamedTuple):
    """Leads from a view's tokens to its base's. For a base of 5, 2, 4 and 3 tokens, and a `STRIDE` of 2:

    numbers  3 0 2
    bounds   0 5 7 11 14     Document n of the base is bounds[n]..bounds[n + 1].
    marks    0 8 12          The view's tokens before every second document, and the total.

    The view's token 9 lies after the mark 8, so in its third document, and is the base's token 7 + 1.
    """

    numbers: Ids  # With `words` for each: 2 if they have 64 bits.
    words: int
    bounds: Int64s
    marks: Int64s

    @classmethod
    def of(cls, numbers: Array, bounds: Int64s) -> "ViewIndex":
        """One that has no marks yet."""
        return cls(numbers.view(np.uint32), numbers.itemsize // 4, bounds, np.empty(0, np.int64))

    def lengths(self, first: int, stop: int) -> Int64s:
        lengths = np.empty(min(stop, len(self.numbers) // self.words) - first, np.int64)
        _look_up_lengths(self, first, lengths)
        return lengths


def locate(index: ViewIndex, spans: Spans, room: int) -> Spans:
    """Spans of a view as spans of its base, cut where documents end. None of those is empty. `room` is a guess."""
    found = np.empty((3, room), np.int64)
    count = _locate(index, spans, Spans(found[0], found[1], found[2]))
    return locate(index, spans, count) if count > room else Spans(found[0, :count], found[1, :count], found[2, :count])


def read_nearby(reader: Reader, spans: Spans, out: Array, column: str) -> None:
    """Copies a column of the spans to `out`, with one read for those that follow each other closely."""
    starts, lengths, in_reads = (np.empty(len(spans.starts), np.int64) for _ in range(3))
    count = _merge_nearby(spans, starts, lengths, in_reads)
    values = reader.read(zip(starts[:count].tolist(), lengths[:count].tolist(), strict=True), column=column)
    copy_spans(values.view(np.uint8), Spans(in_reads, *spans[1:]), out.itemsize, out.view(np.uint8))


def cut_spans(spans: Spans, bounds: Int64s) -> tuple[Int64s, Spans]:
    """Cuts spans at the ascending `bounds`. Gives the number of the last bound before each new span, and those spans.

    With the bounds 0 10 20, the span 8..13 becomes 8..10 after bound 0, and 10..13 after bound 1.
    """
    stops = spans.starts + spans.lengths
    first = bounds.searchsorted(spans.starts, "right") - 1
    crossing = stops > bounds[first + 1]
    if not crossing.any():
        return first, spans
    counts = np.ones(len(first), np.int64)
    counts[crossing] = bounds.searchsorted(stops[crossing]) - first[crossing]
    whose = np.arange(len(first)).repeat(counts)
    after = np.arange(len(whose)) + (first + counts - counts.cumsum())[whose]
    starts = np.maximum(spans.starts[whose], bounds[after])
    lengths = np.minimum(stops[whose], bounds[after + 1]) - starts
    cut = Spans(starts, lengths, starts + (spans.targets - spans.starts)[whose])
    return after[lengths > 0], cut.select(lengths > 0)


def group_by(keys: Int64s) -> Iterator[tuple[int, Int64s]]:
    """Each distinct key, with the ascending places where it stands. NumPy sorts 16-bit keys in linear time."""
    order = keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")
    bounds = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), len(keys)]
    return ((keys.item(order[first]), order[first:stop]) for first, stop in pairwise(bounds))


class Gatherer:
    """All that it copies is checked against the stores' checksums."""

    def __init__(self, reader: Reader, threads: int = 1) -> None:
        self._reader, self._threads = reader, threads
        self._parts = [(store, part) for store in reader.stores for part in store.manifest.parts]
        self._part_starts = np.cumsum([0, *(part.tokens for _, part in self._parts)])
        windows = (np.arange(start, stop, WINDOW_TOKENS) for start, stop in pairwise(self._part_starts))
        self._windows = np.concatenate([*windows, self._part_starts[-1:]])
        self._streamed: set[tuple[int, str]] = set()

    def copy(self, spans: Spans, out: Array, column: str) -> None:
        """Copies a column of spans that are not empty."""
        if column == MASK and not self._reader.settings.chat:  # In plain text, every token is a target.
            ones = np.ones(spans.lengths.max(), np.uint8)
            copy_spans(ones, spans._replace(starts=np.zeros_like(spans.starts)), 1, out)
            return
        windows, spans = cut_spans(spans, self._windows)
        mapped, few = [], []
        for window, places in group_by(windows):
            at = int(self._part_starts.searchsorted(self._windows[window], "right")) - 1
            store, part = self._parts[at]
            if store.is_remote and CHECKSUMS not in part.files and (at, column) not in self._streamed:
                Stream(store.stream(part, column, WINDOW_TOKENS)).finish()  # Only the whole file has a checksum.
                self._streamed.add((at, column))
            if store.can_map(part) and len(places) >= MIN_MAPPED:
                mapped.append((at, window, spans.select(places)))
            else:
                few.append(places)
        threads = min(self._threads, len(mapped)) or 1
        list(ordered_map(partial(self._copy_mapped, out=out, column=column), mapped, threads))
        rest = np.concatenate([np.empty(0, np.int64), *few])
        for first in range(0, len(rest), MAX_READ):
            read_nearby(self._reader, spans.select(rest[first : first + MAX_READ]), out, column)

    def _copy_mapped(self, task: tuple[int, int, Spans], out: Array, column: str) -> None:
        at, window, spans = task
        store, part = self._parts[at]
        first, stop = (self._windows[window : window + 2] - self._part_starts[at]).tolist()
        content = store.map_values(part, column, first, stop).view(np.uint8)
        in_file = spans._replace(starts=spans.starts - self._part_starts[at])
        copy_spans(content, in_file, out.itemsize, out.view(np.uint8))


@inline
def _number_at(index: ViewIndex, document: int) -> int:
    number = np.int64(index.numbers[unsigned(document * index.words)])
    if index.words == 2:
        number |= np.int64(index.numbers[unsigned(2 * document + 1)]) << 32
    return number  # type: ignore[return-value]


@kernel
def _look_up_lengths(index: ViewIndex, first: int, out: Int64s) -> None:
    for at in range(len(out)):
        number = _number_at(index, first + at)
        out[at] = index.bounds[unsigned(number + 1)] - index.bounds[unsigned(number)]


@kernel
def _locate(index: ViewIndex, spans: Spans, found: Spans) -> int:
    """Gives the number of spans found, of which it writes those that `found` has room for."""
    count = 0
    for at in range(len(spans.starts)):
        position = spans.starts[at]
        stop, shift = min(position + spans.lengths[at], index.marks[-1]), spans.targets[at] - position
        mark, past = 0, len(index.marks)
        while past - mark > 1:
            middle = (mark + past) // 2
            mark, past = (middle, past) if index.marks[middle] <= position else (mark, middle)
        document, end = mark * STRIDE, index.marks[mark]
        while position < stop:
            number = _number_at(index, document)
            base_end = index.bounds[unsigned(number + 1)]
            document, end = document + 1, end + base_end - index.bounds[unsigned(number)]
            if end > position:
                if count < len(found.starts):
                    found.starts[unsigned(count)] = base_end - (end - position)
                    found.lengths[unsigned(count)] = min(end, stop) - position
                    found.targets[unsigned(count)] = position + shift
                count, position = count + 1, end
    return count


@kernel
def _merge_nearby(spans: Spans, starts: Int64s, lengths: Int64s, in_reads: Int64s) -> int:
    """Writes the reads that cover the spans, and where each span lies when those are end to end. Gives their number."""
    count = end = total = 0
    for at in range(len(spans.starts)):
        start, gap = spans.starts[at], min(SHORT_GAP + 8 * spans.lengths[at], MAX_GAP)
        if count == 0 or start < end or start > end + gap:
            starts[count], count, end = start, count + 1, start
        in_reads[at] = total + start - end
        end, total = start + spans.lengths[at], in_reads[at] + spans.lengths[at]
        lengths[unsigned(count - 1)] = end - starts[unsigned(count - 1)]
    return count


@kernel
def copy_spans(source: Bytes, spans: Spans, width: int, out: Bytes) -> None:
    """Each item has `width` bytes."""
    for at in range(len(spans.starts)):
        copy_bytes(out, spans.targets[at] * width, source, spans.starts[at] * width, spans.lengths[at] * width)
