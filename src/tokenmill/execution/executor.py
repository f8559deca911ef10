"""Where a job's shards are done: on this machine's threads, or on a Dask cluster. Both run the same code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tokenmill import progress
from tokenmill.execution.jobs import Advance, Job, Shards, resources_for_shards
from tokenmill.execution.processes import process_pool
from tokenmill.execution.resources import Resources, RunOptions
from tokenmill.text.batch import Shard


class Executor(Protocol):
    def require(self, check: Callable[[], object], what: str) -> None:
        """Fails unless `check` passes in every other process that will work. The error says that it cannot `what`."""

    def run(self, job: Job, shards: Shards, advance: Advance) -> None: ...


@dataclass(frozen=True)
class _Threads:
    resources: Resources

    def require(self, check: Callable[[], object], what: str) -> None:
        """There is no other process."""

    def run(self, job: Job, shards: Shards, advance: Advance) -> None:
        resources = resources_for_shards(self.resources, shards)
        with process_pool(resources, shards.values()):
            job.run(shards, resources, advance)


@contextmanager
def executor_for(options: RunOptions, shards: Sequence[Shard]) -> Iterator[Executor]:
    """An executor that has shown that it can read the shards."""
    if options.cluster is None:
        yield _Threads(options.resources)
        return
    from tokenmill.execution.cluster import connect

    with connect(options.cluster, options.resources, shards) as cluster:
        yield cluster


def execute(executor: Executor, job: Job, shards: Sequence[Shard], finished: set[int], name: str) -> None:
    """Runs `job` on the shards that an earlier run has not `finished`, as the phase `name`."""
    sizes = [shard.size for shard in shards]
    total = None if None in sizes else sum(filter(None, sizes))
    with progress.phase(name, total, done=sum(sizes[number] or 0 for number in finished)) as phase:
        executor.run(job, {at: shard for at, shard in enumerate(shards) if at not in finished}, phase.advance)
