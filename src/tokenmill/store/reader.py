"""A finished store as one long row of ids, with the places where documents begin."""

import mmap
import operator
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import BATCH_BYTES
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.store.manifest import JOB, MANIFEST, REBUILD, TOKENIZER, Manifest, Part, digest
from tokenmill.store.megatron import Index
from tokenmill.types import Array, Int64s

OPEN_INDEXES = 32  # Each mapped file holds a descriptor.
CHECKED_AT_OPEN = 2048  # A store of more parts has each checked at its first use, so that it still opens at once.

Span = tuple[int, int]  # The position of a first id, and a length.


class Reader:
    """Holds no `.bin` file open between calls, so any number of threads, forks and parts will do."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._stamp = self._manifest_stamp()
        content = self._manifest_bytes()
        self.manifest = Manifest.parse(content, folder)
        self.identity = digest(content)
        self.dtype = self.manifest.settings.dtype
        self._parts = self.manifest.parts
        self._first_documents = [0, *accumulate(part.documents for part in self._parts)]
        self._first_tokens = [0, *accumulate(part.tokens for part in self._parts)]
        self.documents, self.tokens = self._first_documents[-1], self._first_tokens[-1]
        self._sound_indexes: set[int] = set()
        self._index = lru_cache(OPEN_INDEXES)(self._open_index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.identity)

    def check_sizes(self) -> None:
        if len(self._parts) <= CHECKED_AT_OPEN:
            found = self.folder.sizes()
            for part in self._parts:
                for name, size in part.file_sizes(self.dtype).items():
                    self._require_size(name, found.get(name), size)

    def tokenizer_file(self, name: str) -> bytes:
        with self._using(f"{TOKENIZER}/{name}"):
            content = self.folder.read(f"{TOKENIZER}/{name}")
        if digest(content) != self.manifest.settings.tokenizer[name]:
            raise damaged(self.folder, f"{TOKENIZER}/{name}", "its checksum is wrong")
        return content

    def document(self, number: int) -> Span:
        at = bisect_right(self._first_documents, number) - 1
        index, within = self._index(at), number - self._first_documents[at]
        start = index.start(within)
        return self._first_tokens[at] + start, index.start(within + 1) - start

    def read(self, spans: Iterable[Span]) -> Array:
        """A copy of the ids in the spans, end to end."""
        pieces, size, itemsize = [], 0, np.dtype(self.dtype).itemsize
        for span in spans:
            for at, start, stop in self._by_part(*span):
                pieces.append((at, start * itemsize, size, (stop - start) * itemsize))
                size += (stop - start) * itemsize
        ids = np.empty(size, np.uint8)
        target = ids.data
        for at, group in groupby(sorted(pieces), key=lambda piece: piece[0]):
            self._fill(self._parts[at], [(source, target[to : to + length]) for _, source, to, length in group])
        self._require_same_store()
        return ids.view(self.dtype)

    def cuts(self, start: int, length: int) -> Int64s:
        """The lengths of the stretches into which the starts of documents cut a span."""
        stretches = [np.empty(0, np.int64)]
        for at, begin, end in self._by_part(start, length):
            index, documents = self._index(at), range(self._parts[at].documents + 1)
            first = bisect_right(documents, begin, key=index.start) - 1
            stop = bisect_left(documents, end, first, key=index.start)
            lengths = index.lengths(first, stop)
            lengths[0] -= begin - index.start(first)
            lengths[-1] -= index.start(stop) - end
            stretches.append(lengths[lengths > 0])
        return np.concatenate(stretches)

    def lengths(self, run: int) -> Iterator[Int64s]:
        """The lengths of all documents, in runs of exactly `run` but for the last."""
        held: list[Int64s] = []
        room = run
        for at, part in enumerate(self._parts):
            index, first = self._open_index(at), 0
            while first < part.documents:
                stop = min(first + room, part.documents)
                held.append(index.lengths(first, stop))
                room, first = room - (stop - first), stop
                if not room:
                    whole, held, room = np.concatenate(held), [], run
                    yield whole
        if held:
            yield np.concatenate(held)

    def stream(self, batch_bytes: int) -> Iterator[Array]:
        """All ids in order, each file checked against its checksum."""
        for part in self._parts:
            yield from stream_part(self.folder, part, self.dtype, batch_bytes)
        self._require_same_store()

    def _by_part(self, start: int, length: int) -> Iterator[tuple[int, int, int]]:
        """The parts that a span touches, and its range within each."""
        stop = start + length
        while start < stop:
            at = bisect_right(self._first_tokens, start) - 1
            base, end = self._first_tokens[at], min(stop, self._first_tokens[at + 1])
            yield at, start - base, end - base
            start = end

    def _fill(self, part: Part, pieces: list[tuple[int, memoryview]]) -> None:
        name = f"{part.name}.bin"
        expected = part.file_sizes(self.dtype)[name]
        with self._using(name):
            if isinstance(self.folder, LocalFolder):
                with self.folder.open(name) as file:
                    self._require_size(name, os.fstat(file.fileno()).st_size, expected)
                    for position, target in pieces:
                        file.seek(position)
                        if file.readinto(target) != len(target):  # type: ignore[attr-defined]
                            raise damaged(self.folder, name, "it ends early")
                return
            for position, target in pieces:
                content = self.folder.read(name, position, position + len(target))
                if len(content) != len(target):
                    raise damaged(self.folder, name, "it ends early")
                target[:] = content

    def _open_index(self, at: int) -> Index:
        part = self._parts[at]
        name = f"{part.name}.idx"
        content: Any
        with self._using(name):
            if isinstance(self.folder, LocalFolder):
                with self.folder.open(name) as file:
                    self._require_size(name, os.fstat(file.fileno()).st_size, part.idx_bytes)
                    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                content = self.folder.read(name)
            if at not in self._sound_indexes and digest(content) != part.idx_xxh3:
                raise damaged(self.folder, name, "its checksum is wrong")
        self._require_same_store()
        self._sound_indexes.add(at)
        return Index(content, self.dtype, part.tokens)

    @contextmanager
    def _using(self, name: str) -> Iterator[None]:
        """A file that looks damaged may only belong to a newer store."""
        try:
            yield
        except (FileNotFoundError, TokenmillError) as error:
            self._require_same_store()
            if isinstance(error, FileNotFoundError):
                raise damaged(self.folder, name, "it is missing") from None
            raise

    def _require_size(self, name: str, found: int | None, expected: int) -> None:
        if found != expected:
            cause = "it is missing" if found is None else f"it has {found:,} bytes instead of {expected:,}"
            raise damaged(self.folder, name, cause)

    def _require_same_store(self) -> None:
        """Overwriting deletes the manifest first, so what was read before this check came from the store opened."""
        stamp = self._manifest_stamp()
        if stamp != self._stamp:
            if stamp is None or digest(self._manifest_bytes()) != self.identity:
                raise _replaced(self.folder)
            self._stamp = stamp

    def _manifest_stamp(self) -> tuple[int, ...] | None:
        if isinstance(self.folder, LocalFolder):
            with suppress(OSError):
                status = os.stat(f"{self.folder}/{MANIFEST}")
                return status.st_ino, status.st_ctime_ns, status.st_size
        return None

    def _manifest_bytes(self) -> bytes:
        try:
            return self.folder.read(MANIFEST)
        except FileNotFoundError:
            if self.folder.size(JOB) is not None:
                problem = "is an unfinished token store; run the same tokenize again to finish it"
            else:
                problem = f"is not a token store, as it has no {MANIFEST}; give the output folder of tokenize"
            raise TokenmillError(f"{self.folder} {problem}") from None


def stream_part(folder: Folder, part: Part, dtype: str, batch_bytes: int = BATCH_BYTES) -> Iterator[Array]:
    """The ids of one part. Raises at the end if they are not those that were written."""
    name, checksum = f"{part.name}.bin", xxhash.xxh3_64()
    size = part.file_sizes(dtype)[name]
    step = max(batch_bytes // 4, 1) * 4  # Whole ids.
    for start in range(0, size, step):
        stop = min(start + step, size)
        try:
            content = folder.read(name, start, stop)
        except FileNotFoundError:
            raise damaged(folder, name, "it is missing") from None
        if len(content) != stop - start:
            raise damaged(folder, name, "it ends early")
        checksum.update(content)
        yield np.frombuffer(content, dtype)
    if checksum.hexdigest() != part.bin_xxh3:
        raise damaged(folder, name, "its checksum is wrong")


def position_of(index: int, count: int, what: str) -> int:
    """An index as Python's sequences take it, from the end if it is negative."""
    if not hasattr(index, "__index__"):
        raise TypeError(f"{what}s are read one at a time, by a whole number, not by {type(index).__name__}")
    position = operator.index(index)
    if not -count <= position < count:
        raise IndexError(f"there is no {what} {position:,}, only {count:,} {what}s")
    return position % count


def damaged(folder: Folder, name: str, cause: str) -> TokenmillError:
    return TokenmillError(f"{folder}/{name} is damaged: {cause}; {REBUILD}")


def _replaced(folder: Folder) -> TokenmillError:
    return TokenmillError(f"the token store {folder} was replaced or removed after it was opened; open it again")


def _reopen(folder: Folder, identity: str) -> Reader:
    reader = Reader(folder)
    if reader.identity != identity:
        raise _replaced(folder)
    return reader
