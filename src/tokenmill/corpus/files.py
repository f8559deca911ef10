"""A file of the corpus, wherever it is, and what its name says of it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from tokenmill.errors import TokenmillError

STDIN = "-"
COMPRESSED = {"gz", "gzip", "zst", "zstd", "bz2", "xz"}
FORMATS = {
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], "arrow"),
}


@dataclass(frozen=True, slots=True)
class File:
    """An absolute path or a URL, as it was when listed. Standard input and pipes have no size or version."""

    path: str
    size: int | None = None
    version: str | None = None
    seekable: bool = True

    @property
    def name(self) -> str:
        """For messages. A URL's query may be a secret signature."""
        return "standard input" if self.path == STDIN else self.path.partition("?")[0] if self.is_web else self.path

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def is_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def is_pipe(self) -> bool:
        return self.size is None and not self.is_remote

    @property
    def extension(self) -> str:
        """In lower case, and without that of a compression."""
        _, *extensions = os.path.basename(self.name).lower().split(".")
        return next((extension for extension in reversed(extensions) if extension not in COMPRESSED), "")

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.extension)

    def changed(self) -> TokenmillError:
        return TokenmillError(f"{self.name} changed after the job began; rerun once nothing is writing to it")

    def unseen(self) -> TokenmillError:
        return TokenmillError(
            f"{self.name} was there when the job began, but the process that reads it cannot see it; "
            "keep it in place, and on a cluster use a path or URL that every worker can read"
        )


def is_url(location: str) -> bool:
    return "://" in location and not os.path.isabs(location)


@contextmanager
def open_local(file: File) -> Iterator[BinaryIO]:
    if file.path == STDIN:
        yield sys.stdin.buffer
        return
    try:
        with open(file.path, "rb") as source:
            _require_unchanged(file, source)
            yield source
            _require_unchanged(file, source)
    except (FileNotFoundError, NotADirectoryError):
        raise file.unseen() from None
    except OSError as error:
        raise TokenmillError(f"cannot read {file.name}: {error.strerror or error}; fix that and rerun") from error


def local_version(status: os.stat_result) -> str:
    return str(status.st_mtime_ns)


def _require_unchanged(file: File, source: BinaryIO) -> None:
    status = os.fstat(source.fileno())
    if not file.is_pipe and (status.st_size, local_version(status)) != (file.size, file.version):
        raise file.changed()
