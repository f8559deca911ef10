"""zip and tar archives, whose members are chosen, ordered and read as the files of a folder are."""

import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tokenmill.corpus.choosing import choose
from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.columns import SourceColumn
from tokenmill.corpus.compression import unpacked
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.streams import POISON, Stream, open_seekable
from tokenmill.corpus.tree import Tree
from tokenmill.errors import TokenmillError
from tokenmill.execution.reservations import current_reservation
from tokenmill.progress import format_count
from tokenmill.text.statistics import LEFT_OUT

READ_AHEAD = 1 << 20  # Of a remote archive.

# What a member takes in an index and while the members are chosen, as measured.
_BYTES_PER_MEMBER, _BYTES_PER_CHARACTER = 350, 3
_BYTES_PER_ZIP_ENTRY = 450  # More, in zipfile's own index.
_LEAST_ZIP_ENTRY = 46  # In the file.
_NO_FILE = -1  # The size of a symbolic link or a device.
_ENCRYPTED = 1  # Among the flags of a zip's member.
# zipfile raises NotImplementedError, a RuntimeError, for a compression that it lacks, such as Windows' Deflate64.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


class _Locked(RuntimeError):
    """A member needs a password."""


class _Index:
    """The members of an archive but its folders, by number. Several may have one name, as after `tar -r`."""

    def __init__(self, source: Any, file: File, memory: int | None) -> None:
        self._source, self._file, self._reservation = source, file, current_reservation(memory)
        self.names: list[str] = []
        self.sizes = array("q")

    def load(self) -> None:
        """Lists the members up to any damage."""
        raise NotImplementedError

    def open(self, number: int) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        self._reservation.release(self._file)

    def _add(self, name: str, size: int) -> None:
        self.names.append(_normalize(name))
        self.sizes.append(size)

    def _reserve(self, members: int, nbytes: int) -> None:
        problem = f"{self._file.name} has {format_count(members, 'member')}, too many to list in the memory allowed"
        self._reservation.reserve(self._file, nbytes, problem, ", or split it into smaller archives")


class _ZipIndex(_Index):
    def load(self) -> None:
        if end := zipfile._EndRecData(self._source):  # type: ignore[attr-defined]  # Only this tells the size first.
            listing = min(end[zipfile._ECD_SIZE], self._source.seek(0, os.SEEK_END))  # type: ignore[attr-defined]
            members = min(end[zipfile._ECD_ENTRIES_TOTAL], listing // _LEAST_ZIP_ENTRY)  # type: ignore[attr-defined]
            self._reserve(
                members, members * (_BYTES_PER_MEMBER + _BYTES_PER_ZIP_ENTRY) + listing * _BYTES_PER_CHARACTER
            )
        self._archive = zipfile.ZipFile(self._source)
        self._members = [member for member in self._archive.infolist() if not member.is_dir()]
        for member in self._members:
            self._add(member.filename, member.file_size)

    def open(self, number: int) -> Any:
        if self._members[number].flag_bits & _ENCRYPTED:
            raise _Locked
        return self._archive.open(self._members[number])


class _TarIndex(_Index):
    """Keeps only where each member's content starts: tarfile's own record of a member takes about a kilobyte."""

    def load(self) -> None:
        self._starts, self._sparse = array("q"), dict[int, Any]()
        numbers = dict[str, int]()  # The last member of each name, which is the one that a hard link means.
        count, nbytes, room = 0, 0, self._reservation.room_for(self._file)
        try:
            for member in self._walk():
                count, nbytes = count + 1, nbytes + _BYTES_PER_MEMBER + len(member.name) * _BYTES_PER_CHARACTER
                if nbytes > room:  # The rest is only counted, for the refusal.
                    continue
                if nbytes > self._reservation.share:
                    self._reserve(count, nbytes)
                if member.islnk() and (target := numbers.get(_normalize(member.linkname))) is not None:
                    start, size = self._starts[target], self.sizes[target]
                else:
                    start, size = member.offset_data, member.size if member.isfile() else _NO_FILE
                if member.sparse is not None:
                    self._sparse[start] = member.sparse
                self._add(member.name, size)
                self._starts.append(start)
                numbers[self.names[-1]] = count - 1
        finally:
            self._reserve(count, nbytes)

    def open(self, number: int) -> Any:
        member = tarfile.TarInfo()
        member.offset_data, member.size = self._starts[number], self.sizes[number]
        member.sparse = self._sparse.get(member.offset_data)
        return self._archive.extractfile(member)

    def _walk(self) -> Iterator[tarfile.TarInfo]:
        size = self._source.seek(0, os.SEEK_END)
        self._source.seek(0)
        self._archive = archive = tarfile.TarFile(fileobj=self._source)
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            if not member.isdir() and archive.offset <= size:
                yield member
        self._source.seek(archive.offset)
        end = self._source.read(READ_AHEAD)
        if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):  # tarfile takes a cut or a bad header for the end.
            raise tarfile.ReadError("its last sound member is not followed by the end mark alone")


def _normalize(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    reader = _ArchiveReader(content)
    content.tell = lambda: reader.consumed
    return reader.chunks(None if content.is_plain else content.stream, batch_bytes)


class _ArchiveReader:
    """`consumed` says how much of the archive its members have taken so far."""

    def __init__(self, content: Content) -> None:
        self._file, self._kind, self._options, self._depth = (
            content.file,
            content.format,
            content.options,
            content.depth,
        )
        self._of_members = replace(self._options, on_column=self._options.on_column or SourceColumn().require_same)
        self.consumed = 0

    def chunks(self, content: Stream | None, batch_bytes: int) -> Iterator[AnyChunk]:
        with open_seekable(self._file, content, READ_AHEAD) as source:
            index = (_ZipIndex if self._kind == "zip" else _TarIndex)(source, self._file, self._options.memory)
            is_whole = True
            try:
                index.load()
            except _DAMAGE as error:
                self._give_up(self._file, error)
                is_whole = False
            chosen = self._choose(index)
            if is_whole and not chosen:
                raise TokenmillError(f"{self._file.name} holds no file, or only hidden ones; check the archive")
            total, done = sum(index.sizes[number] for number in chosen) + 1, 0
            for number in chosen:
                file, stream = self._open(index, number)
                for chunk in self._open_member(file, stream).chunks(batch_bytes):
                    self.consumed = (self._file.size or 0) * (done + stream.tell()) // total
                    yield chunk
                done += index.sizes[number]
            index.close()
            if not is_whole:
                yield skipped_row()

    def _open_member(self, file: File, stream: Stream) -> Content:
        return Content(lambda *_: stream, FileRange(file, file.size), self._of_members, self._depth + 1)

    def _choose(self, index: _Index) -> list[int]:
        """The members to read, in the order of a folder's files. Those of one name keep the archive's order."""
        order = sorted(range(len(index.names)), key=lambda number: index.names[number].replace("/", "\0"))
        numbers = {index.names[number]: number for number in order}

        def read_head(name: str, size: int) -> bytes:
            file, stream = self._open(index, numbers[name])
            return unpacked(stream, file, ReadState.of(self._options, self._options.memory)).peek(size)

        sizes = {name: None if index.sizes[at] == _NO_FILE else index.sizes[at] for name, at in numbers.items()}
        choice = choose(Tree(self._file.name, sizes, read_head, is_archive=True), self._options)
        if notice := choice.notice("unpack them"):
            self._options.remark(notice)
        for name in choice.recorded(self._file.name):
            self._options.guess(LEFT_OUT, name)
        wanted = set(choice.read)
        return [number for number in order if index.names[number] in wanted and index.sizes[number] != _NO_FILE]

    def _open(self, index: _Index, number: int) -> tuple[File, Stream]:
        file = File(f"{self._file.name}/{index.names[number]}", index.sizes[number], seekable=False)
        return file, Stream.of(self._pieces(file, partial(index.open, number)))

    def _pieces(self, file: File, opener: Callable[[], Any]) -> Iterator[bytes]:
        try:
            with opener() as member:
                yield from iter(partial(member.read, READ_AHEAD), b"")
        except _DAMAGE as error:
            self._give_up(file, error)
            yield POISON

    def _give_up(self, file: File, error: Exception) -> None:
        cause = " ".join(str(error).split())[:200]
        if isinstance(error, _Locked):
            self._options.skip_rest(f"{file.name} is locked with a password", "unpack the archive first")
        elif isinstance(error, NotImplementedError):
            problem = f"{file.name} is packed in a way that Python cannot read ({cause})"
            self._options.skip_rest(problem, "unpack the archive first")
        else:
            self._options.skip_rest(f"{file.name}: the {self._kind} archive is cut off or damaged ({cause})")
