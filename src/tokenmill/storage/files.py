"""Files that appear whole or not at all, and the user's cache folder."""

import glob
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from tokenmill.errors import TokenmillError

PARTIAL_SUFFIX = ".partial"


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
