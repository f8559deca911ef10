"""Writing shards' ids as `.bin`/`.idx` parts, each with a receipt from which a later run can go on."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import xxhash

from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import Pool
from tokenmill.storage.direct import Buffers, DirectWriter
from tokenmill.storage.files import writing
from tokenmill.storage.folders import Folder
from tokenmill.store.manifest import UNFINISHED, Part, part_name, seal, unseal
from tokenmill.store.megatron import index_bytes
from tokenmill.types import Array, Bytes, Int64s

INDEX_RUN = 1 << 17


@dataclass
class Stored:
    """What is safely written of one shard of the corpus."""

    parts: list[Part] = field(default_factory=list)
    tallies: dict[str, int] = field(default_factory=dict)  # What was found in those parts, such as unknown tokens.
    # These two are known once the whole shard is written.
    ledger: dict[str, int] | None = None  # What was read.
    file_ends: list[int] = field(default_factory=list)  # For each file that ends in it, its documents up to there.


def receipt_name(shard: int, number: int) -> str:
    return f"{UNFINISHED}/{part_name(shard, number)}.json"


def stored_of(folder: Folder, job: str, shard: int, is_sound: Callable[[Part], bool]) -> Stored:
    """Follows a shard's receipts as far as they, and the parts that they vouch for, are sound."""
    stored = Stored()
    while stored.ledger is None:
        name = receipt_name(shard, len(stored.parts))
        try:
            receipt = unseal(folder.read(name), f"{folder}/{name}")
        except FileNotFoundError:
            break
        if receipt is None or receipt["job"] != job or "tallies" not in receipt:
            break
        parts = [Part(*part) for part in receipt["parts"]]
        if not all(map(is_sound, parts)):
            break
        stored = Stored(stored.parts + parts, receipt["tallies"], receipt["ledger"], receipt["file_ends"])
    return stored


def write_index(folder: Folder, part: str, runs: Callable[[], Iterable[Int64s]], dtype: str) -> tuple[int, str]:
    """Writes the `.idx` file for some runs of lengths, and gives its size and checksum."""
    checksum = xxhash.xxh3_64()
    with folder.create(f"{part}.idx") as file:
        for piece in index_bytes(runs, dtype):
            file.write(piece)
            checksum.update(piece)
        return file.tell(), checksum.hexdigest()


class _OpenPart:
    """A thread of its own waits for the disk, and then for the upload, so that no thread that encodes does."""

    def __init__(self, folder: Folder, name: str, buffers: Buffers, has_masks: bool) -> None:
        self._folder, self._name = folder, name
        self._closing = ExitStack()
        file = self._closing.enter_context(folder.create(f"{name}.bin"))
        self.thread = Pool(1)
        self._file = DirectWriter(file, buffers, self.thread.submit)
        self._checksum = xxhash.xxh3_64()
        self._lengths = bytearray()  # One buffer, since a batch may hold a single document.
        self.documents = self.tokens = 0
        self._masks = self._closing.enter_context(folder.create(f"{name}.mask")) if has_masks else None
        self._mask_checksum = xxhash.xxh3_64()

    def append(self, ids: Array, lengths: Int64s, mask: Bytes | None) -> None:
        if self._masks and mask is not None:
            with writing(f"{self._folder}/{self._name}.mask"):
                self._masks.write(mask.data)
            self._mask_checksum.update(mask.data)
        with writing(f"{self._folder}/{self._name}.bin"):
            self._file.append(ids)
        self._checksum.update(ids.data)
        self._lengths += lengths.data
        self.documents += len(lengths)
        self.tokens += len(ids)

    def seal(self, dtype: str) -> Part:
        with self._closing, writing(f"{self._folder}/{self._name}.bin"):
            self._file.finish()
        lengths = np.frombuffer(self._lengths, np.int64)
        runs = np.split(lengths, range(INDEX_RUN, len(lengths), INDEX_RUN))
        size, checksum = write_index(self._folder, self._name, lambda: runs, dtype)
        masks = self._mask_checksum.hexdigest() if self._masks else None
        return Part(self._name, self.documents, self.tokens, size, self._checksum.hexdigest(), checksum, masks)

    def close(self) -> None:
        """Waits for its thread, and deletes the file unless it was sealed."""
        with suppress(Exception), self._closing, self.thread:  # Closing flushes, which fails again on a full disk.
            raise InterruptedError


class StoreWriter:
    """What the writers of all shards share. Leaving its block waits until every full part is sealed."""

    def __init__(self, folder: Folder, job: str, dtype: str, resources: Resources, first_shard: int = 0) -> None:
        self.first_shard = first_shard  # The number that the job's first shard has in the names of parts.
        self.folder, self.job, self.dtype, self.resources = folder, job, dtype, resources
        self._buffers = Buffers(resources.write_bytes, resources.queued_writes)
        self._open: set[_OpenPart] = set()
        self._sealing: deque[tuple[_OpenPart, Future[None]]] = deque()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._wait(0)
        finally:
            for part in self._open:
                part.close()

    def open(self, name: str, has_masks: bool) -> _OpenPart:
        self._open.add(part := _OpenPart(self.folder, name, self._buffers, has_masks))
        return part

    def seal_later(self, part: _OpenPart, call: Callable[[], None]) -> Future[None]:
        """Full parts may wait for the disk, one for each thread and one more, before the work waits for them."""
        self._sealing.append((part, future := part.thread.submit(call)))
        self._wait(self.resources.threads + 1)
        return future

    def _wait(self, allowed: int) -> None:
        with self._lock:
            while self._sealing and (len(self._sealing) > allowed or self._sealing[0][1].done()):
                part, future = self._sealing.popleft()
                future.result()
                part.close()
                self._open.remove(part)


class ShardWriter:
    """Goes on after what `stored` holds, and has brought it up to date by the time that `store` is closed."""

    def __init__(self, store: StoreWriter, shard: int, stored: Stored) -> None:
        self._store, self._shard, self._stored = store, shard, stored
        self._number, self._tallies = len(stored.parts), Counter(stored.tallies)
        self._tokens = sum(part.tokens for part in stored.parts)
        self._part: _OpenPart | None = None
        self._sealed: Future[None] | None = None  # Of the part before.
        self._open_document = 0  # The ids so far of a document that comes in fragments.

    @property
    def totals(self) -> dict[str, int]:
        """The shard's tokens and tallies so far."""
        return {**self._tallies, "tokens": self._tokens}

    def add(
        self, ids: Array, lengths: Int64s, tallies: Mapping[str, Int64s], continues: bool, mask: Bytes | None = None
    ) -> None:
        """Appends a batch: its ids, their `mask` if they have one, and each document's length and tallies."""
        self._tokens += len(ids)
        if continues:
            self._current(mask is not None).append(ids, lengths[:0], mask)
            self._open_document += len(ids)
            self._tally(tallies, 0, len(lengths))
            return
        limits, done = self._store.resources, 0
        while len(lengths):
            part = self._current(mask is not None)
            taken = lengths[: limits.part_documents - part.documents]
            size, room = int(taken.sum()), limits.part_tokens - part.tokens
            if size >= room:
                taken = taken[: int(np.searchsorted(taken.cumsum(), room)) + 1]
                size = int(taken.sum())
            head, mask = (None, None) if mask is None else (mask[:size], mask[size:])
            part.append(ids[:size], taken + self._open_document if self._open_document else taken, head)
            self._tally(tallies, done, done + len(taken))
            ids, lengths, done, self._open_document = ids[size:], lengths[len(taken) :], done + len(taken), 0
            if part.tokens >= limits.part_tokens or part.documents >= limits.part_documents:
                self.end(None)

    def end(self, ledger: dict[str, int] | None, file_ends: Sequence[int] = ()) -> None:
        """Ends the part, and with a `ledger` the shard."""
        part, self._part = self._part, None
        found = Stored([], dict(+self._tallies), ledger, list(file_ends))
        write = partial(self._write_receipt, self._number, part, self._sealed, found)
        self._number += 1
        if part:
            self._sealed = self._store.seal_later(part, write)
        else:
            write()

    def _tally(self, tallies: Mapping[str, Int64s], first: int, stop: int) -> None:
        for name, counts in tallies.items():
            self._tallies[name] += int(counts[first:stop].sum())

    def _current(self, has_masks: bool) -> _OpenPart:
        store = self._store
        self._part = self._part or store.open(part_name(store.first_shard + self._shard, self._number), has_masks)
        return self._part

    def _write_receipt(self, number: int, part: _OpenPart | None, earlier: Future[None] | None, found: Stored) -> None:
        parts = [part.seal(self._store.dtype)] if part else []
        if earlier:
            earlier.result()
        receipt = {"job": self._store.job, **vars(found), "parts": [part.values for part in parts]}
        self._store.folder.write(receipt_name(self._shard, number), seal(receipt))
        stored = self._stored
        stored.parts += parts
        stored.tallies, stored.ledger, stored.file_ends = found.tallies, found.ledger, found.file_ends
