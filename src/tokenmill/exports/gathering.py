"""Copies many spans of stores at once, with no Python call and no system call for each.

The spans are sorted by the window of a file that they lie in. Each window is mapped into memory while a kernel copies
from it, and unmapped before the next, so the process never holds much of the store.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.dataset.split import Side, runs_of
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import unsigned
from tokenmill.store.columns import IDS, MASK
from tokenmill.store.reader import Documents
from tokenmill.types import Array, Bytes, Int64s

WINDOW_TOKENS = 1 << 22
MIN_MAPPED = 16  # Spans in a window. Fewer are read quicker one by one, and a cold disk then reads nothing around them.
MAX_SPANS = 1 << 18  # That are sorted at once.
MAX_READ = 1 << 12  # Spans that are read one by one, at once.
SPARE_PER_BATCH = 64 * MIB
MAX_BATCHES = 16


class Spans(NamedTuple):
    """None is empty."""

    starts: Int64s
    lengths: Int64s
    targets: Int64s  # Where each is copied to.

    def select(self, which: Array | slice) -> "Spans":
        return Spans(self.starts[which], self.lengths[which], self.targets[which])


def tokens_per_read(resources: Resources) -> int:
    """How much to copy at once. The more it is, the more documents share the cost of mapping each window."""
    return resources.batch_bytes * min(max(resources.spare // SPARE_PER_BATCH, 1), MAX_BATCHES)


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
    """Reads from several sources that have one tokenizer."""

    def __init__(self, sources: Sequence[Documents], threads: int) -> None:
        self.dtype = np.dtype(sources[0].settings.dtype)
        self._sources, self._threads = list(map(_Source, sources)), threads

    def copy(self, sources: Int64s, spans: Spans, out: Array, *, masks: bool = False) -> None:
        """Copies the ids, or the masks, of spans that each lie in one of the `sources`."""
        for first in range(0, len(sources), MAX_SPANS):
            for source, places in group_by(sources[first : first + MAX_SPANS]):
                self._sources[source].copy(spans.select(places + first), out, masks, self._threads)


class _Source:
    def __init__(self, documents: Documents) -> None:
        self._sides = []
        while isinstance(documents, Side):
            self._sides.append(documents)
            documents = documents.whole
        self._whole = documents
        self._parts = [(store, part) for store in documents.stores for part in store.manifest.parts]
        self._part_starts = np.cumsum([0, *(part.tokens for _, part in self._parts)])
        windows = (np.arange(start, stop, WINDOW_TOKENS) for start, stop in pairwise(self._part_starts))
        self._windows = np.concatenate([*windows, self._part_starts[-1:]])
        self._is_remote = not all(store.can_map(part) for store, part in self._parts)

    def copy(self, spans: Spans, out: Array, masks: bool, threads: int) -> None:
        if masks and not self._whole.settings.chat:  # In plain text, every token is a target.
            ones = np.ones(spans.lengths.max(), np.uint8)
            _copy_spans(ones, spans._replace(starts=np.zeros_like(spans.starts)), 1, out)
            return
        for side in self._sides:
            here, in_whole = runs_of(side)
            runs, spans = cut_spans(spans, here)
            spans = spans._replace(starts=spans.starts + (in_whole[runs] - here[runs]))
        windows, spans = cut_spans(spans, self._windows)
        mapped, few = [], []
        for window, places in group_by(windows):
            if self._is_remote or len(places) < MIN_MAPPED:
                few.append(places)
            else:
                mapped.append((window, spans.select(places)))
        list(ordered_map(partial(self._copy_mapped, out=out, masks=masks), mapped, min(threads, len(mapped)) or 1))
        rest = np.concatenate([np.empty(0, np.int64), *few])
        for first in range(0, len(rest), MAX_READ):
            self._copy_read(spans.select(rest[first : first + MAX_READ]), out, masks)

    def _copy_mapped(self, task: tuple[int, Spans], out: Array, masks: bool) -> None:
        window, spans = task
        at = int(self._part_starts.searchsorted(self._windows[window], "right")) - 1
        store, part = self._parts[at]
        first, stop = (self._windows[window : window + 2] - self._part_starts[at]).tolist()
        content = store.map_values(part, MASK if masks else IDS, first, stop).view(np.uint8)
        in_file = spans._replace(starts=spans.starts - self._part_starts[at])
        _copy_spans(content, in_file, out.itemsize, out.view(np.uint8))

    def _copy_read(self, spans: Spans, out: Array, masks: bool) -> None:
        values = self._whole.read(zip(spans.starts.tolist(), spans.lengths.tolist(), strict=True), masks=masks)
        in_values = spans._replace(starts=spans.lengths.cumsum() - spans.lengths)
        _copy_spans(values.view(np.uint8), in_values, out.itemsize, out.view(np.uint8))


@kernel
def _copy_spans(source: Bytes, spans: Spans, width: int, out: Bytes) -> None:
    """Each item has `width` bytes."""
    for at in range(len(spans.starts)):
        start, target = spans.starts[at] * width, spans.targets[at] * width
        for byte in range(spans.lengths[at] * width):
            out[unsigned(target + byte)] = source[unsigned(start + byte)]
