"""Writing one shard's ids as `.bin`/`.idx` parts, each with a receipt from which a later run can go on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from tokenmill.storage.direct import DirectWriter
from tokenmill.storage.files import writing
from tokenmill.storage.folders import Folder
from tokenmill.store.manifest import UNFINISHED, Part, part_name, seal, unseal
from tokenmill.store.megatron import index_bytes
from tokenmill.types import Array, Int64s

MAX_UNSEALED = 2  # Full parts that may wait for the disk before the work waits for them.
INDEX_RUN = 1 << 17


class PartLimits(NamedTuple):
    """A part ends with the first document that takes it to either limit."""

    tokens: int
    documents: int


PART_LIMITS = PartLimits(tokens=1 << 27, documents=1 << 21)


@dataclass
class Stored:
    """What is safely written of one shard of the corpus."""

    parts: list[Part] = field(default_factory=list)
    special_spellings: int = 0
    ledger: dict[str, int] | None = None  # What was read. Known once the whole shard is written.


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
        if receipt is None or receipt["job"] != job:
            break
        parts = [Part(*part) for part in receipt["parts"]]
        if not all(map(is_sound, parts)):
            break
        stored = Stored(stored.parts + parts, receipt["special_spellings"], receipt["ledger"])
    return stored


class _OpenPart:
    def __init__(self, folder: Folder, name: str, disk: DirectWriter) -> None:
        self._folder, self._name, self._disk = folder, name, disk
        self._closing = ExitStack()
        self._file: BinaryIO = self._closing.enter_context(folder.create(f"{name}.bin"))
        self._checksum = xxhash.xxh3_64()
        self._lengths = bytearray()  # One buffer, since a batch may hold a single document.
        self.documents = self.tokens = 0

    def append(self, ids: Array, lengths: Int64s) -> None:
        with writing(f"{self._folder}/{self._name}.bin"):
            self._disk.append(self._file, ids)
        self._checksum.update(ids.data)
        self._lengths += lengths.tobytes()
        self.documents += len(lengths)
        self.tokens += len(ids)

    def finish(self) -> None:
        with writing(f"{self._folder}/{self._name}.bin"):
            self._disk.finish(self._file)

    def seal(self, dtype: str) -> Part:
        self._closing.close()
        lengths, checksum = np.frombuffer(self._lengths, np.int64), xxhash.xxh3_64()
        runs = np.split(lengths, range(INDEX_RUN, len(lengths), INDEX_RUN))
        with self._folder.create(f"{self._name}.idx") as file:
            for piece in index_bytes(lambda: runs, dtype):
                file.write(piece)
                checksum.update(piece)
            size = file.tell()
        return Part(self._name, self.documents, self.tokens, size, self._checksum.hexdigest(), checksum.hexdigest())

    def discard(self) -> None:
        """Does nothing to a part that was sealed."""
        try:
            with self._closing:
                raise _Discarded
        except Exception:  # Closing flushes, which fails again on a full disk.
            pass


class _Discarded(Exception):
    pass


class Writer:
    """Takes shards one after another. A thread of its own waits for the disk, so that the caller never does."""

    def __init__(self, folder: Folder, job: str, dtype: str, limits: PartLimits) -> None:
        self._folder, self._job, self._dtype, self._limits = folder, job, dtype, limits
        self._sealer = ThreadPoolExecutor(1, thread_name_prefix="tokenmill-seal")
        self._disk = DirectWriter()
        self._sealing: deque[tuple[Future[None], _OpenPart | None]] = deque()
        self._part: _OpenPart | None = None
        self.begin(0, Stored())

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._wait(0)
        finally:
            self._disk.close()
            self._sealer.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))
            for part in (self._part, *(part for _, part in self._sealing)):
                if part:
                    part.discard()

    def begin(self, shard: int, stored: Stored) -> None:
        """Goes on after what `stored` holds. It is brought up to date by the time that this writer is closed."""
        self._shard, self._stored = shard, stored
        self._number, self._spellings = len(stored.parts), stored.special_spellings
        self._open_document = 0  # The ids so far of a document that comes in fragments.

    def add(self, ids: Array, lengths: Int64s, spellings: Int64s, continues: bool) -> None:
        """Appends a batch."""
        if continues:
            self._current().append(ids, lengths[:0])
            self._open_document += len(ids)
            self._spellings += int(spellings.sum())
            return
        done = 0
        while done < len(lengths):
            part = self._current()
            taken = lengths[done : done + self._limits.documents - part.documents]
            size, room = int(taken.sum()), self._limits.tokens - part.tokens
            if size >= room:
                taken = taken[: int(np.searchsorted(taken.cumsum(), room)) + 1]
                size = int(taken.sum())
            part.append(ids[:size], taken + self._open_document if self._open_document else taken)
            ids, done, self._open_document = ids[size:], done + len(taken), 0
            if part.tokens >= self._limits.tokens or part.documents >= self._limits.documents:
                self._seal(self._spellings + int(spellings[:done].sum()), None)
        self._spellings += int(spellings.sum())

    def end(self, ledger: dict[str, int]) -> None:
        self._seal(self._spellings, ledger)

    def _current(self) -> _OpenPart:
        if self._part is None:
            self._part = _OpenPart(self._folder, part_name(self._shard, self._number), self._disk)
        return self._part

    def _seal(self, spellings: int, ledger: dict[str, int] | None) -> None:
        if self._part:
            self._part.finish()
        name = receipt_name(self._shard, self._number)
        task = partial(self._write_receipt, name, self._part, self._stored, spellings, ledger)
        self._sealing.append((self._sealer.submit(task), self._part))
        self._part, self._number = None, self._number + 1
        self._wait(MAX_UNSEALED)

    def _wait(self, allowed: int) -> None:
        while self._sealing and (len(self._sealing) > allowed or self._sealing[0][0].done()):
            self._sealing[0][0].result()
            self._sealing.popleft()

    def _write_receipt(
        self, name: str, part: _OpenPart | None, stored: Stored, spellings: int, ledger: dict[str, int] | None
    ) -> None:
        parts = [part.seal(self._dtype)] if part else []
        receipt = {"job": self._job, "parts": list(map(list, parts)), "special_spellings": spellings, "ledger": ledger}
        self._folder.write(name, seal(receipt))
        stored.parts += parts
        stored.special_spellings, stored.ledger = spellings, ledger
