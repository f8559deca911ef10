"""One pass over the ids of all documents, on this machine's threads or on a cluster, which a later run can resume."""

import pickle
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill import progress
from tokenmill.execution.resources import Resources, RunOptions
from tokenmill.execution.threads import ordered_map
from tokenmill.execution.worker import CODE_VERSION
from tokenmill.files.local import cache_folder, exclusively, writing
from tokenmill.store.manifest import digest
from tokenmill.store.reader import Documents
from tokenmill.store.view import RUN
from tokenmill.types import Array, Ids, Int64s

ID_BYTES = 4
DOCUMENT_TOKENS = 32  # What a document adds to the size of its batch, so that a batch of empty ones ends too.
TASK_BATCHES, TASK_DOCUMENTS = 16, 1 << 14  # A task on a cluster ends at either.
TASK_BYTES = 1 << 24  # What the driver may hold for each of the tasks that run at once.

_FRAME = struct.Struct("<QQQ")  # In a checkpoint, before each result: the documents done, its bytes, and a checksum.


@dataclass(frozen=True, eq=False)
class IdBatch:
    """Consecutive whole documents, with their BOS and EOS. One that is longer than a batch comes alone."""

    documents: Documents
    first: int  # The index of its first document.
    start: int  # The position of its first id.
    offsets: Int64s  # From 0. Document `first + i` has the ids `offsets[i]` to `offsets[i + 1]`.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def tokens(self) -> int:
        return self.offsets.item(-1)

    def read(self, start: int = 0, stop: int | None = None) -> Ids:
        """A checked copy of its ids, or of some: a giant document need not be in memory at once."""
        stop = self.tokens if stop is None else min(stop, self.tokens)
        ids = self.documents.read([(self.start + start, stop - start)])
        return ids.view(np.uint32) if ids.itemsize == ID_BYTES else ids.astype(np.uint32)


Work = Callable[[IdBatch], Array]


def scan(
    documents: Documents,
    work: Work,
    dtype: Any,
    options: RunOptions,
    name: str,
    key: str = "",
    until: Callable[[Array], bool] = lambda _: False,
) -> Generator[Array]:
    """Yields `work` of each batch, in order, as the phase `name`. It ends early after a result that `until` is true of.

    `work` gives a flat array of `dtype`. Any thread may call it, and for a cluster it must pickle. Where batches end
    depends on the budget, so what it says of a document must not depend on the others in its batch.

    With a `key`, which stands for all that `work` depends on, results go to a checkpoint until the scan has ended.
    """
    with open_workers(documents, work, options) as workers, progress.phase(name, documents.tokens, "tokens") as phase:

        def go_on(done: int) -> Iterator[tuple[int, Array]]:
            batches = cut_batches(documents, options.resources, documents.lengths(RUN), skip=done)
            for batch, result in workers.map(batches):
                phase.advance(batch.start + batch.tokens - phase.done)
                yield batch.first + len(batch), result

        if key:
            yield from _with_checkpoint(
                digest(f"{CODE_VERSION} {documents.identity} {key}".encode()), go_on, dtype, until
            )
        else:
            yield from _up_to((result for _, result in go_on(0)), until)


def cut_batches(
    documents: Documents, resources: Resources, runs: Iterable[Int64s], first: int = 0, start: int = 0, skip: int = 0
) -> Iterator[IdBatch]:
    """`runs` has the lengths of the documents from `first`, whose ids begin at `start`. Skips those before `skip`."""
    limit = max(resources.for_source(documents.tokens * ID_BYTES).batch_bytes // ID_BYTES, 1)
    documents.read([(0, 0)])  # A view makes its index now, and not once in each thread.
    for lengths in runs:
        offsets = np.concatenate([[0], lengths.cumsum()])
        sizes, at = offsets + np.arange(len(offsets)) * DOCUMENT_TOKENS, max(skip - first, 0)
        while at < len(lengths):
            stop = max(int(sizes.searchsorted(sizes[at] + limit, "right")) - 1, at + 1)
            yield IdBatch(documents, first + at, start + offsets.item(at), offsets[at : stop + 1] - offsets[at])
            at = stop
        first, start = first + len(lengths), start + offsets.item(-1)


@dataclass(frozen=True)
class Workers:
    """Threads of this process, each of which runs a task of batches, or waits while a cluster does."""

    run: Callable[[list[IdBatch]], list[Array]]
    threads: int
    task_batches: int
    resources: Resources

    def share(self, users: int) -> "Workers":
        return replace(self, threads=-(-self.threads // users))

    def map(self, batches: Iterable[IdBatch]) -> Iterator[tuple[IdBatch, Array]]:
        """Each batch with its result, in order."""
        with closing(ordered_map(lambda task: (task, self.run(task)), self._group(batches), self.threads)) as done:
            for task, results in done:
                yield from zip(task, results, strict=True)

    def _group(self, batches: Iterable[IdBatch]) -> Iterator[list[IdBatch]]:
        task: list[IdBatch] = []
        for batch in batches:
            task.append(batch)
            if len(task) == self.task_batches or sum(map(len, task)) >= TASK_DOCUMENTS:
                yield task
                task = []
        yield from [task] if task else []


@contextmanager
def open_workers(documents: Documents, work: Work, options: RunOptions) -> Iterator[Workers]:
    resources = options.resources
    if options.cluster is None:
        yield Workers(lambda batches: list(map(work, batches)), resources.threads, 1, resources)
        return
    from tokenmill.execution.cluster import connect

    with connect(options.cluster, resources, []) as cluster:
        cluster.require(partial(_open_stores, pickle.dumps(documents)), f"read {documents.name}")
        with cluster.serving(partial(_run_task, documents, work)) as (call, threads):
            threads = min(2 * threads, max(resources.free // TASK_BYTES, 1))  # One task waits while another runs.
            yield Workers(
                lambda task: call([(at.first, at.start, at.offsets) for at in task]), threads, TASK_BATCHES, resources
            )


def _open_stores(pickled: bytes) -> None:
    pickle.loads(pickled)


def _run_task(documents: Documents, work: Work, batches: list[tuple[int, int, Int64s]]) -> list[Array]:
    return [work(IdBatch(documents, *batch)) for batch in batches]


def _up_to(results: Iterable[Array], until: Callable[[Array], bool]) -> Iterator[Array]:
    for result in results:
        yield result
        if until(result):
            return


def _with_checkpoint(
    name: str, go_on: Callable[[int], Iterable[tuple[int, Array]]], dtype: Any, until: Callable[[Array], bool]
) -> Iterator[Array]:
    """The results that an earlier run saved, then the rest, which are appended to the file as they pass."""
    path = cache_folder() / "scans" / name

    def results(file: BinaryIO) -> Iterator[Array]:
        saved = 0
        while frame := _read_frame(file):
            saved, content = frame
            yield np.frombuffer(content, dtype)
        for done, result in go_on(saved):
            content = result.tobytes()
            with writing(path):
                file.write(_FRAME.pack(done, len(content), xxh3_64_intdigest(content, done)) + content)
                file.flush()
            yield result

    with exclusively(path.with_suffix(".lock"), path):
        with writing(path):
            file = path.open("r+b" if path.exists() else "w+b")
        with file:
            yield from _up_to(results(file), until)
        with suppress(OSError):
            path.unlink()
            path.with_suffix(".lock").unlink()


def _read_frame(file: BinaryIO) -> tuple[int, bytes] | None:
    """Cuts off what a kill left half written."""
    start = file.tell()
    with suppress(struct.error, MemoryError, OverflowError):
        done, size, checksum = _FRAME.unpack(file.read(_FRAME.size))
        if xxh3_64_intdigest(content := file.read(size), done) == checksum:
            return done, content
    file.truncate(file.seek(start))
    return None
