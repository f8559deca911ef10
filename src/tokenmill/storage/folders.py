"""A folder to write in and read back, on this machine or at any fsspec URL."""

import os
import stat
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.storage.files import atomic_file, writing

Location = str | os.PathLike[str]
Result = TypeVar("Result")

RETRY_PAUSES = (0.1, 0.5, 2.0)  # Seconds, on top of whatever a file system's own client retries.


class Folder(ABC):
    """Files by name, where a name may hold `/`. It pickles as its location, which is also its `str`.

    Reading a missing file raises FileNotFoundError. Every other failure is a TokenmillError.
    """

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A seekable file that takes the name only when the block ends without an error. Makes the folders above."""

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """A range of a file's bytes, by default all."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """A file's bytes, or None if there is no such file."""

    @abstractmethod
    def sizes(self, subfolder: str = "") -> dict[str, int | None]:
        """What lies directly in the folder, or in a subfolder, by name from the top. A folder's size is None."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Deletes those of the files that exist, and the subfolders that this leaves empty."""

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)


def folder_at(location: Location) -> Folder:
    """The folder at a path or URL. It need not exist."""
    text = _spelled(location).removeprefix("file://")
    scheme, is_url, rest = text.partition("://")
    return RemoteFolder(f"{scheme}://{rest.rstrip('/')}") if is_url else LocalFolder(Path(text).expanduser().absolute())


def file_at(location: Location) -> tuple[Folder, str]:
    """The folder that holds the file at a path or URL, and the file's name."""
    parent, name = os.path.split(_spelled(location))
    return folder_at(f"{parent}//" if parent.endswith(":") else parent or "."), name


def _spelled(location: Location) -> str:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"expected a path or a URL, not {location!r}")
    return os.fspath(location)


@dataclass(frozen=True)
class LocalFolder(Folder):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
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

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def size(self, name: str) -> int | None:
        try:
            status = os.stat(self.path / name)
        except OSError:
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def sizes(self, subfolder: str = "") -> dict[str, int | None]:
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
        parents = set()
        for path in (self.path / name for name in names):
            with writing(path):
                path.unlink(missing_ok=True)
            parents.add(path.parent)
        for parent in parents - {self.path}:
            with suppress(OSError):
                parent.rmdir()


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """Object stores cannot rename, but an object appears only once its upload is complete."""

    url: str

    def __str__(self) -> str:
        return self.url

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        # Staged on the local disk, so that a failed upload can be sent again.
        with writing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(prefix="tokenmill-") as staged:
            yield cast(BinaryIO, staged)
            staged.flush()
            try:
                self._call("write", name, lambda system, path: _upload(system, staged.name, path))
            except FileNotFoundError as error:
                raise TokenmillError(f"cannot write {self}/{name}: {error}; create the bucket first") from error

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if start == stop:
            return b""
        return bytes(
            self._call("read", name, lambda system, path: system.cat_file(path, start=start or None, end=stop))
        )

    def size(self, name: str) -> int | None:
        try:
            return _size_of(self._call("read", name, lambda system, path: system.info(path)))
        except FileNotFoundError:
            return None

    def sizes(self, subfolder: str = "") -> dict[str, int | None]:
        def children(system: Any, path: str) -> dict[str, int | None]:
            entries = {entry["name"].rstrip("/"): entry for entry in system.ls(path, detail=True)}
            entries.pop(path, None)  # Some stores list the folder's own marker.
            return {f"{subfolder}/{os.path.basename(key)}".lstrip("/"): _size_of(entries[key]) for key in entries}

        try:
            return self._call("list", subfolder, children)
        except FileNotFoundError:
            return {}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._call("delete", name, lambda system, path: system.rm_file(path))

    def _call(self, verb: str, name: str, action: Callable[[Any, str], Result]) -> Result:
        import fsspec

        try:
            system, root = fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise TokenmillError(f"cannot open {self}: {error}") from error
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                system.invalidate_cache()  # Other machines write here too.
                return action(system, f"{root.rstrip('/')}/{name}".rstrip("/"))
            except FileNotFoundError:
                raise
            except Exception as error:  # Each file system raises its own client's errors.
                if not pauses or isinstance(error, PermissionError | NotImplementedError):
                    cause = " ".join(str(error).split()) or type(error).__name__
                    advice = "check the address and your access to it, and rerun"
                    raise TokenmillError(f"cannot {verb} {self}/{name}: {cause}; {advice}") from error
                time.sleep(pauses.pop(0))


def _upload(system: Any, source: str, path: str) -> None:
    if not system.async_impl:  # Real directories, as over SFTP. Making one in an object store would make a bucket.
        system.makedirs(os.path.dirname(path), exist_ok=True)
    system.put_file(source, path)


def _size_of(entry: dict[str, Any]) -> int | None:
    return None if entry["type"] == "directory" else entry["size"]
