"""Counts the words of shards on this machine's threads, and takes checkpoints without stopping them.

Time falls into checkpoint intervals, each with its own tables and runs. A chunk belongs to the interval in which it was
read, so the intervals up to any one hold exactly a start of each piece. When a checkpoint is due, the next interval
begins. The thread that counts the old one's last chunk then saves it, while the others go on.
"""

import collections
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.chunks import Deferred
from tokenmill.counts.runs import Disk, RunFile, RunStore, WordCounts
from tokenmill.counts.table import WordTable
from tokenmill.execution.jobs import Advance, Shards
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.scheduler import Task, run_shards, weighed
from tokenmill.execution.threads import ScratchPool, ordered_map
from tokenmill.jit.kernels import uses
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.safe_cuts import recut
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.hashing import hash_strings
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import PADDING, Strings
from tokenmill.types import Int64s

SAMPLE_BYTES = 1 << 11  # Of each document.
SAMPLE_DOCUMENTS = 16

_TABLE_SHARE = 0.25  # Of a thread's spare memory. Growing or emptying a table takes up to twice its size besides.
_MAX_TABLE_BYTES = 256 * MIB  # A larger table is no faster.
_IN_MEMORY_SHARE = 0.15  # Of the spare memory, for runs that need not go to disk.
_MAX_IN_MEMORY_BYTES = 512 * MIB
_BYTES_PER_BYTE = 8  # To count one giant word.


@dataclass
class CountPosition:
    """What some runs hold: whole shards, and the first so many bytes of the text of some other shards' pieces."""

    finished: set[int] = field(default_factory=set)
    read: Statistics = field(default_factory=Statistics)  # In the finished shards.
    begun: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)  # By shard and piece.

    def __add__(self, later: "CountPosition") -> "CountPosition":
        finished = self.finished | later.finished
        begun = {place: size for place, size in (self.begun + later.begun).items() if place[0] not in finished}
        return CountPosition(finished, self.read + later.read, collections.Counter(begun))


Inspect = Callable[[WordCounts], None]  # Sees words as they leave a table, and may stop the count by raising.
Save = Callable[[CountPosition, list[RunFile]], None]


class _ChunkResult(NamedTuple):
    statistics: Statistics
    source_bytes: int
    sample: tuple[str, ...] = ()
    nbytes: int = 0


@dataclass(eq=False)
class _Interval:
    runs: RunStore
    tables: ScratchPool[WordTable]
    position: CountPosition = field(default_factory=CountPosition)
    uncounted: int = 0  # Chunks that have been read.


def new_run_store(disk: Disk, resources: Resources, files: list[RunFile]) -> RunStore:
    return RunStore(disk, min(int(resources.spare * _IN_MEMORY_SHARE), _MAX_IN_MEMORY_BYTES), resources.threads, files)


@uses(WordTable, WordCounts, hash_strings)
@dataclass(eq=False)
class WordCounter:
    """Adds to `runs`, which hold the words of the text before `position`."""

    pipeline: Pipeline
    resources: Resources
    disk: Disk
    runs: RunStore
    position: CountPosition
    max_document_bytes: int | None = None
    inspect: Inspect | None = None
    save: Save | None = None
    sample: list[str] = field(default_factory=list)  # The start of some documents, to check a tokenizer on.

    def count(self, shards: Shards, advance: Advance) -> None:
        self._lock, self._inspecting = threading.Lock(), threading.Lock()
        self._interval, self._due = self._new_interval(), time.monotonic() + self.resources.checkpoint_seconds
        self._is_first = True
        run_shards(shards, partial(_ShardCount, self, self.position, advance), self.resources)
        self._close(self._interval, self.resources.threads)

    def task(self, place: tuple[int, int], chunk: Chunk) -> Task:
        """For the chunk that was just read from a shard's piece."""
        with self._lock:
            self._interval.uncounted += 1
            is_first, self._is_first = self._is_first, False
            return partial(self._count, self._interval, place, chunk, is_first)

    def finish(self, shard: int, read: Statistics) -> None:
        with self._lock:
            self._interval.position.finished.add(shard)
            self._interval.position.read += read

    def _count(self, interval: _Interval, place: tuple[int, int], chunk: Chunk, is_first: bool) -> _ChunkResult:
        batch, most = chunk.parse(), self.max_document_bytes
        words = self.pipeline.split(Batch(cut_documents(batch.documents, most)) if most else batch)
        with interval.tables.borrow() as table:
            table.add(words.layout)
            if self.inspect and is_first:  # The first look need not wait for a full table.
                table.flush()
        with self._lock:
            interval.position.begun[place] += batch.documents.size
            interval.uncounted -= 1
            if self.save and time.monotonic() >= self._due:
                self._interval, self._due = self._new_interval(), float("inf")
            is_last = interval is not self._interval and not interval.uncounted
        if is_last and self.save:
            self._close(interval, 1)
            self.runs.spill()
            self.save(self.position, self.runs.files)
            self._due = time.monotonic() + self.resources.checkpoint_seconds
        sample = _sample_starts(batch.documents) if len(self.sample) < SAMPLE_DOCUMENTS else ()
        return _ChunkResult(batch.statistics, batch.source_bytes, sample)

    def _new_interval(self) -> _Interval:
        runs, threads = new_run_store(self.disk, self.resources, []), self.resources.threads
        table_bytes = min(int(self.resources.spare * _TABLE_SHARE) // threads, _MAX_TABLE_BYTES)
        return _Interval(runs, ScratchPool(partial(WordTable, table_bytes, partial(self._keep, runs))))

    def _keep(self, runs: RunStore, words: Strings, counts: Int64s) -> None:
        tally = WordCounts(self.pipeline.map_bytes(words), counts)
        if self.inspect:
            with self._inspecting:
                self.inspect(tally)
        runs.add(tally)

    def _close(self, interval: _Interval, threads: int) -> None:
        tables = interval.tables.recall()
        list(ordered_map(WordTable.flush, (tables.pop() for _ in range(len(tables))), threads))
        self.runs.absorb(interval.runs)
        self.position += interval.position


@dataclass
class _ShardCount:
    counter: WordCounter
    start: CountPosition
    advance: Advance
    number: int
    shard: Shard
    read: Statistics = field(default_factory=Statistics)

    def pieces(self) -> list[Iterator[Task]]:
        return [self._tasks((self.number, at), piece) for at, piece in enumerate(self.shard.pieces())]

    def take(self, result: _ChunkResult) -> None:
        self.read += result.statistics
        self.counter.sample += result.sample[: max(SAMPLE_DOCUMENTS - len(self.counter.sample), 0)]
        self.advance(result.source_bytes)

    def finish(self) -> None:
        self.counter.finish(self.number, self.read)

    def _tasks(self, place: tuple[int, int], piece: Shard) -> Iterator[Task]:
        """Text that is already counted is read again, for the statistics. So any input resumes, with no seeking."""
        counter, counted = self.counter, self.start.begun[place]
        batch_bytes, memory = counter.resources.batch_bytes, counter.resources.memory
        piece = CutShard(piece, counter.max_document_bytes) if counter.max_document_bytes else piece
        for chunk in recut(counter.pipeline, piece, batch_bytes, memory, _BYTES_PER_BYTE):
            rest: Chunk | None = chunk
            if counted:
                head, rest = _split_batch(chunk.parse(), counted)
                counted -= head.documents.size
                yield partial(_ChunkResult, head.statistics, head.source_bytes)
            if rest:
                yield weighed(counter.task(place, rest), rest, _BYTES_PER_BYTE, counter.resources)


def _sample_starts(documents: Strings) -> tuple[str, ...]:
    ranges = (documents.offsets[at : at + 2] for at in np.flatnonzero(documents.lengths)[:SAMPLE_DOCUMENTS])
    return tuple(documents.text[begin:end][:SAMPLE_BYTES].tobytes().decode(errors="ignore") for begin, end in ranges)


def _split_batch(batch: Batch, size: int) -> tuple[Batch, Batch | None]:
    """The first `size` bytes of a batch, and the rest if there is any. An earlier run found it safe to cut there."""
    text, offsets = batch.documents.text, batch.documents.offsets
    if size >= batch.documents.size:
        return batch, None
    head = Strings(text[: size + PADDING], np.append(offsets[offsets < size], size))
    inside = size not in offsets
    rest = Strings(text[size:], np.append(np.zeros(int(inside), np.int64), offsets[offsets >= size] - size))
    return replace(batch, documents=head, continues=inside), Batch(rest, continued=inside, continues=batch.continues)


def cut_documents(documents: Strings, most: int) -> Strings:
    """Cuts each document of over `most` bytes, for a pipeline that may leave megabytes of sentences as one word.

    With 8, `to be or not to be` is `to be or`, ` not to`, ` be`. Each cut depends only on the one before it, so a
    document is cut alike whether it comes whole or in fragments.
    """
    offsets, text = documents.offsets, documents.text.data
    long = np.flatnonzero(documents.lengths > most)
    cuts = [cut for at in long for cut in _find_cuts(text, int(offsets[at]), int(offsets[at + 1]), most)]
    return Strings(documents.text, np.insert(offsets, offsets.searchsorted(cuts), cuts)) if cuts else documents


def _find_cuts(text: memoryview | bytearray, start: int, end: int, most: int) -> Iterator[int]:
    """A part ends before the last space in its second half, or else between two characters."""
    while end - start > most:
        half = start + most // 2 + 1
        space = bytes(text[half : start + most + 1]).rfind(b" ")
        start = half + space if space >= 0 else start + most
        while text[start] & 0xC0 == 0x80:
            start -= 1
        yield start


class CutShard(Shard):
    """The same documents, whose fragments end only where `cut_documents` would cut."""

    def __init__(self, shard: Shard, most: int) -> None:
        self._shard, self._most, self.name, self.size = shard, most, shard.name, shard.size

    def within(self, memory: int | None) -> "CutShard":
        return CutShard(self._shard.within(memory), self._most)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        """Fragments are wrapped, so that `recut` looks for no other place to cut them."""
        pending, source_bytes, continued = bytearray(), 0, False
        for chunk in self._shard.chunks(batch_bytes):
            if not isinstance(chunk, Batch) or not (chunk.continues or chunk.continued):
                yield chunk
                continue
            pending += chunk.documents.text[: chunk.size].data
            source_bytes += chunk.source_bytes
            if (
                cut := max(_find_cuts(pending, 0, len(pending), self._most), default=0)
                if chunk.continues
                else len(pending)
            ):
                parts = replace(chunk, documents=Strings.of([bytes(pending[:cut])]), continued=continued)
                yield Deferred(parts.parse, cut, source_bytes)
                pending, source_bytes, continued = pending[cut:], 0, chunk.continues
