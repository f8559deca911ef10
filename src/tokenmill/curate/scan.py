"""One pass over the ids of all documents, on this machine's threads or on a cluster, which a later run can resume."""

import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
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
TASK_BATCHES = 32  # In one task on a cluster.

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
    documents: Documents, work: Work, dtype: Any, options: RunOptions, name: str, key: str = ""
) -> Generator[Array]:
    """Yields `work` of each batch, in order, as the phase `name`. Closing the generator stops the scan.

    `work` gives a flat array of `dtype`. Any thread may call it, and for a cluster it must pickle. Where batches end
    depends on the budget, so what it says of a document must not depend on the others in its batch.

    With a `key`, which stands for all that `work` depends on, results go to a checkpoint until the scan has ended.
    """
    with progress.phase(name, documents.tokens, "tokens") as phase:

        def go_on(first: int) -> Iterator[tuple[int, Array]]:
            batches = cut_batches(documents, options.resources, first)
            for batch, result in map_batches(work, batches, options):
                phase.advance(batch.start + batch.tokens - phase.done)
                yield batch.first + len(batch), result

        if key:
            yield from _with_checkpoint(digest(f"{CODE_VERSION} {documents.identity} {key}".encode()), go_on, dtype)
        else:
            yield from (result for _, result in go_on(0))


def cut_batches(documents: Documents, resources: Resources, first: int = 0) -> Iterator[IdBatch]:
    """The documents from `first` on."""
    limit = max(resources.for_source(documents.tokens * ID_BYTES).batch_bytes // ID_BYTES, 1)
    documents.read([(0, min(documents.tokens, 1))])  # A view makes its index now, and not once in each thread.
    before = tokens = 0
    for lengths in documents.lengths(RUN):
        offsets = np.concatenate([[0], lengths.cumsum()])
        sizes, at = offsets + np.arange(len(offsets)) * DOCUMENT_TOKENS, max(first - before, 0)
        while at < len(lengths):
            stop = max(int(sizes.searchsorted(sizes[at] + limit, "right")) - 1, at + 1)
            yield IdBatch(documents, before + at, tokens + offsets.item(at), offsets[at : stop + 1] - offsets[at])
            at = stop
        before, tokens = before + len(lengths), tokens + offsets.item(-1)


def map_batches(work: Work, batches: Iterable[IdBatch], options: RunOptions) -> Iterator[tuple[IdBatch, Array]]:
    """Each batch with its result, in order."""
    with closing(ordered_map(partial(_pair, work), batches, options.resources.threads)) as results:
        yield from results


def _pair(work: Work, batch: IdBatch) -> tuple[IdBatch, Array]:
    return batch, work(batch)


def _with_checkpoint(name: str, go_on: Callable[[int], Iterable[tuple[int, Array]]], dtype: Any) -> Iterator[Array]:
    """The results that an earlier run saved, then the rest, which are appended to the file as they pass."""
    path, done = cache_folder() / "scans" / name, 0
    with exclusively(path.with_suffix(".lock"), path):
        with writing(path):
            file = path.open("r+b" if path.exists() else "w+b", buffering=0)
        with file:
            while frame := _read_frame(file):
                done, content = frame
                yield np.frombuffer(content, dtype)
            for done_now, result in go_on(done):
                content = result.tobytes()
                with writing(path):
                    file.write(_FRAME.pack(done_now, len(content), xxh3_64_intdigest(content, done_now)) + content)
                yield result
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
