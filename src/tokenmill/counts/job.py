"""Runs a count, here or on a cluster, in a work folder that outlives a failure."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus, fingerprint_of, require_passed, shards_of, sources_of
from tokenmill.counts.counter import Counter, Inspect, run_store
from tokenmill.counts.counts import Counts
from tokenmill.counts.parquet import DamagedCounts
from tokenmill.counts.runs import Run, WordCounts, ranges_of, read_range, sizes_of, sum_of
from tokenmill.counts.settings import WordSettings
from tokenmill.counts.spill import TemporaryFiles
from tokenmill.counts.work import Position, WorkFolder
from tokenmill.execution.allocator import release_freed_memory
from tokenmill.execution.compiling import expecting, prepare
from tokenmill.execution.executor import execute, executor_for
from tokenmill.execution.job import Advance, Held, Shards, Task
from tokenmill.execution.options import RunOptions
from tokenmill.execution.resources import Resources
from tokenmill.split.pipeline import Pipeline
from tokenmill.storage.files import cache_folder
from tokenmill.types import Int64s

REDUCED_BYTES = 8 << 20  # What one worker sums at a time, if a partition is no larger.


class Counted(NamedTuple):
    counts: Counts
    sample: list[str]
    seconds: float
    work: WorkFolder
    pipeline: Pipeline | None  # If one had to be built.


@contextmanager
def counting(
    corpus: Corpus,
    settings: WordSettings,
    run: RunOptions,
    inspect: Inspect | None = None,
    pipeline: Pipeline | None = None,
) -> Iterator[Counted]:
    """The work folder is cleared only if the block ends without an error.

    The `pipeline` of an earlier count under the same settings saves building one, and looking for its kernels.
    """
    started, shards = time.monotonic(), shards_of(corpus, run.resources.shard_bytes, memory=run.resources.memory)
    fingerprint = None if settings.live else fingerprint_of(corpus)
    sizes = [shard.size for shard in shards]
    identity = {"corpus": fingerprint, "shards": sizes, "split": settings.split, **settings.essence()}
    identity |= {"max_document_bytes": settings.max_document_bytes} if settings.max_document_bytes else {}
    work = WorkFolder(run.work_dir, identity if fingerprint else None)
    try:
        counts, sample = _earlier_counts(work), list[str]()
        if counts is None:
            with expecting(run.resources, shards):
                job = _CountJob(settings, run.resources, work, inspect, pipeline)
            with executor_for(run, shards) as executor:
                execute(executor, job, shards, job.counter.position.finished, "counting words")
            read, sample = job.counter.position.read, job.counter.sample
            counts = Counts(settings, read, job.counter.runs.runs, run.resources.threads)
            pipeline = job.counter.pipeline
            del job
            release_freed_memory()
            require_passed(sources_of(corpus), read)
            if read.filtered:
                progress.note(f"filtered out {progress.format_count(read.filtered, 'row')}")
            if read.skipped:
                progress.note(f"skipped {progress.format_count(read.skipped, 'bad row')}")
            if read.replaced:
                progress.note(f"invalid characters replaced: {read.replaced:,}")
        yield Counted(counts, sample, time.monotonic() - started, work, pipeline)
    except BaseException:
        work.close(keep=True)
        raise
    work.close(keep=False)


def _earlier_counts(work: WorkFolder) -> Counts | None:
    if not work.has_counts:
        return None
    path = work.counts_file()
    try:
        counts = Counts.load(path)
    except DamagedCounts:
        progress.note(f"the counts that an earlier run left in {path} are damaged, so they are made again")
        path.unlink()
        return None
    progress.note(f"using the counts that an earlier run left in {path}")
    return counts


class _WorkerCounts(NamedTuple):
    runs: list[Run]
    position: Position
    sample: list[str]

    def outline(self) -> tuple[Int64s, Position, list[str]]:
        return sizes_of(self.runs), self.position, self.sample

    def read(self, first: int, stop: int) -> WordCounts:
        return WordCounts.concatenate(read_range(first, stop, self.runs))


@dataclass
class _CountTask:
    """Counts on a worker, which spills to its own disk."""

    settings: WordSettings
    start: Position

    @cached_property
    def _pipeline(self) -> Pipeline:
        pipeline = self.settings.pipeline()
        prepare(pipeline, Counter)
        return pipeline

    def __call__(self, shards: Shards, resources: Resources, advance: Advance) -> _WorkerCounts:
        disk = TemporaryFiles(resources.scratch or cache_folder())
        with expecting(resources, shards):
            runs, longest = run_store(disk, resources, []), self.settings.max_document_bytes
            counter = Counter(self._pipeline, resources, disk, runs, self.start, longest)
        counter.count(shards, advance)
        counter.runs.spill(keep=REDUCED_BYTES)  # Its worker holds the results of many tasks until the round ends.
        return _WorkerCounts(counter.runs.runs, replace(counter.position, begun=Position().begun), counter.sample)


class _CountJob:
    task_bytes = 1 << 30  # Shards that one task counts share a table, so their common words are handled once.
    round_shards = 16  # A checkpoint follows each round.

    def __init__(
        self,
        settings: WordSettings,
        resources: Resources,
        work: WorkFolder,
        inspect: Inspect | None,
        pipeline: Pipeline | None,
    ) -> None:
        position, files = work.resume()
        if counted := position.read.bytes + position.begun.total():
            progress.note(f"going on from an earlier run, which counted {progress.format_size(counted)}")
        if pipeline is None:
            with progress.phase("preparing"):
                pipeline = settings.pipeline()
            prepare(pipeline, Counter, Counts)
        runs, save = run_store(work, resources, files), work.checkpoint if work.can_resume else None
        self._settings = settings
        self.counter = Counter(pipeline, resources, work, runs, position, settings.max_document_bytes, inspect, save)

    def run(self, shards: Shards, resources: Resources, advance: Advance) -> None:
        self.counter.resources = resources
        self.counter.count(shards, advance)

    def task(self) -> Task:
        return _CountTask(self._settings, Position(begun=self.counter.position.begun))

    def merge(self, results: Held) -> None:
        """Workers sum a range of partitions each, so the driver gets each distinct word once."""
        counter = self.counter
        sizes, positions, samples = zip(*results.map(_WorkerCounts.outline), strict=True)
        ranges = ranges_of(np.sum(sizes, axis=0), REDUCED_BYTES)
        sums = run_store(counter.disk, counter.resources, [])
        for tally in results.reduce([partial(_WorkerCounts.read, first=a, stop=b) for a, b in ranges], sum_of):
            if counter.inspect:
                counter.inspect(tally)
            sums.add(tally)
        counter.runs.absorb(sums)
        counter.position, counter.sample = sum(positions, counter.position), counter.sample or samples[0]
        if counter.save:
            counter.runs.spill()
            counter.save(counter.position, counter.runs.files)
