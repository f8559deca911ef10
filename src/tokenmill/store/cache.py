"""Files derived from a store: made once, and kept in it, or in the user's cache if the store is read-only."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from tokenmill.storage.files import atomic_file, cache_folder, remove_partial_files
from tokenmill.storage.folders import LocalFolder
from tokenmill.storage.locks import exclusively
from tokenmill.store.manifest import CACHE
from tokenmill.store.reader import Reader


def cached(reader: Reader, name: str, write: Callable[[BinaryIO], None], is_sound: Callable[[Path], bool]) -> Path:
    """The file `name` for this very store. One process writes it, while any others that want it wait."""
    name = f"{reader.identity}-{name}"

    def is_ready(path: Path) -> bool:
        return os.access(path, os.R_OK) and is_sound(path)

    inside = reader.folder.path / CACHE / name if isinstance(reader.folder, LocalFolder) else None
    if inside and is_ready(inside):
        return inside
    path = cache_folder() / "stores" / name
    if is_ready(path):
        return path
    if inside and os.access(inside.parent if inside.parent.exists() else inside.parent.parent, os.W_OK):
        path = inside
    with exclusively(path.with_name(f"{name}.lock"), path):
        if not is_ready(path):
            remove_partial_files(path)
            with atomic_file(path) as file:
                write(file)
    return path
