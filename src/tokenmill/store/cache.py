"""Files derived from a store: made once, and kept in it, or in the user's cache if the store is remote or read-only.

Each ends with a checksum of its name and content. It is checked whenever the file is opened, and a file that fails is
made again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.storage.files import atomic_file, cache_folder, remove_partial_files
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.storage.locks import exclusively
from tokenmill.storage.mapping import mapped
from tokenmill.store.manifest import CACHE
from tokenmill.types import Bytes

CHECKSUM_BYTES = 8
READ_BYTES = 1 << 18


def cached(folder: Folder, name: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file `name`, which must say all that its content depends on. One process writes it, while others wait."""
    inside = folder.path / CACHE / name if isinstance(folder, LocalFolder) else None
    if inside and _is_sound(inside):
        return inside
    path = cache_folder() / "stores" / name
    if _is_sound(path):
        return path
    if inside and os.access(inside.parent if inside.parent.exists() else inside.parent.parent, os.W_OK):
        path = inside
    with exclusively(path.with_name(f"{name}.lock"), path):
        if not _is_sound(path):
            remove_partial_files(path)
            with atomic_file(path) as file:
                write(file)
                file.flush()
                with open(file.name, "rb") as written:
                    file.write(_checksum(name, written, file.tell()))
    return path


def content_of(path: Path) -> Bytes:
    """What was written to a cached file, mapped into memory."""
    try:
        with path.open("rb") as file:
            return mapped(file)[:-CHECKSUM_BYTES]
    except OSError as error:
        raise TokenmillError(f"cannot read {path}: {error.strerror}; open the store again") from error


def _is_sound(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _checksum(path.name, file, os.fstat(file.fileno()).st_size - CHECKSUM_BYTES) == file.read()
    return False


def _checksum(name: str, file: BinaryIO, size: int) -> bytes:
    checksum = xxhash.xxh3_64(name.encode())
    for start in range(0, size, READ_BYTES):
        checksum.update(file.read(min(READ_BYTES, size - start)))
    return checksum.digest()
