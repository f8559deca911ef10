"""Opening a file of the corpus, wherever it is, and noticing if it is no longer the one that was listed."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryFile
from typing import Any

from tokenmill.corpus import remote
from tokenmill.corpus.files import STDIN, File
from tokenmill.corpus.streams import Stream
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import cache_folder, writing

# Gives the bytes from a start to a stop. Each call ends the stream before, and a file that cannot seek allows only one.
ReadRange = Callable[[int, int], Stream]
END = sys.maxsize


@contextmanager
def open_file(file: File) -> Iterator[ReadRange]:
    try:
        if file.is_remote:
            yield partial(_remote_range, file)
            remote.require_unchanged(file)
        elif file.path == STDIN:
            yield partial(_local_range, file, sys.stdin.buffer)
        else:
            with open(file.path, "rb", buffering=0) as source:
                _require_unchanged(file, source)
                yield partial(_local_range, file, source)
                _require_unchanged(file, source)
    except (FileNotFoundError, NotADirectoryError):
        raise TokenmillError(
            f"{file.name} was there when the job began, but the process that reads it cannot see it; "
            "keep it in place, and on a cluster use a path or URL that every worker can read"
        ) from None
    except OSError as error:
        raise TokenmillError(f"cannot read {file.name}: {error.strerror or error}; fix that and rerun") from error


@contextmanager
def open_seekable(file: File, content: Stream | None, read_ahead: int) -> Iterator[Any]:
    """For formats with an index. If the `content` is not the file as it lies, or cannot seek, it is copied to disk."""
    if content is not None:
        with TemporaryFile(dir=cache_folder()) as spool:
            for piece in content.pieces():
                with writing(cache_folder()):
                    spool.write(piece)
                    spool.flush()
            spool.seek(0)
            yield spool
    else:
        with remote.open_ranges(file, read_ahead) if file.is_remote else open(file.path, "rb") as source:
            yield source


def _local_range(file: File, source: Any, start: int, stop: int) -> Stream:
    if file.seekable:
        source.seek(start)
    return Stream(source.readinto, stop - start)


def _remote_range(file: File, start: int, stop: int) -> Stream:
    return Stream.of(remote.pieces(file, start, min(stop, file.size or 0)) if file.seekable else remote.download(file))


def _require_unchanged(file: File, source: Any) -> None:
    if not file.is_pipe:
        status = os.fstat(source.fileno())
        file.require_same(status.st_size, str(status.st_mtime_ns))
