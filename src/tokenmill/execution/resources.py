"""How a job runs: its threads, its memory budget and its cluster. None of them changes its result."""

import ctypes
import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError, UsageError, local_path, require_integer

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # The parameters of glibc's mallopt.
_USUAL_BYTES = 128 << 10
_KEPT_BYTES = 32 << 20  # The highest that glibc would go if left alone.

MIB = 1 << 20
PROCESS_BYTES = 250 * MIB  # The interpreter and its libraries, and a tokenizer of the usual size,
TOKENIZER_BYTES = 130 * MIB  # which is this.
THREAD_BYTES = 32 * MIB  # One thread's batch of BATCH_BYTES, and its scratch arrays.
THREADS_SHARE = 0.55  # Of what the process leaves of the budget. Fewer threads run if they would take more.
LEAST_SPARE = 32 * MIB  # Tables with less hold so few words that a job takes several times as long.
WAITING_BYTES = 64 * MIB  # For each thread: results that are ready before their turn, with their whole buffers.
MIN_MEMORY = 400 * MIB
DEFAULT_SHARE = 0.8  # Of the machine's or the cgroup's limit.
MAX_THREADS = 1024
BATCH_BYTES = 2 * MIB
MAX_BATCH_SCALE = 8
SOURCE_PER_SCALE = 100 * MIB
BATCHES_PER_THREAD = 10
SHARD_BYTES = 128 * MIB  # Of the source.
PROCESS_BATCHES = 10  # What a process of the pool holds, besides its libraries.
QUEUED_WRITES = 8  # Disks take writes unevenly. With fewer, the threads wait through each slow spell.
MORE_WRITES = 24  # At most: one for each SPARE_PER_WRITE. Its buffer is touched only when the disk falls behind.
SPARE_PER_WRITE = 128 * MIB

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def keep_freed_memory(keep: bool) -> None:
    """Dask tells its workers' allocator to return freed memory at once. Then every batch pays for its pages afresh.

    This lifts that setting for the whole process, or puts it back. It does nothing where the setting was not made.
    """
    given = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if sys.platform == "linux" and given.isdigit() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_TRIM_THRESHOLD, 2 * _KEPT_BYTES if keep else int(given))
        mallopt(_MMAP_THRESHOLD, _KEPT_BYTES if keep else _USUAL_BYTES)


def release_freed_memory() -> None:
    """Each thread's heap, and Arrow's, keep what was freed in them, where the next step of a job could not use it."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@dataclass(frozen=True)
class Resources:
    """What a job may spend, and the sizes that it works in. Tests shrink these to reach rare paths.

    No field changes a result, except that the sizes of shards and parts decide where a token store's files end.
    """

    threads: int
    memory: int
    batch_bytes: int = BATCH_BYTES
    reserved_bytes: int = 0  # For large things that the job keeps.
    reader_bytes: int = 0  # The part of that which is for the piece that is being read.
    processes: int = 0  # The most that may convert rows in Python,
    process_bytes: int = 0  # and what is reserved for each.
    shard_bytes: int = SHARD_BYTES
    write_bytes: int = 4 * MIB  # Of one write to a store.
    part_tokens: int = 1 << 27  # A part of a store ends with the first document that takes it to either limit.
    part_documents: int = 1 << 21
    checkpoint_seconds: float = 60.0
    scratch: Path | None = None  # For temporary files, if not the cache folder.

    @classmethod
    def of(cls, threads: int | None = None, memory: "int | str | Resources | None" = None) -> "Resources":
        """Checks the user's options and fills in the machine's defaults. Ready-made resources are taken as they are."""
        threads = None if threads is None else require_integer("threads", threads, maximum=MAX_THREADS)
        if isinstance(memory, Resources):
            return replace(memory, threads=threads or memory.threads)
        budget = int(available_memory() * DEFAULT_SHARE) if memory is None else parse_size(memory)
        if memory is not None and budget < MIN_MEMORY:
            raise UsageError(f"--memory {memory!r} is less than tokenmill needs to run; give at least 400M")
        return cls(threads or available_cores(), budget)._limit_threads()

    def reserve(self, nbytes: int, what: str, later: int = 0) -> "Resources":
        """Reserves memory for something large that the job keeps, such as a tokenizer, and returns what is left.

        Raises if that is too little, and names a budget that also has room for what the job will need `later`.
        """
        rest = replace(self, reserved_bytes=self.reserved_bytes + nbytes)
        if rest.free < min(THREAD_BYTES, self.free):
            raise TokenmillError(
                f"{what} needs more memory than the {self.memory // MIB}M allowed; "
                f"give --memory {(self.memory - rest.free + THREAD_BYTES + LEAST_SPARE + later) // MIB + 1}M"
            )
        return rest._limit_threads()

    def try_reserve(self, nbytes: int) -> "Resources":
        """Reserves memory for something that the job may need, as far as that leaves one thread and its tables."""
        taken = min(nbytes, self.free - THREAD_BYTES - LEAST_SPARE)
        reserved = max(self.reserved_bytes, TOKENIZER_BYTES) + taken
        return replace(self, reserved_bytes=reserved)._limit_threads() if taken > 0 else self

    def _limit_threads(self) -> "Resources":
        return replace(self, threads=max(1, min(self.threads, int(self.free * THREADS_SHARE) // THREAD_BYTES)))

    @property
    def free(self) -> int:
        """The bytes for threads and tables."""
        return self.memory - PROCESS_BYTES - max(self.reserved_bytes - TOKENIZER_BYTES, 0)

    def for_source(self, size: int) -> "Resources":
        """Enlarges the batches, as far as memory allows and `size` bytes of source still keep every thread busy.

        Python takes about a millisecond for a batch of any size, and only one thread at a time can run it. But
        larger batches touch more memory, once. The sum of both costs is least if they grow as the root of the source.
        """
        affordable = self.free // (4 * self.threads * THREAD_BYTES)
        scale = min(size // (self.threads * BATCHES_PER_THREAD * BATCH_BYTES), affordable, MAX_BATCH_SCALE)
        scale = min(scale, 1 + math.isqrt(size // SOURCE_PER_SCALE))
        return replace(self, batch_bytes=self.batch_bytes * max(scale, 1))

    def with_processes(self, library_bytes: int, least: int = 2) -> "Resources":
        """Reserves up to half of the spare memory for processes that each load `library_bytes`, unless that is 0.

        Smaller batches are better than fewer processes. One alone gains only if other tasks share this one's GIL.
        """
        if not library_bytes:
            return self
        wanted, each = min(self.threads, available_cores()), library_bytes + PROCESS_BATCHES * self.batch_bytes
        count = min(wanted, self.spare // 2 // each)
        if count < wanted and self.batch_bytes >= 2 * BATCH_BYTES:
            return replace(self, batch_bytes=self.batch_bytes - BATCH_BYTES).with_processes(library_bytes, least)
        return replace(self, processes=count, process_bytes=each) if count >= least else self

    @property
    def spare(self) -> int:
        """The bytes left for a job's own tables, over all threads."""
        of_threads = self.threads * THREAD_BYTES * -(-self.batch_bytes // BATCH_BYTES)
        return max(self.free - of_threads - self.processes * self.process_bytes, 0)

    @property
    def reader_limit(self) -> int:
        """The most that one piece's readers may hold: their own, half of the spare, and what no tokenizer has taken.

        Processes do not lower it, since they end when a reader needs their memory.
        """
        spare = self.spare + self.processes * self.process_bytes
        return self.reader_bytes + spare // 2 + max(TOKENIZER_BYTES - self.reserved_bytes, 0)

    def budget_for_reader(self, size: int, foreseen: int) -> int:
        """A budget whose `reader_limit` is `size` at least, however many threads it lets run.

        The `foreseen` bytes are set aside before threads are counted. Any more must fit in what the threads leave.
        """
        own = max(foreseen, self.reader_bytes)
        least = self.memory - self.free + own - self.reader_bytes + THREAD_BYTES + LEAST_SPARE
        return least + math.ceil(2 * max(size - own, 0) / (1 - THREADS_SHARE))

    @property
    def waiting_bytes(self) -> int:
        return min(self.threads * WAITING_BYTES, self.spare // 10)

    @property
    def queued_writes(self) -> int:
        """How many writes may wait for the disk before the threads do."""
        return QUEUED_WRITES + self.threads // 2 + min(self.spare // SPARE_PER_WRITE, MORE_WRITES)


def parse_size(size: int | str) -> int:
    """Bytes in a size such as `512M`, `2G` or `1.5 GiB`. Units are powers of 1,024, as schedulers count them."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", str(size).strip().upper())
    if not match:
        raise UsageError(f"--memory {size!r} is not a size; write it like 512M or 2G")
    return int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " ")))


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [limit.split() for limit in _cgroup_values("", "cpu.max")]
    version_1 = (_cgroup_values("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += map(list, zip(*version_1, strict=False))
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def available_memory() -> int:
    machine = 8 << 30  # Where the system does not say.
    with suppress(AttributeError, ValueError):
        machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _cgroup_values("", "memory.max") + _cgroup_values("memory", "memory.limit_in_bytes")
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroup_values(controller: str, name: str) -> list[str]:
    """The file `name` of this process's cgroup and of each one above it. Version 2 has the controller ``""``."""
    values = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                files = (_CGROUPS / controller / folder / name for folder in (own, *own.parents))
                values += [file.read_text().strip() for file in files if file.exists()]
    return values


@dataclass(frozen=True)
class RunOptions:
    resources: Resources
    cluster: Any = None  # A Dask scheduler's address, or a `distributed.Client`.
    work_dir: Path | None = None

    @classmethod
    def of(
        cls, threads: int | None, memory: int | str | None, cluster: Any = None, work_dir: object = None
    ) -> "RunOptions":
        """Checks what the user gave."""
        folder = None if work_dir is None else local_path("work_dir", work_dir)
        return cls(Resources.of(threads, memory), cluster, folder)
