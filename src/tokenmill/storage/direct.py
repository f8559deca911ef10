"""Writing a large file past the system's page cache.

Ids are written once and read much later. Filling the cache with them costs as much time as making them, and pushes out
the corpus.
"""

import errno
import mmap
import os
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from tokenmill.types import Array, Bytes

BUFFER_BYTES = 4 << 20  # A multiple of any disk's block size, as direct writes demand.
MAX_BUFFERS = 8  # Disks take writes unevenly. With fewer, the threads wait through each slow spell.


class DirectWriter:
    """Appends to one empty, unwritten file after another. A thread of its own waits for the disk."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokenmill-write")
        self._writing: deque[tuple[Future[None], Bytes]] = deque()
        self._idle: list[Bytes] = []
        self._buffer, self._used = _aligned_buffer(), 0

    def append(self, file: BinaryIO, array: Array) -> None:
        rest = array.view(np.uint8)
        while len(rest):
            size = min(len(rest), len(self._buffer) - self._used)
            self._buffer[self._used : self._used + size] = rest[:size]
            self._used, rest = self._used + size, rest[size:]
            if self._used == len(self._buffer):
                self._writing.append((self._thread.submit(_write, file, self._buffer, True), self._buffer))
                self._wait(MAX_BUFFERS - 1)
                self._buffer, self._used = self._idle.pop() if self._idle else _aligned_buffer(), 0

    def finish(self, file: BinaryIO) -> None:
        """Writes what is left for `file`."""
        self._wait(0)
        _write(file, self._buffer[: self._used], False)
        self._used = 0

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _wait(self, allowed: int) -> None:
        while len(self._writing) > allowed:
            written, buffer = self._writing.popleft()
            written.result()
            self._idle.append(buffer)


def _aligned_buffer() -> Bytes:
    spare = np.empty(BUFFER_BYTES + mmap.PAGESIZE, np.uint8)
    return spare[-spare.ctypes.data % mmap.PAGESIZE :][:BUFFER_BYTES]


def _write(file: BinaryIO, content: Bytes, direct: bool) -> None:
    _set_direct(file, direct)
    while len(content):
        try:
            content = content[os.write(file.fileno(), content.data) :]
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:  # Some file systems refuse only now.
                raise
            direct = False
            _set_direct(file, direct)


def _set_direct(file: BinaryIO, direct: bool) -> None:
    if sys.platform == "linux":
        import fcntl

        flags = fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_DIRECT
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
