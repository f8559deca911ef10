"""One process builds a thing while the others wait."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import writing

POLL_SECONDS = 0.1


def has_locks(folder: Path) -> bool:
    """Whether a folder's file system has `flock`.

    Without it, old releases of filelock wait for ever, and new ones use a marker file that outlives a killed run.
    """
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder, prefix=".") as probe:
            try:
                fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


@contextmanager
def exclusively(lock_file: Path, what: object) -> Iterator[None]:
    """Holds a lock that the system releases when its holder dies, so a killed run never blocks the next."""
    import filelock

    lock = filelock.FileLock(lock_file)
    with writing(lock_file.parent):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        if not has_locks(lock_file.parent):
            raise TokenmillError(
                f"cannot lock {lock_file}: its file system has no locks; choose another place, or mount it with flock"
            )
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            with progress.phase(f"waiting for another process to write {what}"):
                lock.acquire(poll_interval=POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
