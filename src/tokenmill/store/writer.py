"""Writes shards' documents as parts, each with a checkpoint from which a later run can go on."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash

from tokenmill.execution.resources import BATCH_BYTES, Resources
from tokenmill.execution.threads import Pool
from tokenmill.files.direct import Buffers, DirectWriter
from tokenmill.files.folders import Folder
from tokenmill.files.local import writing
from tokenmill.store.checksums import CheckedFile, ColumnWriter, CrcPages, crc_pages, locate_checksums
from tokenmill.store.columns import COLUMNS, IDS, KEPT, TOKEN
from tokenmill.store.manifest import (
    CHECKSUMS,
    INDEX,
    UNFINISHED,
    VERSION,
    Part,
    PartFile,
    digest,
    part_name,
    seal,
    unseal,
)
from tokenmill.store.megatron import index_bytes
from tokenmill.store.reader import Stream
from tokenmill.types import Int64s, Json

INDEX_RUN = 1 << 17


@dataclass
class Checkpoint:
    """What is safely written of one shard of the corpus. Its parts' rows count from the start of the shard."""

    parts: list[Part] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # What was found in those parts, such as unknown tokens.
    # The others are known once the whole shard is written.
    read: Json | None = None  # The statistics of reading it.
    file_ends: list[list[int]] = field(default_factory=list)  # For each file that ends in it, its documents and rows.
    schema: str | None = None  # Of the kept columns, as `encode_schema` gives it.

    @property
    def documents(self) -> int:
        return sum(part.documents for part in self.parts)

    @property
    def rows(self) -> int:
        return int(self.documents + (self.read or {}).get("filtered", 0))


def checkpoint_name(shard: int, number: int) -> str:
    return f"{UNFINISHED}/{part_name(shard, number)}.json"


def read_checkpoint(folder: Folder, job: str, shard: int, is_sound: Callable[[Part], bool]) -> Checkpoint:
    """Follows a shard's checkpoint files, one for each part, as far as they and their parts are sound."""
    found = Checkpoint()
    while found.read is None:
        name = checkpoint_name(shard, len(found.parts))
        try:
            record = unseal(folder.read(name), f"{folder}/{name}")
        except FileNotFoundError:
            break
        if record is None or record["job"] != job:
            break
        parts = [Part.parse(part, "uint8") for part in record["parts"]]
        if not all(map(is_sound, parts)):
            break
        found = Checkpoint(found.parts + parts, *(record[key] for key in ("counts", "read", "file_ends", "schema")))
    return found


def write_checksums_file(folder: Folder, part: str, pages: Mapping[str, Any]) -> PartFile:
    content = b"".join(pages[suffix] for suffix in sorted(pages))
    folder.write(f"{part}.{CHECKSUMS}", content)
    return PartFile(len(content), digest(content))


def widen_kept(folder: Folder, part: Part, checkpoint: str, schema: Any) -> Part:
    """Writes the kept columns of a part that is not yet published again, with the types of the whole job."""
    from tokenmill.store.kept import KeptFile, KeptWriter

    suffix, content = COLUMNS[KEPT].suffix, memoryview(folder.read(f"{part.name}.{CHECKSUMS}"))
    pages: dict[str, Any] = {each: content[place] for each, place in locate_checksums(part.files).items()}
    old = CheckedFile(folder, f"{part.name}.{suffix}", part.files[suffix], "delete it, and rerun")
    old.pages = pages[suffix].cast("I")
    with ExitStack() as closing:
        writer = KeptWriter(folder, old.name, closing)
        writer.write_tables((table for _, table in KeptFile(old).read_groups()), schema)
    files, pages[suffix] = part.files | {suffix: writer.checksummer.finish()}, writer.checksummer.pages
    part = replace(part, files=files | {CHECKSUMS: write_checksums_file(folder, part.name, pages)}, **writer.fields)
    if record := unseal(folder.read(checkpoint), checkpoint):
        folder.write(checkpoint, seal(record | {"parts": [part.to_json()]}))
    return part


class _IdsWriter(ColumnWriter):
    """Writes past the page cache, on the part's own thread."""

    _direct: DirectWriter | None = None

    def __init__(self, folder: Folder, name: str, closing: ExitStack, buffers: Buffers, thread: Pool) -> None:
        super().__init__(folder, name, closing)
        self._buffers, self._thread = buffers, thread

    def finish(self) -> None:
        if self._direct:
            with writing(self._place):
                self._direct.finish()

    def _write_to(self, file: BinaryIO, content: Any) -> None:
        self._direct = self._direct or DirectWriter(file, self._buffers, self._thread.submit)
        self._direct.append(content)


class _PartWriter:
    """A thread of its own waits for the disk, and then for the upload, so that no thread that encodes does."""

    def __init__(self, folder: Folder, name: str, buffers: Buffers, crc_pages: CrcPages) -> None:
        self._folder, self._name, self._closing, self.thread = folder, name, ExitStack(), Pool(1)
        ids = _IdsWriter(folder, f"{name}.{COLUMNS[IDS].suffix}", self._closing, buffers, self.thread)
        ids.checksummer.crc_pages = crc_pages
        self._columns: dict[str, ColumnWriter] = {IDS: ids}
        self._lengths = bytearray()  # One buffer, since a batch may hold a single document.
        self.documents = self.tokens = 0

    def append(self, tokens: int, lengths: Int64s, columns: Mapping[str, Stream]) -> None:
        for name, stream in columns.items():
            column = COLUMNS[name]
            for values in stream.take(tokens if column.per == TOKEN else len(lengths)):
                if name not in self._columns:
                    self._columns[name] = column.writer(self._folder, f"{self._name}.{column.suffix}", self._closing)
                self._columns[name].append(values)
        self._lengths += lengths.data
        self.documents += len(lengths)
        self.tokens += tokens

    def seal(self, dtype: str) -> Part:
        files, pages, fields = {}, {}, dict[str, Any]()
        with self._closing:
            for name, writer in self._columns.items():
                writer.finish()
                fields |= writer.fields
                if writer.file:
                    files[COLUMNS[name].suffix] = writer.checksummer.finish()
                    pages[COLUMNS[name].suffix] = writer.checksummer.pages
        files[CHECKSUMS] = write_checksums_file(self._folder, self._name, pages)
        if self.tokens:  # Megatron cannot open a part without any, so it must find none.
            files[INDEX] = self._write_index(dtype)
        return Part(self._name, self.documents, self.tokens, files, **fields)

    def close(self) -> None:
        """Waits for its thread, and deletes the files unless they were sealed."""
        with suppress(Exception), self._closing, self.thread:  # Closing flushes, which fails again on a full disk.
            raise InterruptedError

    def _write_index(self, dtype: str) -> PartFile:
        lengths, checksum = np.frombuffer(self._lengths, np.int64), xxhash.xxh3_64()
        runs = np.split(lengths, range(INDEX_RUN, len(lengths), INDEX_RUN))
        with self._folder.create(f"{self._name}.{INDEX}") as file:
            for piece in index_bytes(lambda: runs, dtype):
                file.write(piece)
                checksum.update(piece)
            return PartFile(file.tell(), checksum.hexdigest())


class StoreWriter:
    """What the writers of all shards share. Leaving its block waits until every full part is sealed."""

    def __init__(
        self,
        folder: Folder,
        job: str,
        dtype: str,
        resources: Resources,
        first_shard: int = 0,
        crc_pages: CrcPages = crc_pages,
    ) -> None:
        self._crc_pages = crc_pages
        self.first_shard = first_shard  # The number that the job's first shard has in the names of parts.
        self.folder, self.job, self.dtype, self.resources = folder, job, dtype, resources
        scale = max(resources.batch_bytes // (2 * BATCH_BYTES), 1)  # Larger writes take less Python for each byte.
        queued = max(resources.queued_writes // scale, min(resources.threads + 1, resources.queued_writes))
        self._buffers = Buffers(resources.write_bytes * scale, queued)
        self._open: set[_PartWriter] = set()
        self._sealing: deque[tuple[_PartWriter, Future[None]]] = deque()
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

    def open(self, name: str) -> _PartWriter:
        self._open.add(part := _PartWriter(self.folder, name, self._buffers, self._crc_pages))
        return part

    def seal_later(self, part: _PartWriter, call: Callable[[], None]) -> Future[None]:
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
    """Goes on after `checkpoint`, and has brought that up to date by the time that `store` is closed."""

    def __init__(self, store: StoreWriter, shard: int, checkpoint: Checkpoint) -> None:
        self._store, self._shard, self._checkpoint = store, shard, checkpoint
        self._number, self._counts = len(checkpoint.parts), Counter(checkpoint.counts)
        self._tokens = sum(part.tokens for part in checkpoint.parts)
        self._part: _PartWriter | None = None
        self._sealed: Future[None] | None = None  # Of the part before.
        self._open_document = 0  # The ids so far of a document that comes in fragments.

    @property
    def totals(self) -> dict[str, int]:
        """The shard's tokens and counts so far."""
        return {**self._counts, "tokens": self._tokens}

    def add(
        self, lengths: Int64s, columns: Mapping[str, Stream], counts: Mapping[str, Int64s], continues: bool = False
    ) -> None:
        """Appends documents of these `lengths` and `counts`, and takes their values from the streams of `columns`."""
        if continues:
            self._current().append(size := int(lengths.sum()), lengths[:0], columns)
            self._open_document, self._tokens = self._open_document + size, self._tokens + size
            self._count(counts, 0, len(lengths))
            return
        limits, done = self._store.resources, 0
        while len(lengths):
            part = self._current()
            taken = lengths[: limits.part_documents - part.documents]
            size, room = int(taken.sum()), limits.part_tokens - part.tokens
            if size >= room:
                taken = taken[: int(np.searchsorted(taken.cumsum(), room)) + 1]
                size = int(taken.sum())
            part.append(size, taken + self._open_document if self._open_document else taken, columns)
            self._count(counts, done, done + len(taken))
            lengths, done, self._open_document = lengths[len(taken) :], done + len(taken), 0
            self._tokens += size
            if part.tokens >= limits.part_tokens or part.documents >= limits.part_documents:
                self.end(Checkpoint())

    def end(self, found: Checkpoint) -> None:
        """Ends the part. If `found` says what was read, that ends the shard too."""
        part, self._part = self._part, None
        found = replace(found, counts=dict(+self._counts))
        write = partial(self._write_checkpoint, self._number, part, self._sealed, found)
        self._number += 1
        if part:
            self._sealed = self._store.seal_later(part, write)
        else:
            write()

    def _count(self, counts: Mapping[str, Int64s], first: int, stop: int) -> None:
        for name, each in counts.items():
            if np.count_nonzero(each):  # Most are all 0, and this is far quicker than a sum.
                self._counts[name] += int(each[first:stop].sum())

    def _current(self) -> _PartWriter:
        self._part = self._part or self._store.open(part_name(self._store.first_shard + self._shard, self._number))
        return self._part

    def _write_checkpoint(
        self, number: int, part: _PartWriter | None, earlier: Future[None] | None, found: Checkpoint
    ) -> None:
        parts = [part.seal(self._store.dtype)] if part else []
        if earlier:
            earlier.result()
        record = {"version": VERSION, "job": self._store.job, **vars(found), "parts": [at.to_json() for at in parts]}
        self._store.folder.write(checkpoint_name(self._shard, number), seal(record))
        vars(self._checkpoint).update(vars(found), parts=self._checkpoint.parts + parts)
