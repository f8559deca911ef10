"""Runs a count, here or on a cluster, with checkpoints in a work folder from which a killed count resumes."""

import collections
import hashlib
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus, fingerprint_of, require_passed, shards_of, sources_of
from tokenmill.counts.counter import CountPosition, Inspect, WordCounter, new_run_store
from tokenmill.counts.counts import Counts, WordSettings
from tokenmill.counts.parquet import DamagedCounts
from tokenmill.counts.runs import (
    Run,
    RunFile,
    TemporaryFiles,
    WordCounts,
    group_partitions,
    read_range,
    sum_partition_sizes,
    sum_tallies,
)
from tokenmill.execution.compiling import expecting, prepare
from tokenmill.execution.executor import execute, executor_for
from tokenmill.execution.jobs import Advance, RemoteResults, Shards, WorkerTask
from tokenmill.execution.resources import Resources, RunOptions, release_freed_memory
from tokenmill.files.local import cache_folder, has_locks, write_file, writing
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.unicode_version import require_on_worker
from tokenmill.text.statistics import Statistics
from tokenmill.types import Int64s, Json
from tokenmill.version import __version__

NAMING_VERSION = 1  # Of the folder's name, under which any release finds the finished counts of the same job.
FORMAT_VERSION = 2  # Of the progress in it.

_RUNS, _STATE, _LOCK, _COUNTS = "runs", "progress.json", "lock", "counts.parquet"

REDUCED_BYTES = 8 << 20  # What one worker sums at a time, if a partition is no larger.


class WorkFolder:
    """Named after the job's `identity`, so that only the same job finds it. It is made when first needed.

    A job without an identity, or whose folder another process is using, gets a name of its own and cannot resume.
    """

    def __init__(self, parent: Path | None, identity: Json | None) -> None:
        self._parent = parent or cache_folder() / "work"
        self.can_resume = identity is not None
        name = _digest([NAMING_VERSION, __version__, identity]) if self.can_resume else uuid.uuid4().hex
        self._path = self._named(name)
        self._lock: Any = None
        self._claiming = threading.Lock()
        self._saved: set[Path] = set()  # The files of the last checkpoint.
        if parent or self._path.exists():  # A folder that the user chose must fail now, if it is to fail.
            self._claim()

    @property
    def has_counts(self) -> bool:
        return self._lock is not None and (self._path / _COUNTS).exists()

    def counts_file(self) -> Path:
        return self._claim() / _COUNTS

    def new_file(self) -> RunFile:
        path = self._claim() / f"{_RUNS}-{uuid.uuid4().hex[:16]}.bin"
        if not self.can_resume:
            return TemporaryFiles(self._path).new_file()
        with writing(path):
            return RunFile(path.open("w+b"), path)

    def discard(self, file: RunFile) -> None:
        if self.can_resume and file.path not in self._saved:
            _remove({file.path})

    def resume(self) -> tuple[CountPosition, list[RunFile]]:
        """The last checkpoint. Runs that it does not name are deleted."""
        position, files = CountPosition(), list[RunFile]()
        if self._lock is None:
            return position, files
        try:
            with progress.phase("checking what an earlier run counted"):
                position, files = self._read_checkpoint()
        except (OSError, ValueError, KeyError, TypeError):
            if (self._path / _STATE).exists():
                progress.note(
                    f"the progress in {self._path} is another release's or is damaged, so the count starts again"
                )
        self._saved = {file.path for file in files}
        _remove({*self._path.glob(f"{_RUNS}*.bin"), *([] if files else [self._path / _STATE])} - self._saved)
        return position, files

    def checkpoint(self, position: CountPosition, files: list[RunFile]) -> None:
        for file in files:
            with writing(file.path):
                os.fsync(file.file.fileno())
        state = {
            "version": FORMAT_VERSION,
            "finished": sorted(position.finished),
            "read": position.read.to_json(),
            "begun": [[*place, size] for place, size in position.begun.items()],
            "files": [[file.path.name, file.size, file.checksum.hexdigest()] for file in files],
        }
        write_file(self._claim() / _STATE, orjson.dumps({**state, "checksum": _digest(state)}))
        older, self._saved = self._saved, {file.path for file in files}
        _remove(older - self._saved)

    def close(self, *, keep: bool) -> None:
        """Open runs stay readable either way. A folder that holds nothing to go on from is never kept."""
        if self._lock is not None:
            if not (keep and (self.has_counts or (self._path / _STATE).exists())):
                _remove({self._path / _STATE})  # First, since it speaks for the rest.
                shutil.rmtree(self._path, ignore_errors=True)
            self._lock.release()
            self._lock = None

    def _read_checkpoint(self) -> tuple[CountPosition, list[RunFile]]:
        state = orjson.loads((self._path / _STATE).read_bytes())
        if state.pop("checksum") != _digest(state) or state["version"] != FORMAT_VERSION:
            raise ValueError("not this release's sound checkpoint")
        files = []
        for name, size, checksum in state["files"]:
            files.append(file := RunFile((self._path / name).open("r+b"), self._path / name))
            file.checksum = hashlib.file_digest(file.file, xxhash.xxh3_64)  # type: ignore[call-overload]
            if file.checksum.hexdigest() != checksum:
                raise ValueError("the runs are damaged")
            file.find_runs(size)
        begun = collections.Counter({(shard, piece): size for shard, piece, size in state["begun"]})
        return CountPosition(set(state["finished"]), Statistics.parse(state["read"]), begun), files

    def _named(self, digest: str) -> Path:
        return self._parent / f"count-{digest[:20]}"

    def _claim(self) -> Path:
        import filelock

        with self._claiming, writing(self._parent):
            while self._lock is None:
                lock = filelock.FileLock(self._path / _LOCK, thread_local=False)
                self._path.mkdir(parents=True, exist_ok=True)
                try:
                    if self.can_resume:
                        if not has_locks(self._path):
                            raise NotImplementedError
                        lock.acquire(timeout=0)
                    self._lock = lock
                except (filelock.Timeout, NotImplementedError, FileNotFoundError):
                    progress.note(f"{self._path} is in use or cannot be locked, so this count cannot be resumed")
                    self._path, self.can_resume = self._named(uuid.uuid4().hex), False
        return self._path


def _remove(paths: set[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()


class CountResult(NamedTuple):
    counts: Counts
    sample: list[str]
    seconds: float
    work: WorkFolder
    pipeline: Pipeline | None  # If one had to be built.


@contextmanager
def count_corpus(
    corpus: Corpus,
    settings: WordSettings,
    run: RunOptions,
    inspect: Inspect | None = None,
    pipeline: Pipeline | None = None,
) -> Iterator[CountResult]:
    """The work folder is cleared only if the block ends without an error.

    The `pipeline` of an earlier count under the same settings saves building one, and looking for its kernels.
    """
    started, shards = time.monotonic(), shards_of(corpus, run.resources.shard_bytes, memory=run.resources.memory)
    fingerprint = None if settings.live else fingerprint_of(corpus)
    sizes = [shard.size for shard in shards]
    identity = {"corpus": fingerprint, "shards": sizes, "split": settings.split, **settings.identity()}
    identity |= {"max_document_bytes": settings.max_document_bytes} if settings.max_document_bytes else {}
    identity |= {"unicode_tables": settings.unicode_tables} if settings.unicode_tables else {}
    work = WorkFolder(run.work_dir, identity if fingerprint else None)
    try:
        counts, sample = _load_earlier_counts(work), list[str]()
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
        yield CountResult(counts, sample, time.monotonic() - started, work, pipeline)
    except BaseException:
        work.close(keep=True)
        raise
    work.close(keep=False)


def _load_earlier_counts(work: WorkFolder) -> Counts | None:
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
    position: CountPosition
    sample: list[str]

    def outline(self) -> tuple[Int64s, CountPosition, list[str]]:
        return sum_partition_sizes(self.runs), self.position, self.sample

    def read(self, first: int, stop: int) -> WordCounts:
        return WordCounts.concatenate(read_range(first, stop, self.runs))


@dataclass
class _CountTask:
    """Counts on a worker, which spills to its own disk."""

    settings: WordSettings
    start: CountPosition

    @cached_property
    def _pipeline(self) -> Pipeline:
        require_on_worker(self.settings.spec, self.settings.unicode_tables)
        pipeline = self.settings.pipeline()
        prepare(pipeline, WordCounter)
        return pipeline

    def __call__(self, shards: Shards, resources: Resources, advance: Advance) -> _WorkerCounts:
        disk = TemporaryFiles(resources.scratch or cache_folder())
        with expecting(resources, shards):
            runs, longest = new_run_store(disk, resources, []), self.settings.max_document_bytes
            counter = WordCounter(self._pipeline, resources, disk, runs, self.start, longest)
        counter.count(shards, advance)
        counter.runs.spill(keep=REDUCED_BYTES)  # Its worker holds the results of many tasks until the round ends.
        return _WorkerCounts(counter.runs.runs, replace(counter.position, begun=CountPosition().begun), counter.sample)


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
            prepare(pipeline, WordCounter, Counts)
        runs, save = new_run_store(work, resources, files), work.checkpoint if work.can_resume else None
        self._settings = settings
        self.counter = WordCounter(
            pipeline, resources, work, runs, position, settings.max_document_bytes, inspect, save
        )

    def run(self, shards: Shards, resources: Resources, advance: Advance) -> None:
        self.counter.resources = resources
        self.counter.count(shards, advance)

    def task(self) -> WorkerTask:
        return _CountTask(self._settings, CountPosition(begun=self.counter.position.begun))

    def merge(self, results: RemoteResults) -> None:
        """Workers sum a range of partitions each, so the driver gets each distinct word once."""
        counter = self.counter
        sizes, positions, samples = zip(*results.map(_WorkerCounts.outline), strict=True)
        ranges = group_partitions(np.sum(sizes, axis=0), REDUCED_BYTES)
        sums = new_run_store(counter.disk, counter.resources, [])
        for tally in results.reduce([partial(_WorkerCounts.read, first=a, stop=b) for a, b in ranges], sum_tallies):
            if counter.inspect:
                counter.inspect(tally)
            sums.add(tally)
        counter.runs.absorb(sums)
        counter.position, counter.sample = sum(positions, counter.position), counter.sample or samples[0]
        if counter.save:
            counter.runs.spill()
            counter.save(counter.position, counter.runs.files)
