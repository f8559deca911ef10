"""The folder where a count keeps its progress, so that a killed run can go on."""

import hashlib
import os
import shutil
import threading
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
import xxhash

from tokenmill import progress
from tokenmill.counts.spill import RunFile, TemporaryFiles
from tokenmill.storage.files import cache_folder, write_file, writing
from tokenmill.storage.locks import has_locks
from tokenmill.text.ledger import Ledger
from tokenmill.types import Json
from tokenmill.version import __version__

NAMING_VERSION = 1  # Of the folder's name, under which any release finds the finished counts of the same job.
FORMAT_VERSION = 2  # Of the progress in it.

_RUNS, _STATE, _LOCK, _COUNTS = "runs", "progress.json", "lock", "counts.parquet"


@dataclass
class Position:
    """What some runs hold: whole shards, and the first so many bytes of the text of some other shards' pieces."""

    finished: set[int] = field(default_factory=set)
    read: Ledger = field(default_factory=Ledger)  # In the finished shards.
    begun: Counter[tuple[int, int]] = field(default_factory=Counter)  # By shard and piece.

    def __add__(self, later: "Position") -> "Position":
        finished = self.finished | later.finished
        begun = {place: size for place, size in (self.begun + later.begun).items() if place[0] not in finished}
        return Position(finished, self.read + later.read, Counter(begun))


class WorkFolder:
    """Named after the job's `identity`, so that only the same job finds it. It is made when first needed.

    A job without an identity, or whose folder another process is using, gets a name of its own and cannot resume.
    """

    def __init__(self, parent: Path | None, identity: Json | None) -> None:
        self._parent = parent or cache_folder() / "work"
        self.can_resume = identity is not None
        name = _digest([NAMING_VERSION, __version__, identity]) if self.can_resume else uuid.uuid4().hex
        self._path = self._named(name)
        self._lock: Any = None
        self._claiming = threading.Lock()
        self._saved: set[Path] = set()  # The files of the last checkpoint.
        if parent or self._path.exists():  # A folder that the user chose must fail now, if it is to fail.
            self._claim()

    @property
    def has_counts(self) -> bool:
        return self._lock is not None and (self._path / _COUNTS).exists()

    def counts_file(self) -> Path:
        return self._claim() / _COUNTS

    def new_file(self) -> RunFile:
        path = self._claim() / f"{_RUNS}-{uuid.uuid4().hex[:16]}.bin"
        if not self.can_resume:
            return TemporaryFiles(self._path).new_file()
        with writing(path):
            return RunFile(path.open("w+b"), path)

    def discard(self, file: RunFile) -> None:
        if self.can_resume and file.path not in self._saved:
            _remove({file.path})

    def resume(self) -> tuple[Position, list[RunFile]]:
        """The last checkpoint. Runs that it does not name are deleted."""
        position, files = Position(), list[RunFile]()
        if self._lock is None:
            return position, files
        try:
            with progress.phase("checking what an earlier run counted"):
                position, files = self._read_checkpoint()
        except (OSError, ValueError, KeyError, TypeError):
            if (self._path / _STATE).exists():
                progress.note(
                    f"the progress in {self._path} is another release's or is damaged, so the count starts again"
                )
        self._saved = {file.path for file in files}
        _remove({*self._path.glob(f"{_RUNS}*.bin"), *([] if files else [self._path / _STATE])} - self._saved)
        return position, files

    def checkpoint(self, position: Position, files: list[RunFile]) -> None:
        for file in files:
            with writing(file.path):
                os.fsync(file.file.fileno())
        state = {
            "version": FORMAT_VERSION,
            "finished": sorted(position.finished),
            "read": position.read.to_json(),
            "begun": [[*place, size] for place, size in position.begun.items()],
            "files": [[file.path.name, file.size, file.checksum.hexdigest()] for file in files],
        }
        write_file(self._claim() / _STATE, orjson.dumps({**state, "checksum": _digest(state)}))
        older, self._saved = self._saved, {file.path for file in files}
        _remove(older - self._saved)

    def close(self, *, keep: bool) -> None:
        """Open runs stay readable either way. A folder that holds nothing to go on from is never kept."""
        if self._lock is not None:
            if not (keep and (self.has_counts or (self._path / _STATE).exists())):
                _remove({self._path / _STATE})  # First, since it speaks for the rest.
                shutil.rmtree(self._path, ignore_errors=True)
            self._lock.release()
            self._lock = None

    def _read_checkpoint(self) -> tuple[Position, list[RunFile]]:
        state = orjson.loads((self._path / _STATE).read_bytes())
        if state.pop("checksum") != _digest(state) or state["version"] != FORMAT_VERSION:
            raise ValueError("not this release's sound checkpoint")
        files = []
        for name, size, checksum in state["files"]:
            files.append(file := RunFile((self._path / name).open("r+b"), self._path / name))
            file.checksum = hashlib.file_digest(file.file, xxhash.xxh3_64)  # type: ignore[call-overload]
            if file.checksum.hexdigest() != checksum:
                raise ValueError("the runs are damaged")
            file.find_runs(size)
        begun = Counter({(shard, piece): size for shard, piece, size in state["begun"]})
        return Position(set(state["finished"]), Ledger.parse(state["read"]), begun), files

    def _named(self, digest: str) -> Path:
        return self._parent / f"count-{digest[:20]}"

    def _claim(self) -> Path:
        import filelock

        with self._claiming, writing(self._parent):
            while self._lock is None:
                lock = filelock.FileLock(self._path / _LOCK, thread_local=False)
                self._path.mkdir(parents=True, exist_ok=True)
                try:
                    if self.can_resume:
                        if not has_locks(self._path):
                            raise NotImplementedError
                        lock.acquire(timeout=0)
                    self._lock = lock
                except (filelock.Timeout, NotImplementedError, FileNotFoundError):
                    progress.note(f"{self._path} is in use or cannot be locked, so this count cannot be resumed")
                    self._path, self.can_resume = self._named(uuid.uuid4().hex), False
        return self._path


def _remove(paths: set[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()
