"""What a job offers to an executor, on this machine or a cluster, and the resources that its shards get."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from tokenmill.execution.resources import Resources
from tokenmill.text.batch import Shard

Shards = Mapping[int, Shard]  # By their number in the corpus, ascending.
Advance = Callable[[int], None]  # Reports bytes of source as done. Raises if the job has failed elsewhere.
WorkerTask = Callable[[Shards, Resources, Advance], Any]


def resources_for_shards(resources: Resources, shards: Shards) -> Resources:
    """Sizes the batches for these shards, and reserves the window and the pages of the piece that is always open."""
    window = max((shard.window_bytes for shard in shards.values()), default=0)
    pages = max((shard.page_bytes for shard in shards.values()), default=0)
    resources = resources.try_reserve(max((shard.library_bytes for shard in shards.values()), default=0))
    rest = resources.reserve(window, "the compression window of the corpus") if window else resources
    spared = rest.try_reserve(pages)
    spared = replace(spared, reader_bytes=window + rest.free - spared.free)
    sized = spared.for_source(sum(shard.size or 0 for shard in shards.values()))
    return sized.with_processes(max((shard.process_bytes for shard in shards.values()), default=0))


class RemoteResults(Protocol):
    """The results of one round of tasks, which stay on the workers that made them."""

    def map(self, function: Callable[[Any], Any]) -> list[Any]:
        """`function` of each result."""

    def reduce(self, parts: Sequence[Callable[[Any], Any]], combine: Callable[[list[Any]], Any]) -> Iterator[Any]:
        """For each function in `parts`: `combine` of what it takes from every result. Few are held at a time."""


class Job(Protocol):
    """Work on shards, each of which can be done apart from the others."""

    task_bytes: int  # The source that one task on a cluster should have. A shard is never divided.
    round_shards: int  # The shards for each thread of a cluster, between two calls of `merge`.

    def run(self, shards: Shards, resources: Resources, advance: Advance) -> object:
        """Does these shards in this process."""

    def task(self) -> WorkerTask:
        """What does shards in another process, and returns what `merge` needs. It pickles."""

    def merge(self, results: RemoteResults) -> None:
        """Takes in the results of tasks, as if `run` had done their shards. Changes nothing if it fails."""
