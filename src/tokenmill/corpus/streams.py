"""A file of the corpus as a stream of bytes and as UTF-8, wherever it is. Notices if it has changed since listing."""

import codecs
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from tokenmill.corpus import remote
from tokenmill.corpus.files import STDIN, File
from tokenmill.corpus.options import MARK_INVALID
from tokenmill.errors import TokenmillError
from tokenmill.files.local import cache_folder, writing
from tokenmill.text.strings import padded
from tokenmill.types import Bytes

HEAD_BYTES = 1 << 16  # What formats are told apart by.
PIECE_BYTES = 1 << 18
POISON = b"\xff"  # No UTF-8 has it, so the row that gets it is found bad, and is counted.

_NOTHING = np.empty(0, np.uint8)
_BYTE_ORDER_MARKS = {
    "\ufeff".encode(name): name for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
}


class Stream(io.RawIOBase):
    """At most `limit` bytes from a function like `readinto`. Reads come up short only at the end.

    Unlike `io.BufferedReader` it takes bytes back, looks any distance ahead, and copies without the GIL.
    """

    def __init__(self, read_into: Callable[[Any], int], limit: int = sys.maxsize) -> None:
        self._read_into, self._unread, self._ahead, self._given = read_into, limit, _NOTHING, 0

    @classmethod
    def of(cls, pieces: Iterable[Any]) -> "Stream":
        """The bytes of some buffers, end to end."""
        arrays, held = (np.frombuffer(piece, np.uint8) for piece in pieces if len(piece)), _NOTHING

        def read_into(target: Bytes) -> int:
            nonlocal held
            held = held if len(held) else next(arrays, _NOTHING)
            size = min(len(target), len(held))
            target[:size], held = held[:size], held[size:]
            return size

        return cls(read_into)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._given - len(self._ahead)

    def readinto(self, buffer: Any) -> int:
        target = np.frombuffer(buffer, np.uint8)
        size = min(len(target), len(self._ahead))
        target[:size], self._ahead = self._ahead[:size], self._ahead[size:]
        while size < len(target) and self._unread:
            more = self._read_into(target[size : size + min(self._unread, len(target))])
            size, self._given = size + more, self._given + more
            self._unread = self._unread - more if more else 0
        return size

    def take(self, wanted: int) -> tuple[Bytes, int]:
        """The next bytes in a padded buffer of their own, and how many they are."""
        wanted = min(wanted, len(self._ahead) + self._unread)  # A small file gets a small buffer.
        raw = padded(wanted)
        return raw, self.readinto(raw[:wanted])

    def put_back(self, taken: Bytes) -> None:
        self._ahead = np.concatenate([taken, self._ahead]) if len(self._ahead) else taken

    def peek(self, wanted: int = HEAD_BYTES) -> bytes:
        if len(self._ahead) < wanted and self._unread:
            raw, size = self.take(wanted)
            self.put_back(raw[:size])
        return self._ahead[:wanted].tobytes()

    def pieces(self) -> Iterable[bytes]:
        return iter(partial(self.read, PIECE_BYTES), b"")


def decoded(stream: Stream, name: str, encoding: str | None) -> tuple[Stream, str]:
    """The stream past its byte order mark and as UTF-8, yet to be validated; and the encoding that it had."""
    head = stream.peek()
    if mark := next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b""):
        encoding = _BYTE_ORDER_MARKS[stream.read(len(mark))]
    if encoding in ("utf-8", "utf-8-sig") or (encoding is None and b"\0" not in head):
        return stream, "utf-8"
    even, odd = head[::2].count(0), head[1::2].count(0)
    byte_order = "-be" if even > odd else "-le"
    if encoding is None:
        # UTF-16 of Latin text is also valid UTF-8, with every other byte zero, so it must not pass unnoticed.
        if len(head) >= 8 and max(even, odd) > max(len(head) / 4, 16 * min(even, odd)) and b"\0\0\0" not in head:
            raise TokenmillError(
                f"{name}, line 1: this looks like UTF-16 without a byte order mark; "
                f"pass --encoding utf-16{byte_order}, or --encoding utf-8 if it is not"
            )
        return stream, "utf-8"
    encoding += byte_order if encoding in ("utf-16", "utf-32") else ""  # Their decoders insist on a mark.
    texts = codecs.iterdecode(stream.pieces(), encoding, MARK_INVALID)
    return Stream.of(text.encode(errors=MARK_INVALID) for text in texts), encoding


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
