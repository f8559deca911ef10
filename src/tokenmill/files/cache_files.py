"""The one form of every cached file: its content, and then a checksum of its name and that content.

The name says all that the content depends on, so one file cannot pass for another. A file that fails its check counts
as missing, and is made again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.files.local import atomic_file, mapped
from tokenmill.types import Bytes

CHECKSUM_BYTES = 8
READ_BYTES = 1 << 18


def write_checked(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """The file appears whole, with what `write` puts in it."""
    with atomic_file(path) as file:
        write(file)
        file.flush()
        with open(file.name, "rb") as written:
            file.write(_compute_checksum(path.name, written, file.tell()))


def try_write_checked(path: Path, content: bytes) -> None:
    """For what can be made again: a full disk then costs only that time."""
    with suppress(OSError, TokenmillError):
        path.parent.mkdir(exist_ok=True)
        write_checked(path, lambda file: file.write(content))


def read_checked(path: Path) -> memoryview | None:
    """The content, or None unless the file is there and sound."""
    with suppress(OSError):
        whole = np.fromfile(path, np.uint8).data  # NumPy asks for huge pages, which are filled sooner.
        checksum = xxhash.xxh3_64(path.name.encode())
        checksum.update(content := whole[:-CHECKSUM_BYTES])
        if checksum.digest() == whole[-CHECKSUM_BYTES:]:
            return content
    return None


def is_sound(path: Path) -> bool:
    """Checks a file of any size in little memory."""
    with suppress(OSError), path.open("rb") as file:
        return _compute_checksum(path.name, file, os.fstat(file.fileno()).st_size - CHECKSUM_BYTES) == file.read()
    return False


def map_content(path: Path) -> Bytes:
    """The content of a file that `is_sound`, mapped into memory."""
    with path.open("rb") as file:
        return mapped(file)[:-CHECKSUM_BYTES]


def _compute_checksum(name: str, file: BinaryIO, size: int) -> bytes:
    checksum = xxhash.xxh3_64(name.encode())
    for start in range(0, size, READ_BYTES):
        checksum.update(file.read(min(READ_BYTES, size - start)))
    return checksum.digest()
