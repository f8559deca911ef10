"""A file of the corpus, wherever it is, and what its name says of it."""

import os
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tokenmill.corpus.formats import BY_EXTENSION
from tokenmill.errors import TokenmillError
from tokenmill.storage.remote import is_url, shown

STDIN = "-"
COMPRESSED = {"gz", "gzip", "zst", "zstd", "bz2", "xz"}


@dataclass(frozen=True, slots=True)
class File:
    """An absolute path or a URL, as it was when listed. Standard input and pipes have no size or version."""

    path: str
    size: int | None = None
    version: str | None = None
    seekable: bool = True
    pinned: str | None = None  # For a file on the Hub, its address in the commit that was listed.
    source_column: tuple[str, str] | None = None  # The text column of its folder, and a file that has it.

    @property
    def name(self) -> str:
        return "standard input" if self.path == STDIN else shown(self.path)

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def is_pipe(self) -> bool:
        return self.size is None and not self.is_remote

    @property
    def extension(self) -> str:
        """In lower case, and without that of a compression."""
        return extension_of(self.path)

    @property
    def format(self) -> str | None:
        return BY_EXTENSION.get(self.extension)

    def require_same(self, size: int | None, version: str | None) -> None:
        if (size, version) != (self.size, self.version):
            raise TokenmillError(f"{self.name} changed after the job began; rerun once nothing is writing to it")


def extension_of(path: str) -> str:
    return _last_extension(shown(path).replace(os.sep, "/").rpartition("/")[2].partition(".")[2])


@lru_cache  # Listing and opening ask nine times for each file, and a folder's files have few different endings.
def _last_extension(ending: str) -> str:
    return next((extension for extension in reversed(ending.lower().split(".")) if extension not in COMPRESSED), "")


@dataclass(frozen=True, slots=True)
class FileRange:
    """A file, or a `span` of it: row groups of Parquet, else the records that start in a range of bytes."""

    file: File
    size: int | None
    span: tuple[int, int] | None = None
    is_last: bool = True  # Whether the file ends with it.
    window: int = 0  # What a large zstd window takes.
    pages: int = 0  # What Parquet pages or Arrow record batches are likely to take as they are read.
    footer: Any = None  # What was parsed of a Parquet file to cut it into pieces, so that no piece parses it again.
