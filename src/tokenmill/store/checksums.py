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
from tokenmill.storage.files import writing
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.storage.mapping import mapped
from tokenmill.store.manifest import CHECKSUMS, INDEX, PartFile
from tokenmill.types import Bytes, Json

PAGE = 4096  # The system reads no less. `crc32` would give up the GIL for each page if they were over 5 kB.
CRC_BYTES = 4
STEP = 1 << 22  # Of a long read.

Piece = tuple[int, memoryview]  # A position in a file, and the memory to fill from there.


class DamageError(TokenmillError):
    """A file is not what the manifest says."""


class Checksummer:
    """Follows a file as it is written."""

    def __init__(self) -> None:
        self.pages = array("I", [0])
        self._whole, self._crc, self._size = xxhash.xxh3_64(), 0, 0

    def update(self, content: Any) -> None:
        view = memoryview(content).cast("B")
        self._whole.update(view)
        crc, start, append = self._crc, 0, self.pages.append
        for stop in range(PAGE - self._size % PAGE, len(view) + 1, PAGE):
            append(crc := crc32(view[start:stop], crc))
            start = stop
        self._crc, self._size = crc32(view[start:], crc), self._size + len(view)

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
        self._folder, self._name, self._closing = folder, name, closing

    def append(self, values: Any) -> None:
        self.write(np.ascontiguousarray(values).view(np.uint8))

    def finish(self) -> None:
        """Writes what was held back."""

    def write(self, content: Any) -> None:
        self.file = self.file or self._closing.enter_context(self._folder.create(self._name))
        with writing(f"{self._folder}/{self._name}"):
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
        """Reads pieces in the order of their positions. If the file is remote, that is one request."""
        if self.path is None:
            first = pieces[0][0]
            content = self.read(first, max(start + len(target) for start, target in pieces))
            for start, target in pieces:
                target[:] = content[start - first : start - first + len(target)]
            return
        try:
            with open(self.path, "rb", buffering=0) as file:
                for start, target in pieces:
                    self._fill_from(file, start, target)
        except OSError as error:
            self._fail_to_open(error)

    def _fill_from(self, file: Any, start: int, target: memoryview) -> None:
        stop = start + len(target)
        if len(target) > STEP:
            for at in range(0, len(target), STEP):
                self._fill_from(file, start + at, target[at : at + STEP])
        elif (start | stop) % PAGE:
            first, end = self._widen(start, stop)
            file.seek(first)
            self.check(content := file.read(end - first), first, end)
            target[:] = memoryview(content)[start - first : stop - first]
        else:
            file.seek(start)
            self.check(target[: file.readinto(target)], start, stop)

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
