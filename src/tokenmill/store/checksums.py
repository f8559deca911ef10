"""Writes a part's files with checksums, and reads any range of one with proof that it is as it was written.

A part's `.crc` file has, for each of its other files, the CRC-32 of the first 0, 4096, 8192, ... bytes, and of all. A
CRC can go on from an earlier value, so one call checks any number of pages:

    crc32(pages 3 to 7, starting from checksums[3]) == checksums[8]
"""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, BinaryIO, NoReturn

import numpy as np
import xxhash
from isal.isal_zlib import crc32

from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.files.folders import Folder, LocalFolder
from tokenmill.files.local import mapped, writing
from tokenmill.store.manifest import CHECKSUMS, INDEX, PartFile
from tokenmill.types import Bytes, Json

PAGE = 4096  # The system reads no less. `crc32` would give up the GIL for each page if they were over 5 kB.
CRC_BYTES = 4
STEP = 1 << 22  # Of a long read.

Piece = tuple[int, memoryview]  # A position in a file, and the memory to fill from there.


_ZEROS = np.zeros(32, np.int64)


def clear_vector_state() -> None:
    """Call it after `crc32`, whose AVX-512 code leaves out VZEROUPPER. That slows all later SSE code in the thread.

    Reading blocks took a fifth longer on an AMD EPYC. NumPy's vector loops end with the missing instruction.
    """
    np.add(_ZEROS, _ZEROS)


class DamageError(TokenmillError):
    """A file is not what the manifest says."""


CrcPages = Callable[[memoryview, int], "array[int]"]


def crc_pages(content: memoryview, crc: int) -> "array[int]":
    """The CRC at the end of each whole page of `content`, going on from `crc`."""
    stops = range(PAGE, len(content) + 1, PAGE)
    return array("I", [crc := crc32(content[stop - PAGE : stop], crc) for stop in stops])


class Checksummer:
    """Follows a file as it is written."""

    def __init__(self) -> None:
        self.pages = array("I", [0])
        self.crc_pages: CrcPages = crc_pages
        self._whole, self._crc, self._size = xxhash.xxh3_64(), 0, 0

    def update(self, content: Any) -> None:
        view = memoryview(content).cast("B")
        self._whole.update(view)
        missing, self._size = -self._size % PAGE, self._size + len(view)
        if 0 < missing <= len(view):
            self._crc, view = crc32(view[:missing], self._crc), view[missing:]
            self.pages.append(self._crc)
        if whole := len(view) - len(view) % PAGE:
            self.pages += self.crc_pages(view, self._crc)
            self._crc = self.pages[-1]
        self._crc = crc32(view[whole:], self._crc)
        clear_vector_state()

    def finish(self) -> PartFile:
        if self._size % PAGE:
            self.pages.append(self._crc)
        return PartFile(self._size, self._whole.hexdigest())


class ColumnWriter:
    """Writes one part's values end to end. A column that gets none has no file. The file appears as `closing` ends."""

    def __init__(self, folder: Folder, name: str, closing: ExitStack) -> None:
        self.checksummer = Checksummer()
        self.file: BinaryIO | None = None
        self.fields: Json = {}  # What the manifest says of the part because of this column.
        self._folder, self._name, self._closing, self._place = folder, name, closing, f"{folder}/{name}"

    def append(self, values: Any) -> None:
        self.write(np.ascontiguousarray(values).view(np.uint8))

    def finish(self) -> None:
        """Writes what was held back."""

    def write(self, content: Any) -> None:
        self.file = self.file or self._closing.enter_context(self._folder.create(self._name))
        with writing(self._place):
            self._write_to(self.file, content)
        self.checksummer.update(content)

    def _write_to(self, file: BinaryIO, content: Any) -> None:
        file.write(content)


def locate_checksums(files: Mapping[str, PartFile]) -> dict[str, slice]:
    """Which bytes of a part's `.crc` file are about each of its files. The index is always checked whole."""
    places, start = {}, 0
    for suffix in sorted(files.keys() - {INDEX, CHECKSUMS}):
        places[suffix] = slice(start, start := start + CRC_BYTES * (1 - -files[suffix].size // PAGE))
    return places


class CheckedFile:
    """One file of a store. It is open only during a call. Without `pages`, only `stream` can check what it reads."""

    def __init__(self, folder: Folder, name: str, expected: PartFile, remedy: str) -> None:
        self.folder, self.name, (self.size, self.xxh3), self._remedy = folder, name, expected, remedy
        self.path = os.path.join(folder.path, name) if isinstance(folder, LocalFolder) else None
        self.pages: Sequence[int] | None = None

    def read(self, start: int, stop: int) -> memoryview:
        first, end = (start, stop) if self.pages is None else self._widen(start, stop)
        try:
            content = memoryview(self.folder.read(self.name, first, end))
        except FileNotFoundError:
            self.fail("it is missing")
        self.check(content, first, end)
        return content[start - first : stop - first]

    def fill(self, pieces: list[Piece]) -> None:
        """Reads pieces. If the file is remote, they are in the order of their positions, and make one request."""
        if self.path is None:
            first = pieces[0][0]
            content = self.read(first, max(start + len(target) for start, target in pieces))
            for start, target in pieces:
                target[:] = content[start - first : start - first + len(target)]
            return
        for start, target in self._fill_directly(self.path, pieces) if hasattr(os, "preadv") else pieces:
            target[:] = self.read(start, start + len(target))

    def _fill_directly(self, path: str, pieces: list[Piece]) -> list[Piece]:
        """The path of training: one system call for each piece, and no copy. Gives the pieces for which it failed.

        The rest of a piece's first and last page is read into `spare`, only to be checked.
        """
        failed, pages, size, spare = [], self.pages or (), self.size, memoryview(bytearray(2 * PAGE))
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                for start, target in pieces:
                    stop = start + len(target)
                    before, after = start % PAGE, -stop % PAGE
                    first, end = start // PAGE, (stop + after) // PAGE
                    if stop + after > size:
                        after = size - stop
                    head, tail = spare[:before], spare[PAGE : PAGE + after]
                    count = os.preadv(descriptor, (head, target, tail), start - before)
                    crc = crc32(tail, crc32(target, crc32(head, pages[first])))
                    if crc != pages[end] or count != before + stop - start + after:
                        failed.append((start, target))
            finally:
                os.close(descriptor)
        except OSError:
            return pieces
        return failed

    def stream(self, step: int = STEP, threads: int = 1) -> Iterator[memoryview]:
        """The whole file, `step` bytes at a time. Raises at the end, at the latest, if it is damaged."""
        found, starts = xxhash.xxh3_64(), range(0, self.size, step)
        threads = max(min(threads, len(starts)), 1)
        for content in ordered_map(lambda start: self.read(start, min(start + step, self.size)), starts, threads):
            found.update(content)
            yield content
        if found.hexdigest() != self.xxh3:
            self.fail("its checksum is wrong")

    def map(self) -> Bytes:
        """A local file, mapped into memory for as long as the array is kept. Only its size is checked."""
        try:
            with open(str(self.path), "rb") as file:
                self.require_size(os.fstat(file.fileno()).st_size)
                return mapped(file)
        except OSError as error:
            self._fail_to_open(error)

    def check_mapped(self, content: Bytes, start: int, stop: int) -> None:
        first, end = self._widen(start, stop)
        self.check(content[first:end], first, end)

    def check(self, content: Any, first: int, end: int) -> None:
        """Raises unless `content` is the whole pages from the byte `first` to the byte `end`."""
        if len(content) != end - first:
            self.require_size(self.folder.size(self.name))
            self.fail("it ends early")
        if (pages := self.pages) is not None and crc32(content, pages[first // PAGE]) != pages[-(-end // PAGE)]:
            self.fail(f"its checksum is wrong between bytes {first:,} and {end:,}")
        clear_vector_state()

    def require_size(self, found: int | None) -> None:
        if found != self.size:
            self.fail("it is missing" if found is None else f"it has {found:,} bytes instead of {self.size:,}")

    def fail(self, cause: str) -> NoReturn:
        raise DamageError(f"{self.folder}/{self.name} is damaged: {cause}; {self._remedy}") from None

    def _fail_to_open(self, error: OSError) -> NoReturn:
        if isinstance(error, FileNotFoundError):
            self.fail("it is missing")
        raise TokenmillError(f"cannot read {self.folder}/{self.name}: {error.strerror or error}") from error

    def _widen(self, start: int, stop: int) -> tuple[int, int]:
        end = stop + -stop % PAGE
        return start - start % PAGE, end if end < self.size else self.size


def write_checksums(contents: Iterable[Any], write: Callable[[Any], object]) -> PartFile:
    """Writes the checksums of a file's pages as its `contents` pass, and so takes no memory for a huge one."""
    checksummer = Checksummer()
    for content in contents:
        checksummer.update(content)
        write(checksummer.pages)
        del checksummer.pages[:]
    found = checksummer.finish()
    write(checksummer.pages)
    return found
