"""An export's folder, whose files appear only when all of them are written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.storage.files import writing
from tokenmill.storage.folders import LocalFolder, Location, folder_at
from tokenmill.storage.locks import exclusively
from tokenmill.store.manifest import LOCK, holds_store, is_plain_name, seal, unseal
from tokenmill.store.saved_view import holds_view

RECORD = ".tokenmill-export.json"  # Lists the files that `overwrite` may delete.
STAGE = ".tokenmill-staging"


class Staging:
    def __init__(self, path: Path, owned: list[str]) -> None:
        self.path, self._owned = path, owned
        self.names: list[str] = []

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        if os.path.lexists(self.path / name) and name not in self._owned:
            raise TokenmillError(
                f"{self.path / name} is in the way, and no export wrote it; move it, or choose another folder"
            )
        self.names.append(name)
        return LocalFolder(self.path / STAGE).create(name)

    def scratch(self, name: str) -> Path:
        """A place for a file that goes when the export ends."""
        with writing(self.path / STAGE):
            (self.path / STAGE).mkdir(exist_ok=True)
        return self.path / STAGE / f".{name}"

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)


@contextmanager
def staging(out: Location, overwrite: bool) -> Iterator[Staging]:
    """A failure leaves an earlier export as it was. Files move into place in the order in which they were created."""
    folder = folder_at(out)
    if not isinstance(folder, LocalFolder):
        raise UsageError(f"an export is written to a local folder, not to {folder}; copy it there afterwards")
    if holds_store(folder) or holds_view(folder):
        raise TokenmillError(f"{folder} is a token store or a view of one; export to another folder")
    with exclusively(folder.path / LOCK, folder):
        record = unseal(folder.read(RECORD), f"{folder}/{RECORD}") if folder.size(RECORD) else None
        owned = list(filter(is_plain_name, record["files"])) if record else []
        present = [name for name in sorted(folder.sizes()) if not name.startswith(".")]
        if present and not overwrite and (not record or record["finished"]):
            raise TokenmillError(f"{folder} already holds {present[0]}; use --overwrite, or choose another folder")
        stage = folder.path / STAGE
        shutil.rmtree(stage, ignore_errors=True)
        try:
            target = Staging(folder.path, owned)
            yield target
            folder.write(RECORD, seal({"files": [*owned, *target.names], "finished": False}))
            folder.remove(reversed(owned))
            for name in target.names:
                with writing(folder.path / name):
                    (folder.path / name).parent.mkdir(exist_ok=True)
                    (stage / name).replace(folder.path / name)
            folder.write(RECORD, seal({"files": target.names, "finished": True}))
        finally:
            shutil.rmtree(stage, ignore_errors=True)
