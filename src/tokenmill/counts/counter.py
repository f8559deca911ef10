"""Counts the words of shards on this machine's threads."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.counts.runs import MemoryRun, Run, StoredRun, WordCounts
from tokenmill.counts.table import WordTable
from tokenmill.counts.work import Position, WorkFolder
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ScratchPool, ordered_map
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.safe_cuts import recut
from tokenmill.text.batch import Batch, Chunk, Ledger, Shard
from tokenmill.text.strings import PADDING, Strings
from tokenmill.types import Int64s

CHECKPOINT_SECONDS = 60.0
CHECKPOINT_SHARE = 0.03  # Checkpoints grow rarer, to take at most this share of the time.
SAMPLE_BYTES = 1 << 15
SAMPLE_DOCUMENTS = 16

_TABLE_SHARE = 0.25  # Of a thread's spare memory. Growing or emptying a table takes up to twice its size besides.
_MAX_TABLE_BYTES = 256 * MIB  # A larger table is no faster.
_HELD_SHARE = 0.15  # Of the spare memory, for runs that need not go to disk.
_MAX_HELD_BYTES = 512 * MIB
_BYTES_PER_BYTE = 8  # To count one giant word.


class _Step(NamedTuple):
    """A chunk to count, or else what was passed over, or else the end of a shard."""

    chunk: Chunk | None = None
    read: Ledger = Ledger()
    source_bytes: int = 0
    ends_shard: bool = False


class Counter:
    """Holds the runs counted so far. Without a work folder they all stay in memory. `inspect` sees each new one."""

    def __init__(
        self,
        pipeline: Pipeline,
        resources: Resources,
        work: WorkFolder | None,
        inspect: Callable[[WordCounts], None] | None,
    ) -> None:
        self._pipeline, self._resources, self._work, self._inspect = pipeline, resources, work, inspect
        self.position, self._stored = work.resume() if work else (Position(), list[StoredRun]())
        self._held: list[MemoryRun] = []
        self._keeping = threading.Lock()
        self.sample: list[str] = []  # The start of the corpus's first documents, to check a tokenizer on.

    @property
    def runs(self) -> list[Run]:
        return [*self._stored, *self._held]

    def count(self, shards: Sequence[Shard], advance: Callable[[int], None]) -> None:
        """Goes on from `position` to the end of the shards."""
        threads = self._resources.threads
        table_bytes = min(int(self._resources.spare * _TABLE_SHARE) // threads, _MAX_TABLE_BYTES)
        tables = ScratchPool(lambda: WordTable(table_bytes, self._spill))

        def work(step: _Step) -> tuple[_Step, Batch | None]:
            if step.chunk is None:
                return step, None
            batch = step.chunk.parse()
            words = self._pipeline.split(batch)
            with tables.borrow() as table:
                table.add(words.layout)
                # The look at the first batch need not wait for a full table or a checkpoint.
                if self._inspect and not (self.position.read.bytes or self.position.text_bytes):
                    table.flush()
            return _Step(None, Ledger.of(batch), batch.source_bytes), batch

        steps, in_shard, interval = self._steps(shards, self.position), Ledger(), CHECKPOINT_SECONDS
        while self.position.shards < len(shards):
            # All threads stop for a checkpoint, so that the runs hold exactly the text before the position.
            with closing(ordered_map(work, _until(steps, time.monotonic() + interval), threads)) as results:
                for step, batch in results:
                    in_shard += step.read
                    advance(step.source_bytes)
                    if batch is not None:
                        self._add_to_sample(batch.documents)
                        self.position = replace(self.position, text_bytes=in_shard.bytes)
                    elif step.ends_shard:
                        self.position, in_shard = (
                            Position(self.position.shards + 1, self.position.read + in_shard),
                            Ledger(),
                        )
            started = time.monotonic()
            list(ordered_map(WordTable.flush, tables.recall(), threads))
            if self.position.shards < len(shards):
                self.checkpoint()
            interval = CHECKPOINT_SECONDS and max(interval, (time.monotonic() - started) / CHECKPOINT_SHARE)

    def keep(self, run: MemoryRun) -> None:
        with self._keeping:
            if self._inspect:
                self._inspect(run.tally)
            self._held.append(run)
            room = min(self._resources.spare * _HELD_SHARE, _MAX_HELD_BYTES)
            if sum(held.tally.nbytes for held in self._held) > room:
                self._store()

    def checkpoint(self) -> None:
        if self._work and self._work.can_resume:
            self._store()
            self._work.checkpoint(self.position, self._stored)

    def _store(self) -> None:
        while self._work and self._held:
            self._stored.append(self._work.runs().append(self._held.pop()))

    def _spill(self, words: Strings, counts: Int64s) -> None:
        self.keep(MemoryRun.of(WordCounts(self._pipeline.spell(words), counts)))

    def _steps(self, shards: Sequence[Shard], start: Position) -> Iterator[_Step]:
        counted = start.text_bytes
        for shard in shards[start.shards :]:
            chunks = recut(self._pipeline, shard, self._resources.batch_bytes, self._resources.memory, _BYTES_PER_BYTE)
            # Text that is already counted is read again, for the ledger. That needs no seeking, so any input resumes.
            while counted and (chunk := next(chunks, None)) is not None:
                head, rest = _part(chunk.parse(), counted)
                counted -= head.documents.size
                yield _Step(None, Ledger.of(head), head.source_bytes)
                if rest:
                    yield _Step(rest)
            yield from map(_Step, chunks)
            yield _Step(ends_shard=True)

    def _add_to_sample(self, documents: Strings) -> None:
        if len(self.sample) < SAMPLE_DOCUMENTS:
            for index in np.flatnonzero(documents.lengths)[: SAMPLE_DOCUMENTS - len(self.sample)]:
                begin = documents.offsets[index]
                end = min(documents.offsets[index + 1], begin + SAMPLE_BYTES // SAMPLE_DOCUMENTS)
                self.sample.append(documents.text[begin:end].tobytes().decode(errors="ignore"))


def _until(steps: Iterator[_Step], deadline: float) -> Iterator[_Step]:
    for step in steps:
        yield step
        if step.chunk is not None and time.monotonic() >= deadline:
            return


def _part(batch: Batch, size: int) -> tuple[Batch, Batch | None]:
    """The first `size` bytes of a batch, and the rest if there is any. An earlier run found it safe to cut there."""
    text, offsets = batch.documents.text, batch.documents.offsets
    if size >= batch.documents.size:
        return batch, None
    head = Strings(text[: size + PADDING], np.append(offsets[offsets < size], size))
    inside = size not in offsets
    rest = Strings(text[size:], np.append(np.zeros(int(inside), np.int64), offsets[offsets >= size] - size))
    return replace(batch, documents=head, continues=inside), Batch(rest, continued=inside, continues=batch.continues)
