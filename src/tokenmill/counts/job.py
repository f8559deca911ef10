"""Runs a count, here or on a cluster, in a work folder that outlives a failure."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus, fingerprint_of, shards_of
from tokenmill.counts.counter import Counter
from tokenmill.counts.counts import Counts
from tokenmill.counts.parquet import DamagedCounts
from tokenmill.counts.runs import PARTITIONS, MemoryRun, Run, WordCounts, sum_of
from tokenmill.counts.settings import WordSettings
from tokenmill.counts.work import Position, WorkFolder
from tokenmill.execution.options import RunOptions
from tokenmill.execution.resources import Resources
from tokenmill.split.pipeline import Pipeline
from tokenmill.text.batch import Ledger, Shard

SHARDS_PER_ROUND = 16  # For each thread of a cluster. A checkpoint follows each round.
TASK_BYTES = 1 << 30  # Shards that one task counts share a table, so their common words are handled once.
MAX_REDUCTIONS = 32


class Counted(NamedTuple):
    counts: Counts
    sample: list[str]
    seconds: float
    work: WorkFolder


@contextmanager
def counting(
    corpus: Corpus,
    settings: WordSettings,
    run: RunOptions,
    inspect: Callable[[WordCounts], None] | None = None,
) -> Iterator[Counted]:
    """The work folder is cleared only if the block ends without an error."""
    started, resources, cluster = time.monotonic(), run.resources, run.cluster
    shards = shards_of(corpus)
    fingerprint = None if settings.live else fingerprint_of(corpus)
    sizes = [shard.size for shard in shards]
    identity = {"corpus": fingerprint, "shards": sizes, "split": settings.split, **settings.essence()}
    work = WorkFolder(run.work_dir, identity if fingerprint else None)
    try:
        counts, sample = _earlier_counts(work), list[str]()
        if counts is None:
            with progress.phase("preparing"):
                counter = Counter(settings.pipeline(), resources, work, inspect)
            _count(counter, shards, settings, cluster)
            counts, sample = Counts(settings, counter.position.read, counter.runs, resources.threads), counter.sample
            del counter
        yield Counted(counts, sample, time.monotonic() - started, work)
    except BaseException:
        work.close(keep=True)
        raise
    work.close(keep=False)


def _earlier_counts(work: WorkFolder) -> Counts | None:
    if not work.has_counts:
        return None
    try:
        counts = Counts.load(work.counts_file())
    except DamagedCounts:
        progress.note(
            f"the counts that an earlier run left in {work.counts_file()} are damaged, so they are made again"
        )
        work.counts_file().unlink()
        return None
    progress.note(f"using the counts that an earlier run left in {work.counts_file()}")
    return counts


def _count(counter: Counter, shards: Sequence[Shard], settings: WordSettings, cluster: Any) -> None:
    sizes = [shard.size for shard in shards]
    total = None if None in sizes else sum(filter(None, sizes))
    if counter.position != Position():
        counted = progress.format_size(counter.position.read.bytes + counter.position.text_bytes)
        progress.note(f"going on from an earlier run, which counted {counted}")
    with progress.phase("counting words", total, done=sum(filter(None, sizes[: counter.position.shards]))) as phase:
        if cluster is not None:
            if counter.position.text_bytes:  # A cluster takes only whole shards.
                counter.count(shards[: counter.position.shards + 1], phase.advance)
            _count_on_cluster(counter, shards, settings, cluster, phase)
        counter.count(shards, phase.advance)
    if skipped := counter.position.read.skipped:
        progress.note(f"skipped {skipped:,} bad {'row' if skipped == 1 else 'rows'}")


class _ShardCounts(NamedTuple):
    runs: list[Run]
    read: Ledger
    sample: list[str]


@dataclass
class _CountShards:
    """Runs on the workers, which build the pipeline once."""

    settings: WordSettings
    pipeline: Pipeline | None = field(default=None, init=False)

    def __call__(self, shards: Sequence[Shard], resources: Resources, advance: Callable[[int], None]) -> _ShardCounts:
        self.pipeline = self.pipeline or self.settings.pipeline()
        counter = Counter(self.pipeline, resources, None, None)
        counter.count(shards, advance)
        return _ShardCounts(counter.runs, counter.position.read, counter.sample)


def _count_on_cluster(
    counter: Counter, shards: Sequence[Shard], settings: WordSettings, cluster: Any, phase: progress.Phase
) -> None:
    """Workers count shards, then sum a range of partitions each. The driver gets only these sums, one at a time."""
    from tokenmill.execution.shards import workers_for

    with workers_for(cluster, shards) as workers:
        submit = workers.client.submit
        while (done := counter.position.shards) < len(shards):
            threads = max(sum(workers.client.nthreads().values()), 1)
            taken = shards[done : done + threads * SHARDS_PER_ROUND]
            results = workers.run(_CountShards(settings), _tasks(taken, threads), phase)
            ranges = min(2 * threads, MAX_REDUCTIONS)
            edges = [PARTITIONS * step // ranges for step in range(ranges + 1)]
            sums = [submit(sum_of, [submit(_slice, result, *edge) for result in results]) for edge in pairwise(edges)]
            ledgers = workers.gather([submit(getattr, result, "read") for result in results])
            counter.sample = counter.sample or workers.gather([submit(getattr, results[0], "sample")])[0]
            while sums:
                counter.keep(MemoryRun.of(workers.gather([sums.pop()])[0]))
            counter.position = Position(done + len(taken), sum(ledgers, counter.position.read))
            if counter.position.shards < len(shards):
                counter.checkpoint()


def _tasks(shards: Sequence[Shard], threads: int) -> list[Sequence[Shard]]:
    """Runs of shards of about equal size, as many for each thread."""
    ends = list(accumulate(TASK_BYTES if shard.size is None else shard.size + 1 for shard in shards))
    count = threads * -(-ends[-1] // (threads * TASK_BYTES))
    middles = [(begin + end) // 2 for begin, end in pairwise([0, *ends])]
    edges = sorted({bisect_left(middles, ends[-1] * task // count) for task in range(count)} | {len(shards)})
    return [shards[first:stop] for first, stop in pairwise(edges)]


def _slice(counts: _ShardCounts, first: int, stop: int) -> WordCounts:
    return WordCounts.concatenate([run.read(first, stop) for run in counts.runs])
