"""The executor that runs a job on a Dask cluster."""

import pickle
import queue
import threading
import uuid
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution import worker
from tokenmill.execution.jobs import Advance, Job, Shards, WorkerTask
from tokenmill.execution.resources import Resources
from tokenmill.execution.worker import guard_profiler
from tokenmill.text.batch import Shard

CONNECT_SECONDS = 10
POLL_SECONDS = 0.2
SMALL_TASK_BYTES = 4096
PROBE_BYTES = 1 << 16
MAX_REDUCTIONS = 32  # At once. The driver holds their results.


@contextmanager
def connect(
    cluster: Any, resources: Resources, shards: Sequence[Shard], timeout: float = CONNECT_SECONDS
) -> Iterator["Cluster"]:
    """The workers behind a scheduler's address or a `distributed.Client`, each of which can open the shards."""
    if local := [shard.name for shard in shards if not shard.portable]:
        raise UsageError(
            f"a cluster's workers cannot read {local[0]}, which only this process has; "
            "save it to files that they can see, or run without a cluster"
        )
    try:
        import distributed
    except ImportError as error:
        raise TokenmillError("a cluster needs Dask; install it with: pip install 'tokenmill[dask]'") from error
    if not isinstance(cluster, distributed.Client) and not (isinstance(cluster, str) and cluster.strip()):
        raise UsageError(f"cluster must be a scheduler's address or a distributed.Client, not {cluster!r}")
    guard_profiler()  # The scheduler of a `LocalCluster` runs in this process.
    with ExitStack() as closing:
        client = cluster
        if isinstance(cluster, str):
            try:
                with progress.phase(f"connecting to {cluster}"):
                    client = distributed.Client(cluster, timeout=timeout, set_as_default=False)
            except (OSError, ValueError, TypeError) as error:
                cause = worker.one_line(error)
                raise TokenmillError(
                    f"cannot reach a Dask scheduler at {cluster} ({cause}); give the address that it prints"
                ) from error
            closing.callback(client.close)
        if client.status != "running":
            raise UsageError("the Dask client given as cluster= is closed; connect a new one")
        workers = Cluster(client, resources)
        workers.require(partial(_open_each, [*shards[:1], *shards[1:][-1:]]), "read the corpus")
        yield workers


def _open_each(shards: Sequence[Shard]) -> None:
    for shard in shards:
        next(shard.chunks(PROBE_BYTES), None)


_served: dict[str, Callable[[Any], Any]] = {}  # On a worker, whose threads share one copy.
_loading = threading.Lock()


def _serve(name: str, version: str, packed: bytes, argument: Any) -> Any:
    from distributed import get_worker

    guard_profiler()
    worker.require_version(get_worker().address, worker.CODE_VERSION, version)  # It may have joined after the check.
    with _loading:
        if name not in _served:
            _served.clear()  # What a killed driver left. Another that still runs has its function loaded again.
            _served[name] = pickle.loads(zlib.decompress(packed))
        function = _served[name]
    return function(argument)


def _forget(name: str) -> None:
    _served.pop(name, None)


class _WorkerLost(Exception):
    """A worker died with results that were being merged. Dask makes them again."""


class Cluster:
    def __init__(self, client: Any, resources: Resources) -> None:
        self._client, self._resources = client, resources

        def installed_version() -> str | None:  # Nested, so that it is sent whole to a worker that lacks this module.
            try:
                import tokenmill
            except ImportError:
                return None
            try:
                from tokenmill.execution.worker import CODE_VERSION
            except ImportError:  # Another release need not have that name.
                return tokenmill.__version__
            return CODE_VERSION

        with progress.phase("waiting for the cluster's first worker"):
            self._first_task = client.submit(int, pure=False)  # An adaptive cluster has workers only while it has work.
            self.gather([self._first_task])
        for address, version in client.run(installed_version, on_error="ignore").items():
            worker.require_version(address, version, worker.CODE_VERSION)

    def require(self, check: Callable[[], object], what: str) -> None:
        with progress.phase("checking the workers"):
            failures = self._client.run(worker.run_check, check, on_error="ignore")
        for address in filter(failures.get, failures):
            raise TokenmillError(
                f"worker {address} cannot {what} ({failures[address]}); "
                "every worker must see it under the same path or URL, with the same access"
            )

    def run(self, job: Job, shards: Shards, advance: Advance) -> None:
        coming = list(shards.items())
        while coming:
            threads = max(sum(self._client.nthreads().values()), 1)
            taken, coming = coming[: threads * job.round_shards], coming[threads * job.round_shards :]
            results = self._run_tasks(job.task(), _group_shards(taken, threads, job.task_bytes), advance)
            while results:
                with suppress(_WorkerLost):
                    job.merge(_DaskResults(self, self._client, results, threads))
                    results = []

    @contextmanager
    def serving(self, function: Callable[[Any], Any]) -> Iterator[tuple[Callable[[Any], Any], int]]:
        """Gives what any thread can call to have a worker run `function`, and the number of the workers' threads."""
        client, name = self._client, f"tokenmill-{uuid.uuid4().hex}"
        shared = client.submit(bytes, zlib.compress(pickle.dumps(function), 1), key=f"{name}-task")

        def call(argument: Any) -> Any:
            self.wait([future := client.submit(_serve, name, worker.CODE_VERSION, shared, argument, pure=False)])
            return self.gather([future])[0]

        try:
            yield call, max(sum(client.nthreads().values()), 1)
        finally:
            with suppress(Exception):  # The cluster may be gone, and the first error says so.
                client.cancel([shared])
                client.run(_forget, name, on_error="ignore", callback_timeout=2 * worker.STOP_SECONDS)

    def _run_tasks(self, task: WorkerTask, groups: Sequence[Shards], advance: Advance) -> list[Any]:
        """Finished futures, in order. When a worker dies its tasks run again, even those whose results it held."""
        client, name, reported = self._client, f"tokenmill-{uuid.uuid4().hex}", [0] * len(groups)

        def on_report(event: tuple[float, tuple[int, int]]) -> None:
            number, done = event[1]
            advance(max(done - reported[number], 0))  # A task that runs again starts from 0.
            reported[number] = max(done, reported[number])

        client.subscribe_topic(name, on_report)
        packed, shared = zlib.compress(pickle.dumps(task), 1), []
        # Tasks that share data start on the worker that has it, so a small task goes with each. A large one is a task
        # of its own rather than scattered data, which would die with its worker.
        if len(packed) > SMALL_TASK_BYTES:
            shared = [packed := client.submit(bytes, packed, key=f"{name}-task")]
        submit = partial(client.submit, worker.run_task, name, worker.CODE_VERSION, packed)
        futures = [submit(at, pickle.dumps((own, self._resources)), key=(name, at)) for at, own in enumerate(groups)]
        try:
            self.wait(futures)
        except BaseException:
            with suppress(Exception):
                client.cancel([*futures, *shared])
            raise
        finally:
            with suppress(Exception):  # The cluster may be gone, and the first error says so.
                client.run(worker.stop, name, on_error="ignore", callback_timeout=2 * worker.STOP_SECONDS)
                client.unsubscribe_topic(name)
        return futures

    def wait(self, futures: Sequence[Any], holders: Sequence[str] = ()) -> None:
        """Returns when all are finished. Raises as soon as one fails, or one of the workers `holders` is gone."""
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(ended.put)
        remaining = len(futures)
        while remaining:
            try:
                future = ended.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self._client.status != "running":
                    raise worker.cancelled_error() from None
                if holders and not self._client.nthreads().keys() >= set(holders):
                    raise _WorkerLost from None
                continue
            remaining -= 1
            if future.status in ("error", "cancelled"):
                self.gather([future])

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Their results, with the cluster's own failures put plainly."""
        import distributed

        try:
            return list(self._client.gather(list(futures)))
        except distributed.KilledWorker as error:
            raise TokenmillError(
                "workers died several times on one piece of work, most likely for lack of memory; "
                "see their logs, give each thread more memory, and rerun"
            ) from error
        except Exception as error:
            if isinstance(error, CancelledError | distributed.client.FuturesCancelledError):
                raise worker.cancelled_error() from error
            if self._client.status != "running":
                raise worker.cancelled_error() from error
            raise


class _DaskResults:
    """The results of a round. Each may lie on its worker's own disk, so whatever reads it is pinned there."""

    def __init__(self, cluster: Cluster, client: Any, results: list[Any], threads: int) -> None:
        cluster.wait(results)
        self._cluster, self._submit, self._results = cluster, partial(client.submit, pure=False), results
        self._at_once = min(2 * threads, MAX_REDUCTIONS)
        found = client.who_has(results)
        self._holders = [holder for result in results for holder in found.get(result.key, [])[:1]]
        if len(self._holders) < len(results):
            raise _WorkerLost

    def map(self, function: Callable[[Any], Any]) -> list[Any]:
        return self._gather(self._submit_to_holders(function))

    def reduce(self, parts: Sequence[Callable[[Any], Any]], combine: Callable[[list[Any]], Any]) -> Iterator[Any]:
        for first in range(0, len(parts), self._at_once):
            taken = map(self._submit_to_holders, parts[first : first + self._at_once])
            yield from self._gather([self._submit(combine, each) for each in taken])

    def _submit_to_holders(self, function: Callable[[Any], Any]) -> list[Any]:
        pairs = zip(self._results, self._holders, strict=True)
        return [self._submit(function, result, workers=[holder]) for result, holder in pairs]

    def _gather(self, futures: list[Any]) -> list[Any]:
        self._cluster.wait(futures, self._holders)
        return self._cluster.gather(futures)


def _group_shards(shards: list[tuple[int, Shard]], threads: int, task_bytes: int) -> list[Shards]:
    """Groups shards into tasks of about equal size, up to `task_bytes` if a shard allows, as many for each thread."""
    ends = list(accumulate(task_bytes if shard.size is None else shard.size + 1 for _, shard in shards))
    count = threads * -(-ends[-1] // (threads * task_bytes))
    middles = [(begin + end) // 2 for begin, end in pairwise([0, *ends])]
    edges = [bisect_left(middles, ends[-1] * task // count) for task in range(min(count, len(shards)))]
    edges = sorted({*(edges if count < len(shards) else range(len(shards))), len(shards)})
    return [dict(shards[first:stop]) for first, stop in pairwise(edges)]
