"""Local files: those that appear whole or not at all, locks, mappings, and the user's cache folder."""

import ctypes
import glob
import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.types import Bytes

_FAILED = ctypes.c_void_p(-1).value
_addresses: set[int] = set()

PARTIAL_SUFFIX = ".partial"

POLL_SECONDS = 0.1


def mapped(file: BinaryIO) -> Bytes:
    """The bytes of a file that is not empty, read-only. They outlive `file`, until the last view of them is gone."""
    if sys.platform == "win32":  # It has handles to spare.
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    # Before Python 3.13, `mmap.mmap` keeps a descriptor open, and a process often has only 1,024 of them.
    size = os.fstat(file.fileno()).st_size
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


def mapped_files() -> int:
    """How many files this process has mapped here. Linux allows about 65,000 mappings in all."""
    return len(_addresses)


class _Mapping:
    """What NumPy keeps as the base of every view."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        _addresses.add(address)
        weakref.finalize(self, _unmap, address, size).atexit = False  # At exit, another thread may still be reading.


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _libc().munmap(address, size)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns a failure to write `path` into an error for the user."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise TokenmillError(f"cannot write {path}: {cause}; fix that or choose another place, and rerun") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all of it is on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(path: Path) -> None:
    """Deletes what killed runs left of `atomic_file(path)`. No other process may be writing it."""
    with suppress(OSError):
        for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"):
            partial.unlink()


def write_file(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def chosen_cache_folder() -> Path:
    """Where the cache belongs, whether or not that can be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TOKENMILL_CACHE") or Path(home, "tokenmill"))


@cache
def cache_folder() -> Path:
    """A writable folder for compiled kernels and work in progress, never inside the installed package."""
    folder = chosen_cache_folder()
    if _is_writable(folder):
        return folder
    if hasattr(os, "getuid"):
        # Compiled code is loaded from here, so a folder that someone else prepared will not do.
        folder = Path(tempfile.gettempdir(), f"tokenmill-{os.getuid()}")
        if _is_writable(folder) and folder.lstat().st_uid == os.getuid():
            return folder
    return Path(tempfile.mkdtemp(prefix="tokenmill-"))


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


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
