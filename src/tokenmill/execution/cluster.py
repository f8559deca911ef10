"""Running a function over many items on a Dask cluster."""

import pickle
import queue
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.allocator import keep_freed_memory
from tokenmill.execution.resources import MIN_MEMORY, Resources, available_memory
from tokenmill.version import __version__

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]
Work = Callable[[Item, Resources, Advance], Result]

CONNECT_SECONDS = 10
POLL_SECONDS = 0.2
REPORT_SECONDS = 0.5
STOP_SECONDS = 1.0  # How long a failed job waits for its running tasks to stop.
SMALL_WORK_BYTES = 4096
WORKER_SHARE = 0.6  # Of a worker's memory limit. Dask starts spilling there, and later pauses and kills the worker.


@contextmanager
def connect(cluster: Any) -> Iterator["Workers"]:
    """The workers behind a scheduler's address or a `distributed.Client`, once there is one at least."""
    try:
        import distributed
    except ImportError as error:
        raise TokenmillError("a cluster needs Dask; install it with: pip install 'tokenmill[dask]'") from error
    if isinstance(cluster, distributed.Client):
        if cluster.status != "running":
            raise UsageError("the Dask client given as cluster= is closed; connect a new one")
        yield Workers(cluster)
        return
    if not isinstance(cluster, str) or not cluster.strip():
        raise UsageError(f"cluster must be a scheduler's address or a distributed.Client, not {cluster!r}")
    try:
        with progress.phase(f"connecting to {cluster}"):
            client = distributed.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise TokenmillError(
            f"cannot reach a Dask scheduler at {cluster} ({_one_line(error)}); give the address that it prints"
        ) from error
    try:
        yield Workers(client)
    finally:
        client.close()


class Workers:
    def __init__(self, client: Any) -> None:
        self.client = client
        with progress.phase("waiting for the cluster's first worker"):
            while not client.nthreads():
                time.sleep(POLL_SECONDS)

        def installed_version() -> str | None:  # Nested, so that it is sent whole to a worker that lacks this module.
            try:
                import tokenmill
            except ImportError:
                return None
            return tokenmill.__version__

        for worker, version in client.run(installed_version, on_error="ignore").items():
            _require_version(worker, version, __version__)

    def require(self, check: Callable[[], object], what: str) -> None:
        """Runs `check` once on every worker. If it raises there, the error says that the worker cannot do `what`."""
        for worker, failure in self.client.run(_failure_of, check, on_error="ignore").items():
            if failure:
                raise TokenmillError(
                    f"worker {worker} cannot {what} ({failure}); "
                    "every worker must see it under the same path or URL, with the same access"
                )

    def map(self, work: Work[Item, Result], items: Sequence[Item], phase: progress.Phase) -> list[Result]:
        """The results of `run`, brought here."""
        return self.gather(self.run(work, items, phase))

    def run(self, work: Work[Item, Result], items: Sequence[Item], phase: progress.Phase) -> list[Any]:
        """Calls `work(item, resources, advance)` on the workers. Returns finished futures, in the order of the items.

        `work` is pickled once, and the threads of a worker share one copy, so it may keep tables between items. Each
        call has one thread, and that thread's share of its worker's memory. `advance` moves `phase`, and raises if the
        job has failed. When a worker dies, its items are run again, even finished ones whose results it held.
        """
        job, reported = f"tokenmill-{uuid.uuid4().hex}", [0] * len(items)

        def on_report(event: tuple[float, tuple[int, int]]) -> None:
            number, done = event[1]
            phase.advance(max(done - reported[number], 0))  # An item that runs again starts from 0.
            reported[number] = max(done, reported[number])

        client = self.client
        client.subscribe_topic(job, on_report)
        packed, shared = zlib.compress(pickle.dumps(work), 1), []
        # Tasks that share data start on the worker that has it, so small work goes with each. Large work is a task
        # rather than scattered data, which would die with its worker.
        if len(packed) > SMALL_WORK_BYTES:
            shared = [packed := client.submit(bytes, packed, key=f"{job}-work")]
        futures = [
            client.submit(_run, job, __version__, packed, number, pickle.dumps(item), key=(job, number))
            for number, item in enumerate(items)
        ]
        try:
            self.wait(futures)
        except BaseException:
            with suppress(Exception):
                client.cancel([*futures, *shared])
            raise
        finally:
            with suppress(Exception):  # The cluster may be gone, and the first error says so.
                client.run(_stop, job, on_error="ignore", callback_timeout=2 * STOP_SECONDS)
                client.unsubscribe_topic(job)
        return futures

    def wait(self, futures: Sequence[Any]) -> None:
        """Returns when all are finished, and raises as soon as one fails."""
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(ended.put)
        remaining = len(futures)
        while remaining:
            try:
                future = ended.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self.client.status != "running":
                    raise _lost() from None
                continue
            remaining -= 1
            if future.status in ("error", "cancelled"):
                self.gather([future])

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Their results, with the cluster's own failures put plainly."""
        from distributed import KilledWorker
        from distributed.client import FuturesCancelledError

        try:
            return list(self.client.gather(list(futures)))
        except KilledWorker as error:
            raise TokenmillError(
                "workers died several times on one piece of work, most likely for lack of memory; "
                "see their logs, give each thread more memory, and rerun"
            ) from error
        except (CancelledError, FuturesCancelledError) as error:
            raise _lost() from error
        except Exception as error:
            if self.client.status != "running":
                raise _lost() from error
            raise


def _lost() -> TokenmillError:
    return TokenmillError("the Dask scheduler went away or cancelled the job; rerun to go on from what is finished")


def _require_version(worker: str, found: str | None, wanted: str) -> None:
    if found != wanted:
        has = f"tokenmill {found}" if found else "no tokenmill"
        raise TokenmillError(f"worker {worker} has {has}, and this process has {wanted}; install that on every worker")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


# The rest runs on the workers.


@dataclass
class _Job:
    work: Work[Any, Any]
    stopped: bool = False
    running: set[int] = field(default_factory=set)


_jobs: dict[str, _Job] = {}
_loading = threading.Lock()


async def _failure_of(check: Callable[[], object]) -> str | None:
    import asyncio

    try:
        await asyncio.to_thread(check)  # The worker's event loop must go on sending heartbeats.
    except Exception as error:
        return _one_line(error)
    return None


async def _stop(name: str) -> None:
    """Frees a job's tables, and lets its tasks close their files before the driver reports an error."""
    import asyncio

    if job := _jobs.pop(name, None):
        job.stopped = True
        deadline = time.monotonic() + STOP_SECONDS
        while job.running and time.monotonic() < deadline:
            await asyncio.sleep(STOP_SECONDS / 50)
        keep_freed_memory(bool(_jobs))


def _run(name: str, version: str, packed: bytes, number: int, item: bytes) -> Any:
    from distributed import get_worker

    worker = get_worker()
    _require_version(worker.address, __version__, version)  # It may have joined after the check.
    with _loading:
        if name not in _jobs:
            for other, idle in list(_jobs.items()):
                if not idle.running:  # Its driver may have been killed. If not, it is loaded again.
                    _jobs.pop(other, None)
        job = _jobs.get(name) or _jobs.setdefault(name, _Job(pickle.loads(zlib.decompress(packed))))
        job.running.add(number)
        keep_freed_memory(True)
    task, done, reported_at = worker.state.tasks[name, number], 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, reported_at
        if job.stopped or task.state == "cancelled":  # Dask cannot end a thread, even when the driver is gone.
            raise _lost()
        done += amount
        if time.monotonic() - reported_at > REPORT_SECONDS:
            reported_at = time.monotonic()
            worker.log_event(name, (number, done))

    limit = worker.memory_manager.memory_limit or available_memory()
    share = max(int(limit * WORKER_SHARE) // worker.state.nthreads, MIN_MEMORY)
    try:
        return job.work(pickle.loads(item), Resources.of(1, share), advance)
    finally:
        job.running.discard(number)
        worker.log_event(name, (number, done))
