"""What the readers of Parquet and Arrow files share: opening a file for Arrow, and telling damage from other faults."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import File
from tokenmill.corpus.options import ColumnPath
from tokenmill.corpus.readers.arrow_rows import TableRows
from tokenmill.corpus.streams import Stream, open_seekable
from tokenmill.errors import TokenmillError
from tokenmill.files.local import cache_folder, writing

FAILURES = (pa.ArrowException, OSError, UnicodeDecodeError)
PAGES = "pages"  # The purpose of these readers' reservations.
REQUEST_BYTES = 1 << 23


def is_damage(error: Exception) -> bool:
    """Whether one of the `FAILURES` is the fault of a file's content, and not of the disk, network or memory."""
    return not (getattr(error, "errno", None) or isinstance(error, FileNotFoundError | MemoryError))


@contextmanager
def open_table(file: File, content: Stream | None = None, read_ahead: int = 0) -> Iterator[Any]:
    """A file that Arrow can seek in, and reads without the GIL if it is local."""
    if content is None and not file.is_remote:
        with pa.OSFile(os.fsencode(file.path)) as source:
            yield source
    else:
        with open_seekable(file, content, read_ahead) as source:
            yield pa.PythonFile(_PiecewiseFile(source), "r")


class _PiecewiseFile:
    """Fills a long read by several requests. The answer to a single one would be held several times over."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def read(self, size: int = -1) -> Any:
        if size <= REQUEST_BYTES:
            return self._source.read(size)
        content, done = np.empty(size, np.uint8).data, 0
        while done < size and (piece := self._source.read(min(REQUEST_BYTES, size - done))):
            content[done : done + len(piece)] = piece
            done += len(piece)
        return content[:done]


class _PartialCopy(io.RawIOBase):
    """Reads as `source` does, but from `copy` where that has the bytes."""

    def __init__(self, source: Any, copy: Any) -> None:
        self._source, self._copy, self._position = source, copy, 0
        self.spans = list[tuple[int, int, int]]()  # Where each starts and stops in the source, and starts in the copy.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        at = self._position
        places = (place + at - start for start, stop, place in self.spans if start <= at and at + size <= stop)
        file, place = (self._source, at) if (found := next(places, None)) is None else (self._copy, found)
        file.seek(place)
        content: bytes = file.read(size)
        self._position += len(content)
        return content


@contextmanager
def copy_spans(source: Any, spans: Iterable[tuple[int, int]]) -> Iterator[Any]:
    """The same file, with some ranges of it fetched once: into memory, or if they are long, into the cache folder."""
    with SpooledTemporaryFile(REQUEST_BYTES, dir=os.fspath(cache_folder())) as copy:
        file = _PartialCopy(source, copy)
        for start, stop in spans:
            if 0 <= start < stop <= source.size():
                file.spans.append((start, stop, copy.tell()))
                for at in range(start, stop, REQUEST_BYTES):
                    piece = source.read_at(min(REQUEST_BYTES, stop - at), at)
                    with writing(cache_folder()):
                        copy.write(piece)
                        copy.flush()
        yield pa.PythonFile(file, "r")


class TableReader:
    """Reads the text column of a range of a file. `consumed` says how much of the range that has taken so far."""

    format: str
    read_ahead = 0  # The bytes to fetch beyond each read of a remote file.

    def __init__(self, content: Content) -> None:
        self.part, self.options = content.part, content.options
        self._unpacked = None if content.is_plain else content.stream
        self.row = self.consumed = 0
        content.tell = lambda: self.consumed
        self.is_remote = False  # Whether reads become requests.
        self.paths: list[ColumnPath] = []
        self.schema: Any = None

    def batches(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        """Finds the file's `schema` and the `paths` to read, and yields record batches that have those."""
        raise NotImplementedError

    def chunks(self, batch_bytes: int) -> Iterator[AnyChunk]:
        name, self.is_remote = self.part.file.name, self._unpacked is None and self.part.file.is_remote
        rows, count = None, 0
        try:
            with open_table(self.part.file, self._unpacked, self.read_ahead) as source:
                for batch in self.batches(source, batch_bytes):
                    rows = rows or TableRows(name, self.options, self.schema, self.paths)
                    rows.count_missing(batch)
                    yield from rows.read(batch, self.row, batch_bytes)
                    self.row, count = self.row + len(batch), count + len(batch)
            if rows:
                rows.missing.finish(count)
        except pa.ArrowMemoryError as error:
            raise TokenmillError(
                f"{name}, from row {self.row + 1:,}: damaged, or too large for this machine ({error}); "
                "fetch it again, or write it in smaller batches"
            ) from None
        except FAILURES as error:
            if not is_damage(error):
                raise
            place, cause = f"{name}, from row {self.row + 1:,}" if self.row else name, " ".join(str(error).split())
            self.options.skip_rest(f"{place}: cut off, damaged or not {self.format} ({cause[:200]})")
            yield skipped_row()
