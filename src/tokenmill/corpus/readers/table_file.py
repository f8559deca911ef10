"""What the readers of Parquet and Arrow files share: opening a file for Arrow, and telling damage from other faults."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa

from tokenmill.corpus import remote
from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.readers.arrow_columns import rows_in_order
from tokenmill.corpus.streams import Stream
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import cache_folder, writing

FAILURES = (pa.ArrowException, OSError, UnicodeDecodeError)


def is_damage(error: Exception) -> bool:
    """Whether one of the `FAILURES` is the fault of a file's content, and not of the disk, network or memory."""
    return not (getattr(error, "errno", None) or isinstance(error, FileNotFoundError | MemoryError))


@contextmanager
def open_table(file: File, content: Stream | None = None, read_ahead: int = 0) -> Iterator[Any]:
    """A seekable file, which Arrow reads without the GIL if it is local. `content` that cannot seek goes to disk."""
    if content is not None:
        with TemporaryFile(dir=cache_folder()) as spool:
            for piece in content.pieces():
                with writing(cache_folder()):
                    spool.write(piece)
            spool.seek(0)
            yield pa.PythonFile(spool, "r")
    elif file.is_remote:
        yield pa.PythonFile(remote.open_seekable(file, read_ahead), "r")
    else:
        with pa.OSFile(os.fsencode(file.path)) as source:
            yield source


class TableReader:
    """Reads the text column of a range of a file. `consumed` says how much of the range that has taken so far."""

    format: str
    read_ahead = 0  # The bytes to fetch beyond each read of a remote file.

    def __init__(self, part: FileRange, options: ReadOptions) -> None:
        self.part, self.options = part, options
        self.row = self.consumed = 0

    def columns(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        """The text column, as one Arrow array after another."""
        raise NotImplementedError

    def chunks(self, content: Stream | None, batch_bytes: int) -> Iterator[AnyChunk]:
        name = self.part.file.name
        try:
            with open_table(self.part.file, content, self.read_ahead) as source:
                for column in self.columns(source, batch_bytes):
                    for rows in rows_in_order(column, self.row):
                        yield from rows.chunks(name, self.options, batch_bytes)
                    self.row += len(column)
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
