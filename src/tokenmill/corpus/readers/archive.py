"""zip and tar archives, whose members are chosen, ordered and read as the files of a folder are."""

import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tokenmill.corpus.chunks import AnyChunk, skipped_row
from tokenmill.corpus.files import File
from tokenmill.corpus.listing import choose_files
from tokenmill.corpus.opening import open_seekable
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.streams import POISON, Stream
from tokenmill.errors import TokenmillError

READ_AHEAD = 1 << 20  # Of a remote archive.

_ENCRYPTED = 1  # Among the flags of a zip's member.
# zipfile raises NotImplementedError, a RuntimeError, for a compression that it lacks, such as Windows' Deflate64.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)
Members = dict[
    str, tuple[int | None, Callable[[], Any]]
]  # By name: the size, unless it is no file, and how to open it.


class _Locked(RuntimeError):
    """A member needs a password."""


class ArchiveReader:
    """Reads each member with `read_member`. `consumed` says how much of the archive that has taken so far."""

    def __init__(
        self, file: File, kind: str, options: ReadState, read_member: Callable[[File, Stream], Iterator[AnyChunk]]
    ) -> None:
        self._file, self._kind, self._options, self._read_member = file, kind, options, read_member
        self.consumed = 0

    def chunks(self, content: Stream | None, batch_bytes: int) -> Iterator[AnyChunk]:
        with open_seekable(self._file, content, READ_AHEAD) as source:
            members, is_whole = Members(), True
            try:
                (_list_zip if self._kind == "zip" else _list_tar)(source, members)
            except _DAMAGE as error:
                self._give_up(self._file, error)
                is_whole = False
            files, openers = self._choose(members)
            if is_whole and not files:
                raise TokenmillError(f"{self._file.name} holds no file, or only hidden ones; check the archive")
            total, done = sum(file.size or 0 for file in files) + 1, 0
            for file in files:
                stream = Stream.of(self._pieces(file, openers[file]))
                for chunk in self._read_member(file, stream):
                    self.consumed = (self._file.size or 0) * (done + stream.tell()) // total
                    yield chunk
                done += file.size or 0
            if not is_whole:
                yield skipped_row()

    def _choose(self, members: Members) -> tuple[list[File], dict[File, Callable[[], Any]]]:
        folder, notices, openers = self._file.name, list[str](), {}
        for name, (size, opener) in members.items():
            name = posixpath.normpath(f"/{name}").lstrip("/")
            if "/." not in f"/{name}":
                openers[File(f"{folder}/{name}", size, seekable=False)] = opener
        files = choose_files(folder, openers, notices, lambda file: b"".join(self._pieces(file, openers[file])))
        for notice in notices:
            self._options.remark(
                notice.removeprefix(f"in {folder}, ").replace("name them or use a glob", "unpack them")
            )
        return files, openers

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


def _list_zip(source: Any, members: Members) -> None:
    archive = zipfile.ZipFile(source)
    for member in archive.infolist():
        if not member.is_dir():
            members[member.filename] = member.file_size, partial(_open_in_zip, archive, member)


def _open_in_zip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.flag_bits & _ENCRYPTED:
        raise _Locked
    return archive.open(member)


def _list_tar(source: Any, members: Members) -> None:
    """Adds the members up to any damage."""
    size = source.seek(0, os.SEEK_END)
    source.seek(0)
    archive = tarfile.TarFile(fileobj=source)
    for member in archive:
        if not member.isdir() and archive.offset <= size:
            is_file = member.isfile() or member.islnk()
            members[member.name] = member.size if is_file else None, partial(archive.extractfile, member)
    source.seek(archive.offset)
    end = source.read(READ_AHEAD)
    if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):  # tarfile takes a cut or a bad header for the end.
        raise tarfile.ReadError("its last sound member is not followed by the end mark alone")
