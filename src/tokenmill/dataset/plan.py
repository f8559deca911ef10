"""Which stretches of a store go into which block, for conversations and the packings that respect documents.

A plan is made for one window of documents at a time, so making it takes the same memory for any store. Its file is a
row of int64: each window's arrays, a directory of their sizes, and the number of windows.

Best-fit decreasing puts the longest pieces first, each into the fullest block that has room.

Pieces of one length are alike, and so are blocks with the same room. So the packer places whole groups at a time, and
its cost follows the number of distinct lengths, not of pieces.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from typing import BinaryIO, NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.dataset.overlong import Losses, fit_to_blocks
from tokenmill.store.reader import Documents
from tokenmill.store.store import cached, content_of
from tokenmill.types import Int64s

NEW = -1  # In place of a step: the blocks were empty.

VERSION = 3
WINDOW = 1 << 21  # Documents.

_NOTHING = np.empty(0, np.int64)

Alike = tuple[Int64s, int]  # Spans of one length: their starts, and that length.


class Step(NamedTuple):
    """Some consecutive blocks of an earlier step each take `each` more pieces of one length."""

    earlier: int
    skipped: int  # The blocks of the earlier step before the first of these.
    length: int
    each: int
    first_piece: int  # Counting through all pieces, shortest first.


class Group(NamedTuple):
    """Consecutive blocks of one step."""

    step: int
    skipped: int
    blocks: int


def pack(lengths: Int64s, counts: Int64s, size: int) -> tuple[list[Step], list[Group]]:
    """Packs `counts[i]` pieces of each of the ascending `lengths`. The groups are the finished blocks."""
    steps: list[Step] = []
    by_room: dict[int, list[Group]] = {}
    rooms: list[int] = []  # The keys of `by_room`, in order.

    def shelve(room: int, group: Group) -> None:
        if room not in by_room:
            by_room[room] = []
            insort(rooms, room)
        by_room[room].append(group)

    ends = np.cumsum(counts).tolist()
    for length, left, end in reversed(list(zip(lengths.tolist(), counts.tolist(), ends, strict=True))):
        while left:
            at = bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else size
            earlier, skipped, available = by_room[room].pop() if room < size else (NEW, 0, left)
            # A block that takes a piece becomes the tightest fit, so it goes on taking them until it is too full.
            each = min(room // length, left)
            blocks = min(available, left // each)
            if room < size:
                if blocks < available:
                    by_room[room].append(Group(earlier, skipped + blocks, available - blocks))
                elif not by_room[room]:
                    del by_room[room], rooms[at]
            shelve(room - each * length, Group(len(steps), 0, blocks))
            steps.append(Step(earlier, skipped, length, each, end - left))
            left -= each * blocks
    return steps, [group for room in rooms for group in by_room[room]]


class _Window(NamedTuple):
    """First come the blocks that are cut from one document each, in order. Then come those that `pack` filled."""

    starts: Int64s  # The stretches of documents that are cut into blocks.
    lengths: Int64s
    first_blocks: Int64s  # Of each stretch and then of each group, and at the end the number of blocks.
    piece_starts: Int64s  # What is left of the documents, shortest first.
    steps: Int64s  # Flattened, as are the groups.
    groups: Int64s

    def spans(self, block: int, size: int, room: int) -> list[Alike]:
        at = int(self.first_blocks.searchsorted(block, "right")) - 1
        within = block - self.first_blocks.item(at)
        if at < len(self.starts):
            return [(self.starts[at : at + 1] + within * size, min(size, self.lengths.item(at) - within * size))]
        steps = self.steps.reshape(-1, len(Step._fields))
        step, skipped, _ = self.groups.reshape(-1, len(Group._fields))[at - len(self.starts)].tolist()
        spans: list[Alike] = []
        while step != NEW:
            within += skipped
            step, skipped, length, each, first_piece = steps[step].tolist()
            first = first_piece + within * each
            spans.append((self.piece_starts[first : first + each], length - room))
        return spans[::-1]

    def count_spans(self, size: int, room: int) -> tuple[Int64s, Int64s]:
        """The tokens and the spans in each block. The blocks of a group are alike."""
        totals = {NEW: (0, 0)}
        for step, (earlier, _, length, each, _) in enumerate(self.steps.reshape(-1, len(Step._fields)).tolist()):
            totals[step] = totals[earlier][0] + each * (length - room), totals[earlier][1] + each
        alike = [(size, 1)] * len(self.starts) + [totals[step] for step in self.groups[:: len(Group._fields)].tolist()]
        tokens, spans = np.array(alike, np.int64).reshape(-1, 2).repeat(np.diff(self.first_blocks), axis=0).T
        tokens[self.first_blocks[1 : len(self.starts) + 1] - 1] = (self.lengths - 1) % size + 1
        return tokens, spans


class Plan:
    """A plan on disk, mapped into memory. `kind` is `best-fit`, or `document` or `concat` with `-drop` or `-pad`.

    Each stretch takes up `room` more tokens than it has, in a block of `size + room`.
    """

    def __init__(self, reader: Documents, size: int, kind: str, window: int, overlong: str, room: int = 0) -> None:
        self._size, self._room = size, room
        name = f"{reader.identity}-{kind}-{overlong}-{size}{f'+{room}' if room else ''}-{window}-v{VERSION}.plan"
        options = reader, size, kind, window, overlong, room
        path = cached(reader.stores[0].folder, name, lambda file: _write(file, *options))
        numbers = content_of(path).view("<i8")
        counts = 2 + len(Losses._fields)  # A window's blocks, its tokens and its losses; then the sizes of its arrays.
        width = counts + len(_Window._fields)
        directory = numbers[-1 - numbers.item(-1) * width : -1].reshape(-1, width)
        arrays = iter(np.split(numbers, directory[:, counts:].cumsum()))
        self._windows = [_Window(*islice(arrays, len(_Window._fields))) for _ in directory]
        self._first_blocks = [0, *accumulate(directory[:, 0].tolist())]
        self.blocks, self.kept, *losses = directory[:, :counts].sum(axis=0).tolist()
        self.losses = Losses(*losses)

    def spans(self, block: int) -> list[Alike]:
        at = bisect_right(self._first_blocks, block) - 1
        return self._windows[at].spans(block - self._first_blocks[at], self._size, self._room)

    def count_spans(self) -> Iterator[tuple[Int64s, Int64s]]:
        """The tokens and the spans in each block, for a run of blocks at a time."""
        return (window.count_spans(self._size, self._room) for window in self._windows)


def _write(file: BinaryIO, reader: Documents, size: int, kind: str, documents: int, overlong: str, room: int) -> None:
    spans = documents_in(reader, documents)
    total: int | None = reader.documents
    if kind.startswith("concat") and room:
        spans, total, kind = _concatenate(spans, size, room, pads=kind.endswith("-pad")), None, "concat-pad"
    elif kind.startswith("concat"):  # The whole store is cut as one document would be.
        spans, total = iter([(np.array([0]), np.array([reader.tokens]))]), 1
    rows = []
    with progress.phase("planning blocks", total, "documents") as phase:
        for starts, lengths in spans:
            kept_starts, kept_lengths, losses = fit_to_blocks(reader, starts, lengths, size, overlong)
            window, kept = _plan(kept_starts, kept_lengths, size, kind, room)
            for array in window:
                file.write(array.astype("<i8", copy=False).data)
            rows.append([window.first_blocks[-1], kept, *losses, *map(len, window)])
            phase.advance(len(lengths))
    file.write(np.array([*chain(*rows), len(rows)], "<i8").tobytes())


def documents_in(reader: Documents, run: int) -> Iterator[tuple[Int64s, Int64s]]:
    """The starts and lengths of `run` documents at a time."""
    position = 0
    for lengths in reader.lengths(run):
        starts = np.empty(len(lengths), np.int64)
        starts[0], starts[1:] = position, lengths[:-1]
        np.cumsum(starts, out=starts)
        position = int(starts[-1] + lengths[-1])
        yield starts, lengths


def _concatenate(
    documents: Iterator[tuple[Int64s, Int64s]], size: int, room: int, *, pads: bool
) -> Iterator[tuple[Int64s, Int64s]]:
    """The starts and lengths of blocks that are cut every `size` tokens, as if each document began with `room` more.

    With a size of 5 and a room of 2:  . . a a a | a . . b . | . c c c c
    """
    seen = start = stop = 0  # The tokens so far, with their room; where the open block starts; the end of the ids.
    for starts, lengths in documents:
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        if len(lengths):
            bounds = seen + _running_totals(lengths + room)
            cuts = np.arange(seen // size + 1, bounds[-1] // size + 1) * size
            at = bounds.searchsorted(cuts) - 1
            edges = np.append(start, starts[at] + np.maximum(cuts - bounds[at] - room, 0))
            seen, start, stop = bounds.item(-1), edges.item(-1), starts.item(-1) + lengths.item(-1)
            yield edges[:-1], np.diff(edges)
    if pads:
        yield np.array([start]), np.array([stop - start])


def _plan(starts: Int64s, lengths: Int64s, size: int, kind: str, room: int) -> tuple[_Window, int]:
    """A window, and the number of tokens in its blocks. Uses up its arguments."""
    cut = np.flatnonzero(lengths >= (1 if kind.endswith("-pad") else size))
    cut_starts, cut_lengths = starts[cut], lengths[cut]
    if not kind.endswith("-pad"):
        cut_lengths = cut_lengths // size * size
    blocks = (cut_lengths + (size - 1)) // size
    if kind != "best-fit":
        window = _Window(cut_starts, cut_lengths, _running_totals(blocks), _NOTHING, _NOTHING, _NOTHING)
        return window, int(cut_lengths.sum())
    kept = int(lengths.sum())
    starts[cut] += cut_lengths
    lengths[cut] -= cut_lengths
    order, distinct, counts = _sort(lengths)
    steps, groups = (np.array(rows, np.int64).ravel() for rows in pack(distinct + room, counts, size + room))
    blocks = np.concatenate([blocks, groups.reshape(-1, len(Group._fields))[:, -1]])
    return _Window(cut_starts, cut_lengths, _running_totals(blocks), starts[order], steps, groups), kept


def _sort(lengths: Int64s) -> tuple[Int64s, Int64s, Int64s]:
    """The stable order of the lengths that are not 0, their distinct values, and how often each occurs."""
    # The position in the low bits makes each key unique, so the fast unstable sort gives one answer on any machine.
    bits = len(lengths).bit_length()
    keys = lengths << bits
    keys |= np.arange(len(keys))
    keys.sort()
    keys = keys[keys.searchsorted(1 << bits) :]
    ordered = keys >> bits
    ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(keys))[: len(keys)]
    keys &= (1 << bits) - 1
    return keys, ordered[ends - 1], np.diff(ends, prepend=0)


def _running_totals(counts: Int64s) -> Int64s:
    return np.concatenate([[0], counts.cumsum()])
