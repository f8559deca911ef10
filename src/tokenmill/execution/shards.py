"""What every job checks before it hands shards to a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tokenmill import progress
from tokenmill.errors import UsageError
from tokenmill.execution.cluster import Workers, connect
from tokenmill.text.batch import Shard

PROBE_BYTES = 1 << 16


@contextmanager
def workers_for(cluster: Any, shards: Sequence[Shard]) -> Iterator[Workers]:
    """The cluster's workers, each of which has shown that it can open the corpus."""
    for shard in shards:
        if not shard.portable:
            raise UsageError(
                f"a cluster's workers cannot read {shard.name}, which only this process has; "
                "save it to files that they can see, or run without a cluster"
            )
    with connect(cluster) as workers:
        with progress.phase("checking the workers"):
            workers.require(partial(_open_each, [*shards[:1], *shards[1:][-1:]]), "read the corpus")
        yield workers


def _open_each(shards: Sequence[Shard]) -> None:
    for shard in shards:
        next(shard.chunks(PROBE_BYTES), None)
