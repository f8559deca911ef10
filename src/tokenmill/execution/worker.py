"""What runs on a Dask worker."""

import asyncio
import gc
import pickle
import sys
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.execution.jobs import WorkerTask, resources_for_shards
from tokenmill.execution.processes import process_pool
from tokenmill.execution.resources import MIN_MEMORY, available_memory, keep_freed_memory
from tokenmill.version import __version__

_unguarded = sys._current_frames
_pausing = threading.RLock()  # Or one caller could switch the collector back on under another.

REPORT_SECONDS = 0.5
STOP_SECONDS = 1.0  # How long a failed job waits for its running tasks to stop.
WORKER_SHARE = 0.6  # Of a worker's memory limit. Dask starts spilling there, and later pauses and kills the worker.


def guard_profiler() -> None:
    """Keeps Dask's profiler from freezing this process under Python 3.11, by pausing garbage collection for it.

    The profiler calls `sys._current_frames` many times a second. That holds the lock on the list of threads while it
    allocates, and before Python 3.12 any allocation may start the garbage collector. If the collector then needs that
    lock, or hands the GIL to a thread that is starting or ending, all threads wait for ever (CPython's issue 106883).
    """
    if sys.version_info < (3, 12):
        sys._current_frames = _current_frames


def _current_frames() -> dict[int, FrameType]:
    with _pausing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return _unguarded()
        finally:
            if was_enabled:
                gc.enable()


def _describe_code() -> str:
    """The release and a checksum of its source, since two installs from git can differ under one release number."""
    package, checksum = Path(__file__).parents[1], xxhash.xxh3_64()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        checksum.update(name.encode() + (package / name).read_bytes().replace(b"\r\n", b"\n"))
    return f"{__version__} (source {checksum.hexdigest()[:12]})"


CODE_VERSION = _describe_code()  # Taken at import: a worker that outlives an upgrade still runs the old code.


@dataclass
class _Job:
    task: WorkerTask
    stopped: bool = False
    running: set[int] = field(default_factory=set)


_jobs: dict[str, _Job] = {}
_loading = threading.Lock()


def cancelled_error() -> TokenmillError:
    return TokenmillError("the Dask scheduler went away or cancelled the job; rerun to go on from what is finished")


def require_version(worker: str, found: str | None, wanted: str) -> None:
    if found != wanted:
        has = f"tokenmill {found}" if found else "no tokenmill"
        raise TokenmillError(
            f"worker {worker} has {has}, and this process has {wanted}; install that on every worker, and restart them"
        )


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


async def run_check(check: Callable[[], object]) -> str | None:
    guard_profiler()
    try:
        await asyncio.to_thread(check)  # The worker's event loop must go on sending heartbeats.
    except Exception as error:
        return one_line(error)
    return None


async def stop(name: str) -> None:
    """Frees a job's tables, and lets its tasks close their files before the driver reports an error."""
    if job := _jobs.pop(name, None):
        job.stopped = True
        deadline = time.monotonic() + STOP_SECONDS
        while job.running and time.monotonic() < deadline:
            await asyncio.sleep(STOP_SECONDS / 50)
        keep_freed_memory(bool(_jobs))


def run_task(name: str, version: str, packed: bytes, number: int, shards: bytes) -> Any:
    """One thread does the shards, in its share of the memory. The threads of a worker share one copy of the task."""
    from distributed import get_worker

    guard_profiler()
    worker = get_worker()
    require_version(worker.address, CODE_VERSION, version)  # It may have joined after the check.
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
            raise cancelled_error()
        done += amount
        if time.monotonic() - reported_at > REPORT_SECONDS:
            reported_at = time.monotonic()
            worker.log_event(name, (number, done))

    limit = worker.memory_manager.memory_limit or available_memory()
    share = max(int(limit * WORKER_SHARE) // worker.state.nthreads, MIN_MEMORY)
    numbered, sizes = pickle.loads(shards)
    resources = replace(sizes, threads=1, memory=share, scratch=Path(worker.local_directory))
    try:
        resources = resources_for_shards(resources, numbered)
        if worker.state.nthreads > 1:
            resources = resources.with_processes(max(shard.process_bytes for shard in numbered.values()), least=1)
        with process_pool(resources, numbered.values()):
            return job.task(numbered, resources, advance)
    finally:
        job.running.discard(number)
        worker.log_event(name, (number, done))
