"""The folder where a count keeps its progress, so that a killed run can go on."""

import hashlib
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import orjson

from tokenmill import progress
from tokenmill.counts.runs import RunFile, StoredRun
from tokenmill.storage.files import cache_folder, write_file, writing
from tokenmill.text.batch import Ledger
from tokenmill.types import Json
from tokenmill.version import __version__

FORMAT_VERSION = 1

_RUNS, _STATE, _LOCK, _COUNTS = "runs.bin", "progress.json", "lock", "counts.parquet"


@dataclass(frozen=True)
class Position:
    """How far a count has come: so many whole shards, and so many bytes of the next one's text."""

    shards: int = 0
    read: Ledger = field(default_factory=Ledger)  # In the whole shards.
    text_bytes: int = 0


class WorkFolder:
    """Named after the job's `identity`, so that only the same job finds it. It is made when first needed.

    A job without an identity, or whose folder another process is using, gets a name of its own and cannot resume.
    """

    def __init__(self, parent: Path | None, identity: Json | None) -> None:
        self._parent = parent or cache_folder() / "work"
        self.can_resume = identity is not None
        name = _digest([FORMAT_VERSION, __version__, identity]) if self.can_resume else uuid.uuid4().hex
        self._path = self._named(name)
        self._lock: Any = None
        self._runs: RunFile | None = None
        if parent or self._path.exists():  # A folder that the user chose must fail now, if it is to fail.
            self._claim()

    @property
    def has_counts(self) -> bool:
        return self._lock is not None and (self._path / _COUNTS).exists()

    def counts_file(self) -> Path:
        return self._claim() / _COUNTS

    def runs(self) -> RunFile:
        return self._open_runs(0) if self._runs is None else self._runs

    def resume(self) -> tuple[Position, list[StoredRun]]:
        if self._lock is None or not (self._path / _STATE).exists():
            return Position(), []
        with suppress(OSError, ValueError, KeyError, TypeError), progress.phase("checking what an earlier run counted"):
            state = orjson.loads((self._path / _STATE).read_bytes())
            if state.pop("checksum") == _digest(state):
                runs = self._open_runs(state["file"][0])
                runs.read_through()
                if list(runs.sync()) == state["file"]:
                    position = Position(state["shards"], Ledger(**state["read"]), state["text_bytes"])
                    return position, list(map(runs.run_at, state["runs"]))
        progress.note(f"the progress saved in {self._path} is damaged, so the count starts again")
        (self._path / _STATE).unlink()
        self._runs = None
        return Position(), []

    def checkpoint(self, position: Position, runs: Sequence[StoredRun]) -> None:
        state = {**asdict(position), "file": self.runs().sync(), "runs": [run.start for run in runs]}
        write_file(self._path / _STATE, orjson.dumps({**state, "checksum": _digest(state)}))

    def close(self, *, keep: bool) -> None:
        """Open runs stay readable either way. A folder that holds nothing to go on from is never kept."""
        if self._lock is not None:
            if not (keep and (self.has_counts or (self._path / _STATE).exists())):
                with suppress(OSError):
                    (self._path / _STATE).unlink()  # First, since it speaks for the rest.
                shutil.rmtree(self._path, ignore_errors=True)
            self._lock.release()
            self._lock = None

    def _named(self, digest: str) -> Path:
        return self._parent / f"count-{digest[:20]}"

    def _open_runs(self, size: int) -> RunFile:
        """Drops what was written after the first `size` bytes."""
        path = self._claim() / _RUNS
        if not self.can_resume:
            self._runs = RunFile.temporary(self._path)
            return self._runs
        with writing(path):
            file = path.open("a+b", buffering=0)
            file.truncate(size)
        self._runs = RunFile(file, path)
        return self._runs

    def _claim(self) -> Path:
        import filelock

        while self._lock is None:
            lock = filelock.FileLock(self._path / _LOCK, thread_local=False)
            with writing(self._parent):
                self._path.mkdir(parents=True, exist_ok=True)
                try:
                    if self.can_resume:
                        lock.acquire(timeout=0)
                    self._lock = lock
                except (filelock.Timeout, NotImplementedError, FileNotFoundError):
                    progress.note(f"{self._path} is in use or cannot be locked, so this count cannot be resumed")
                    self._path, self.can_resume = self._named(uuid.uuid4().hex), False
        return self._path


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()
