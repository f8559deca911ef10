"""What a store was made from. The list has a file of its own, so that a million inputs leave the manifest small."""

import gzip
import json
import os
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tokenmill.files.folders import Folder, LocalFolder
from tokenmill.files.remote import is_url
from tokenmill.types import Int64s

UNLISTED = ""  # The `options` of an entry that stands for the documents of a store from before it listed its inputs.


class Input(NamedTuple):
    """A file of the corpus, or another source, such as a list."""

    file: str | None  # A path, or a URL without its query. None for text from memory or a pipe.
    size: int | None
    version: str | None  # Changes with the content. None if that cannot be known.
    options: str  # How it was read, as JSON.
    documents: int = 0
    rows: int = 0  # The documents, and the rows that `--where` rejected.
    relative: str | None = None  # The path from the store, as it was written, if both are local.


class Origins:
    """Leads from a store's rows, which count through all its inputs, back to those inputs."""

    def __init__(self, inputs: list[Input] | None, folder: Folder) -> None:
        """A store that does not list its inputs counts as one source in memory."""
        self._inputs, self._folder = inputs or [Input(None, None, None, UNLISTED)], folder
        self._firsts = np.cumsum([0, *(each.rows for each in self._inputs[:-1])])
        self._files: dict[int, str | None] = {}

    def locate(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        """The number of each row's input, and its own number there."""
        inputs = self._firsts.searchsorted(rows, "right") - 1
        return inputs, rows - self._firsts[inputs]

    def find_file(self, number: int) -> str | None:
        """Where an input is now."""
        if number not in self._files:
            each = self._inputs[number]
            self._files[number] = each.file and find_moved(self._folder, each.file, each.relative, each.size)
        return self._files[number]


def relate(folder: Folder, path: str | None) -> str | None:
    """The way from a store's folder to a file, if both are local."""
    if not (path and isinstance(folder, LocalFolder)) or is_url(path):
        return None
    parent, name = os.path.split(path)
    way = _relate_folders(parent, str(folder))
    return way and f"{way}/{name}"


def resolve(folder: Folder, relative: str | None) -> str | None:
    """Undoes `relate`, for a store that may have moved since."""
    return os.path.normpath(f"{folder}/{relative}") if relative and isinstance(folder, LocalFolder) else None


def find_moved(folder: Folder, path: str, relative: str | None, size: int | None) -> str:
    """The path of a file that has moved along with the store, if it has. Else the `path` that was recorded."""
    if (moved := resolve(folder, relative)) and moved != path:
        with suppress(OSError):
            if size in (os.path.getsize(moved), None):
                return moved
    return path


@lru_cache
def _relate_folders(target: str, start: str) -> str | None:
    with suppress(ValueError):  # They are on different drives.
        return os.path.relpath(target, start).replace(os.sep, "/")
    return None


def inputs_bytes(inputs: list[Input], folder: Folder) -> bytes:
    """Compressed JSON, with a list for each field. The standard library's also holds names that are not UTF-8."""
    columns: dict[str, list[Any]] = {name: [each[at] for each in inputs] for at, name in enumerate(Input._fields)}
    columns["relative"] = [relate(folder, file) for file in columns["file"]]
    return gzip.compress(json.dumps(columns).encode(), compresslevel=1, mtime=0)


def parse_inputs(content: bytes) -> list[Input]:
    columns = json.loads(gzip.decompress(content))
    columns = {"rows": columns["documents"], "relative": [None] * len(columns["file"])} | columns  # For stores 1 and 2.
    return list(map(Input, *(columns[name] for name in Input._fields)))
