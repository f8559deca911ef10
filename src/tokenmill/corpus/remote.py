"""Files behind fsspec URLs. Every request is for a range of bytes, so that a failed one can simply be made again."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

import fsspec

from tokenmill import progress
from tokenmill.corpus.files import File
from tokenmill.errors import TokenmillError

Result = TypeVar("Result")

RETRY_SECONDS = (0.2, 1.0, 3.0, 8.0, 20.0)
FIRST_REQUEST_BYTES = 1 << 17  # Looking at a file's head is cheap; reading on doubles the requests.
MAX_REQUEST_BYTES = 1 << 24
VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "generation", "LastModified", "Last-Modified", "mtime", "created")
_TRANSIENT_STATUS = (408, 429)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, NotImplementedError)


def list_url(url: str, is_pattern: bool) -> tuple[str | None, list[File]]:
    """The files at `url`, and the URL of their folder if it names one."""
    named = File(url)
    try:
        return _retrying(named, partial(_list, named, is_pattern))
    except FileNotFoundError:
        raise TokenmillError(f"{named.name} does not exist, or cannot be reached; check the URL") from None


def _list(named: File, is_pattern: bool) -> tuple[str | None, list[File]]:
    system, path = fsspec.core.url_to_fs(named.path)
    system.invalidate_cache()
    if named.is_web:
        info = system.info(path)
        return None, [
            File(named.path, info["size"], _version(info), bool(info["size"]) and _serves_ranges(system, path))
        ]
    folder = None
    if is_pattern:
        found = system.glob(path, detail=True)
    elif (info := system.info(path))["type"] == "directory":
        folder, found = _full_url(named.path, path, path.rstrip("/")), system.find(path, detail=True)
    else:
        found = {path: info}
    files = ((name, info) for name, info in found.items() if info["type"] == "file" and not name.endswith("/"))
    return folder, [File(_full_url(named.path, path, name), info["size"], _version(info)) for name, info in files]


def _full_url(url: str, path: str, name: str) -> str:
    """The URL of `name`, given that of `path`: file systems drop the protocol, some the host, and what `::` chains."""
    first, chain, rest = url.partition("::")
    start = first.rfind(path.strip("/")) if path.strip("/") else -1
    prefix = first[:start] if start > first.index(":") else first.partition("://")[0] + "://"
    return prefix + name.lstrip("/") + chain + rest


def _version(info: dict[str, Any]) -> str | None:
    return next((str(info[key]) for key in VERSION_KEYS if info.get(key)), None)


def _serves_ranges(system: Any, path: str) -> bool:
    with system.open(path, block_size=0, headers={"Range": "bytes=0-0"}) as response:
        return len(response.read(2)) == 1


def _retrying(file: File, request: Callable[[], Result]) -> Result:
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except (FileNotFoundError, TokenmillError) as error:
            # fsspec's HTTP file system reports any failure to look at a file as its absence.
            if not (file.is_web and error.__cause__ and _is_transient(error.__cause__)):
                raise
            failure = error.__cause__
        except Exception as error:  # Each file system has its own.
            failure = error
        pause = next(pauses, None) if _is_transient(failure) else None
        cause = (" ".join(str(failure).split()) or type(failure).__name__).replace(file.path, file.name)
        if pause is None:
            remedy = "install it" if isinstance(failure, ImportError) else "check the URL, network and credentials"
            raise TokenmillError(f"cannot read {file.name}: {cause}; {remedy}, and rerun") from failure
        progress.note(f"trying {file.name} again in {pause:g} s: {cause}")
        time.sleep(pause)


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in _TRANSIENT_STATUS
    return not isinstance(error, _LASTING) and "Credentials" not in type(error).__name__


class _Ranges(io.RawIOBase):
    """A remote file that reads ahead the more, the longer it is read in order."""

    def __init__(self, file: File) -> None:
        self._file, self._size = file, file.size or 0
        self._position = self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        if self._position >= self._size:
            return 0
        start = self._position - self._held_from
        if not 0 <= start < len(self._held):
            ahead = 2 * len(self._held) if start == len(self._held) else 0
            wanted = min(max(len(target), ahead, FIRST_REQUEST_BYTES), MAX_REQUEST_BYTES, self._size - self._position)
            self._held, self._held_from, start = _retrying(self._file, partial(self._fetch, wanted)), self._position, 0
        piece = memoryview(self._held)[start : start + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _fetch(self, wanted: int) -> bytes:
        system, path = fsspec.core.url_to_fs(self._file.path)
        piece: bytes = system.cat_file(path, start=self._position, end=self._position + wanted)
        if len(piece) != wanted:
            require_unchanged(self._file)
            raise ConnectionError(f"got {len(piece):,} bytes of {wanted:,}")
        return piece


def open_ranges(file: File) -> BinaryIO:
    return cast(BinaryIO, io.BufferedReader(_Ranges(file)))


def download(file: File) -> Iterator[bytes]:
    """The pieces of a file on a server that serves no ranges. After a failure it starts over, and skips ahead."""
    done = 0

    def resumed() -> Iterator[bytes]:
        with closing(fsspec.filesystem("http").open(file.path, block_size=0)) as response:
            position = 0
            while piece := response.read(FIRST_REQUEST_BYTES):
                if position + len(piece) > done:
                    yield piece[max(done - position, 0) :]
                position += len(piece)

    pieces = resumed()

    def advance() -> bytes:
        nonlocal pieces
        try:
            return next(pieces, b"")
        except Exception:
            pieces = resumed()
            raise

    while piece := _retrying(file, advance):
        done += len(piece)
        yield piece


def require_unchanged(file: File) -> None:
    def look() -> dict[str, Any]:
        system, path = fsspec.core.url_to_fs(file.path)
        system.invalidate_cache()
        return cast(dict[str, Any], system.info(path))

    info = _retrying(file, look)
    if (info["size"], _version(info)) != (file.size, file.version):
        raise file.changed()
