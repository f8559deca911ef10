"""Files derived from a store: made once, and kept in it, or in the user's cache if it is remote or read-only."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from tokenmill.errors import TokenmillError
from tokenmill.storage.cache_files import is_sound, map_content, write_checked
from tokenmill.storage.files import cache_folder, remove_partial_files
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.storage.locks import exclusively
from tokenmill.store.manifest import CACHE
from tokenmill.types import Bytes


def cached(folder: Folder, name: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file `name`, which must say all that its content depends on. One process writes it, while others wait."""
    inside = folder.path / CACHE / name if isinstance(folder, LocalFolder) else None
    if inside and is_sound(inside):
        return inside
    path = cache_folder() / "stores" / name
    if is_sound(path):
        return path
    if inside and os.access(inside.parent if inside.parent.exists() else inside.parent.parent, os.W_OK):
        path = inside
    with exclusively(path.with_name(f"{name}.lock"), path):
        if not is_sound(path):
            remove_partial_files(path)
            write_checked(path, write)
    return path


def content_of(path: Path) -> Bytes:
    """What was written to a cached file, mapped into memory."""
    try:
        return map_content(path)
    except OSError as error:
        raise TokenmillError(f"cannot read {path}: {error.strerror}; open the store again") from error
