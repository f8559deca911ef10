"""Writing large files past the system's page cache.

Ids are written once and read much later. Filling the cache with them costs as much time as making them, and pushes out
the corpus.
"""

import errno
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import numpy as np

from tokenmill.types import Array, Bytes

SYNC_BYTES = 32 << 20  # A disk has a cache too. Emptying it as we go leaves little to wait for at the end.
_HUGE_PAGE = 2 << 20
_BLOCK = 1 << 16  # A multiple of any disk's.
_BUFFERS_AT_ONCE = 8  # Past 32 MB, malloc never reuses small pages, and NumPy asks for huge ones.

Submit = Callable[[Callable[[], None]], Future[None]]  # Runs calls in order, on a thread that may wait for the disk.


class Buffers:
    """Buffers of `size` bytes, a multiple of any disk's block. At most `queued` wait for the disk.

    They lie on huge pages, since the disk is handed a list of the pieces of memory to write. On a virtual machine, two
    pieces of 2 MB cost half as much processor time as a thousand of 4 kB.
    """

    def __init__(self, size: int, queued: int) -> None:
        self.room = threading.Semaphore(queued)
        self.idle: deque[Bytes] = deque()  # The last was used last. One that is never used takes no memory.
        self._size = size

    def take(self) -> Bytes:
        with suppress(IndexError):
            return self.idle.pop()
        spare = np.empty(_BUFFERS_AT_ONCE * self._size + _HUGE_PAGE, np.uint8)
        aligned = spare[-spare.ctypes.data % _HUGE_PAGE :]
        first, *others = np.split(aligned[: _BUFFERS_AT_ONCE * self._size], _BUFFERS_AT_ONCE)
        self.idle.extendleft(others)
        return first


class DirectWriter:
    """Appends to an empty, unwritten file. Its caller waits only while too many buffers are queued."""

    def __init__(self, file: BinaryIO, buffers: Buffers, submit: Submit) -> None:
        self._file, self._buffers, self._submit = file, buffers, submit
        self._writing: deque[Future[None]] = deque()
        self._buffer, self._used, self._unsynced = buffers.take(), 0, 0
        self._is_direct: bool | None = None  # Until the first write, which finds out what the file system allows.

    def append(self, array: Array) -> None:
        rest = array.view(np.uint8)
        while len(rest):
            size = min(len(rest), len(self._buffer) - self._used)
            self._buffer[self._used : self._used + size] = rest[:size]
            self._used, rest = self._used + size, rest[size:]
            if self._used == len(self._buffer):
                self._buffers.room.acquire()
                self._writing.append(self._submit(partial(self._write_queued, self._buffer)))
                self._buffer, self._used = self._buffers.take(), 0
        while self._writing and self._writing[0].done():
            self._writing.popleft().result()

    def finish(self) -> None:
        """Waits for the disk, and writes the rest."""
        while self._writing:
            self._writing.popleft().result()
        blocks = self._used - self._used % _BLOCK if self._used >= _HUGE_PAGE else 0
        self._write(self._buffer[:blocks])
        self._set_direct(False)
        self._write(self._buffer[blocks : self._used])
        self._buffers.idle.append(self._buffer)

    def _write_queued(self, buffer: Bytes) -> None:
        try:
            self._write(buffer)
            self._unsynced += len(buffer)
            if self._unsynced >= SYNC_BYTES:
                self._unsynced = 0
                os.fsync(self._file.fileno())
        finally:
            self._buffers.idle.append(buffer)
            self._buffers.room.release()

    def _write(self, content: Bytes) -> None:
        while len(content):
            if self._is_direct is None:
                self._set_direct(True)
            try:
                content = content[os.write(self._file.fileno(), content.data) :]
            except OSError as error:
                if not self._is_direct or error.errno != errno.EINVAL:  # Some file systems refuse only now.
                    raise
                self._set_direct(False)

    def _set_direct(self, direct: bool) -> None:
        self._is_direct = direct
        if sys.platform == "linux":
            import fcntl

            flags = fcntl.fcntl(self._file, fcntl.F_GETFL) & ~os.O_DIRECT
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
