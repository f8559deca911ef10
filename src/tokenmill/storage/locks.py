"""One process builds a thing while the others wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import writing

POLL_SECONDS = 0.1


@contextmanager
def exclusively(lock_file: Path, what: object) -> Iterator[None]:
    """Holds a lock that the system releases when its holder dies, so a killed run never blocks the next."""
    import filelock

    lock = filelock.FileLock(lock_file)
    try:
        with writing(lock_file.parent):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                with progress.phase(f"waiting for another process to write {what}"):
                    lock.acquire(poll_interval=POLL_SECONDS)
    except NotImplementedError as error:
        raise TokenmillError(f"cannot lock {lock_file}: its file system has no locks; choose another place") from error
    try:
        yield
    finally:
        lock.release()
