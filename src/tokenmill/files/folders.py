"""A folder to write in and read back, on this machine or at any fsspec URL.

Its files go by names that may hold `/`. It pickles as its location, which is also its `str`. Reading a missing file
raises FileNotFoundError, and every other failure is a TokenmillError.
"""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.files.local import atomic_file, writing
from tokenmill.files.remote import is_web, read_range, request, shown

Location = str | os.PathLike[str]


def folder_at(location: Location) -> "Folder":
    """The folder at a path or URL. It need not exist."""
    text = _spelled(location).removeprefix("file://")
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return LocalFolder(Path(text).expanduser().absolute())
    return RemoteFolder(text if is_web(text) and "?" in text else f"{scheme}://{rest.rstrip('/')}")


def file_at(location: Location) -> tuple["Folder", str]:
    """The folder that holds the file at a path or URL, and the file's name."""
    text = _spelled(location)
    path, mark, query = text.partition("?") if is_web(text) else (text, "", "")
    parent, name = os.path.split(path)
    return folder_at((f"{parent}//" if parent.endswith(":") else parent or ".") + mark + query), name


def _spelled(location: Location) -> str:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"expected a path or a URL, not {location!r}")
    return os.fspath(location)


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A seekable file that takes the name only when the block ends without an error. Makes the folders above."""
        path = self.path / name
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        return atomic_file(path)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        try:
            with open(os.path.join(self.path, name), "rb") as file:
                yield file
        except (FileNotFoundError, NotADirectoryError) as error:
            raise FileNotFoundError(f"{self}/{name}") from error
        except OSError as error:
            raise TokenmillError(f"cannot read {self}/{name}: {error.strerror or error}") from error

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def size(self, name: str) -> int | None:
        """A file's bytes, or None if there is no such file."""
        try:
            status = os.stat(self.path / name)
        except OSError:
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def modified(self, name: str) -> float | None:
        """When a file was written, in seconds since 1970; None if there is no such file, or no telling."""
        with suppress(OSError):
            return os.path.getmtime(self.path / name)
        return None

    def sizes(self, subfolder: str = "") -> dict[str, int | None]:
        """What lies directly in the folder, or in a subfolder, by name from the top. A folder's size is None."""
        found: dict[str, int | None] = {}
        try:
            entries = list(os.scandir(self.path / subfolder))
        except (FileNotFoundError, NotADirectoryError):
            return found
        except OSError as error:
            raise TokenmillError(f"cannot list {self.path / subfolder}: {error.strerror or error}") from error
        for entry in entries:
            with suppress(FileNotFoundError):  # Renamed since it was listed.
                found[f"{subfolder}/{entry.name}".lstrip("/")] = None if entry.is_dir() else entry.stat().st_size
        return found

    def remove(self, names: Iterable[str]) -> None:
        """Deletes those of the files that exist, and the subfolders that this leaves empty."""
        parents = set()
        for path in (self.path / name for name in names):
            with writing(path):
                path.unlink(missing_ok=True)
            parents.add(path.parent)
        for parent in parents - {self.path}:
            with suppress(OSError):
                parent.rmdir()


@dataclass(frozen=True)
class RemoteFolder:
    """Object stores cannot rename, but an object appears only once its upload is complete."""

    url: str

    def __str__(self) -> str:
        return shown(self.url)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        # Staged on the local disk, so that a failed upload can be sent again. Windows reopens only a closed file.
        with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="tokenmill-") as staging:
            with open(staged := os.path.join(staging, "upload"), "w+b") as file:
                yield file
            try:
                request("write", self.url_of(name), lambda system, path: _upload(system, staged, path))
            except FileNotFoundError as error:
                raise TokenmillError(f"cannot write {self}/{name}: {error}; create the bucket first") from error

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        return b"" if start == stop else request("read", self.url_of(name), partial(read_range, start=start, stop=stop))

    def size(self, name: str) -> int | None:
        try:
            return _size_of(request("read", self.url_of(name), lambda system, path: system.info(path)))
        except FileNotFoundError:
            return None

    def modified(self, name: str) -> float | None:
        with suppress(FileNotFoundError, TokenmillError):
            return float(request("read", self.url_of(name), lambda system, path: system.modified(path)).timestamp())
        return None

    def sizes(self, subfolder: str = "") -> dict[str, int | None]:
        def children(system: Any, path: str) -> dict[str, int | None]:
            entries = {entry["name"].rstrip("/"): entry for entry in system.ls(path, detail=True)}
            entries.pop(path, None)  # Some stores list the folder's own marker.
            return {f"{subfolder}/{os.path.basename(key)}".lstrip("/"): _size_of(entries[key]) for key in entries}

        try:
            return request("list", self.url_of(subfolder), children)
        except FileNotFoundError:
            return {}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                request("delete", self.url_of(name), lambda system, path: system.rm_file(path))

    def url_of(self, name: str) -> str:
        first, chain, rest = self.url.partition("?" if is_web(self.url) else "::")
        return f"{first}{'' if first.endswith('/') or not name else '/'}{name}{chain}{rest}"


Folder = LocalFolder | RemoteFolder


def _upload(system: Any, source: str, path: str) -> None:
    if not system.async_impl:  # Real directories, as over SFTP. Making one in an object store would make a bucket.
        system.makedirs(os.path.dirname(path), exist_ok=True)
    system.put_file(source, path)


def _size_of(entry: dict[str, Any]) -> int | None:
    return None if entry["type"] == "directory" else entry["size"]
