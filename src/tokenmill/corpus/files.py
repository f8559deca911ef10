"""A file of the corpus, wherever it is, and what its name says of it.

A new format is a row of `FORMATS`, and a module in `readers/` with these functions:

    read(content, batch_bytes)    gives the chunks of an open `Content`
    cut(content, range_bytes)     gives the `FileRange`s of a large file, if the format `can_cut`

A reader that can give rows of Python values gets `--column`, `--keep`, `--where` and `--chat` from `rows.RowReader`.
"""

import os
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.files.remote import is_url, shown

STDIN = "-"
COMPRESSED = {"gz", "gzip", "zst", "zstd", "bz2", "xz"}


class Format(NamedTuple):
    module: str  # It is imported on first use, since some load PyArrow.
    extensions: tuple[str, ...] = ()
    signature: bytes = b""  # A regex for the first bytes, where the name does not tell.
    has_columns: bool = True  # Whether `--keep` and `--where` apply, and `--documents` and `--separator` do not.
    has_rows: bool = True  # Whether `--chat` applies.
    is_binary: bool = False  # Whether it is read out of order, and not decoded as text.
    is_archive: bool = False
    can_cut: bool = False


FORMATS = {
    "text": Format("text", ("txt", "text", "md"), has_columns=False, has_rows=False, can_cut=True),
    "jsonl": Format("jsonl", ("jsonl", "ndjson", "jsonlines"), can_cut=True),
    "json": Format("jsonl", ("json",)),
    "csv": Format("delimited", ("csv",)),
    "tsv": Format("delimited", ("tsv",)),
    "parquet": Format("parquet", ("parquet", "pq"), rb"PAR1\x15", is_binary=True, can_cut=True),
    "tar": Format("archive", (), rb".{257}ustar[\0 ]", is_binary=True, is_archive=True),
    "zip": Format("archive", (), rb"PK\x03\x04|PK\x05\x06", is_binary=True, is_archive=True),
    "arrow": Format(
        "arrow", ("arrow", "arrows", "feather", "ipc"), rb"ARROW1\0\0|\xff{4}.{0,7}\0", is_binary=True, can_cut=True
    ),
    "wet": Format("record_formats", (), rb"WARC/\d\.\d+\r?\n", has_rows=False),
    "wikiextractor": Format("record_formats", (), rb'\s*<doc id="[^\n]*title="[^\n]*>\r?\n', has_rows=False),
    "mediawiki": Format("record_formats", (), rb"\s*(?:<\?xml[^>]*>\s*)?<mediawiki[\s>]", has_rows=False),
    "fasta": Format("record_formats", has_rows=False),  # It has no signature: see `detection.py`.
}

BY_EXTENSION = {extension: name for name, row in FORMATS.items() for extension in row.extensions}

_SIGNATURES = {name: re.compile(row.signature, re.DOTALL) for name, row in FORMATS.items() if row.signature}


def match_signature(head: bytes, *, binary: bool) -> str:
    """Gives the first binary, or else text, format whose signature a file's `head` has; or ""."""
    matches = (name for name, regex in _SIGNATURES.items() if FORMATS[name].is_binary == binary and regex.match(head))
    return next(matches, "")


@cache
def load_reader(name: str) -> Any:
    """Gives the module that reads a format."""
    return import_module(f"tokenmill.corpus.readers.{FORMATS[name].module}")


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
