"""Files behind fsspec URLs. Each request is for a range of bytes, so that a failed one can simply be made again."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from tokenmill.corpus.files import FORMATS, File
from tokenmill.execution.threads import Pool
from tokenmill.files.remote import SILENT_SECONDS, is_web, read_range, request

FIRST_REQUEST_BYTES = 1 << 17  # Looking at a file's head is cheap. Reading on makes larger requests.
MAX_REQUEST_BYTES = 1 << 23
VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "generation", "LastModified", "Last-Modified", "mtime", "created")


def list_url(url: str, is_pattern: bool, system: Any, path: str) -> tuple[str | None, list[File]]:
    """The URL of the folder that `url` names, if it names one, and the files there."""
    if is_web(url):
        info = system.info(path)
        with system.open(path, block_size=0, headers={"Range": "bytes=0-0"}) as response:
            serves_ranges = bool(info["size"]) and len(response.read(2)) == 1
        return None, [File(url, info["size"], _version(info), serves_ranges)]
    if url.startswith("hf://") and "::" not in url and hasattr(place := system.resolve_path(path), "repo_id"):
        return _list_hub(is_pattern, system, place)
    return _list(url, is_pattern, system, path)


def _list_hub(is_pattern: bool, system: Any, place: Any) -> tuple[str | None, list[File]]:
    """Lists one commit, and gives each file its address there. It cannot change, so reading it takes no API call."""
    from huggingface_hub import HfApi, hf_hub_url

    repo = {"repo_id": place.repo_id, "repo_type": place.repo_type}
    commit = HfApi(system.endpoint).repo_info(**repo, revision=place.revision).sha
    root = place.unresolve().removesuffix(place.path_in_repo).rstrip("/")
    pinned_root = f"{root.partition('@')[0]}@{commit}"
    path = f"{pinned_root}/{place.path_in_repo}".rstrip("/")
    folder, listed = _list(f"hf://{path}", is_pattern, system, path)
    files = []
    for file in listed:
        name = file.path.removeprefix(f"hf://{pinned_root}/")
        address = hf_hub_url(**repo, filename=name, revision=commit, endpoint=system.endpoint)
        files.append(replace(file, path=f"hf://{root}/{name}", pinned=address))
    return folder and folder.replace(pinned_root, root, 1), files


def _list(url: str, is_pattern: bool, system: Any, path: str) -> tuple[str | None, list[File]]:
    folder, found = None, system.glob(path, detail=True) if is_pattern else {path: system.info(path)}
    if not is_pattern and found[path]["type"] == "directory":
        folder, found = _full_url(url, path, path.rstrip("/")), system.find(path, detail=True)
    files = ((name, info) for name, info in found.items() if info["type"] == "file" and not name.endswith("/"))
    return folder, [File(_full_url(url, path, name), info["size"], _version(info)) for name, info in files]


def _full_url(url: str, path: str, name: str) -> str:
    """The URL of `name`, given that of `path`: file systems drop the protocol, some the host, and what `::` chains."""
    first, chain, rest = url.partition("::")
    start = first.rfind(path.strip("/")) if path.strip("/") else -1
    prefix = first[:start] if start > first.index(":") else first.partition("://")[0] + "://"
    return prefix + name.lstrip("/") + chain + rest


def _version(info: dict[str, Any]) -> str | None:
    if isinstance(info.get("created"), datetime):  # `memory://` lists it as a number, and describes it as a date.
        info = {**info, "created": info["created"].timestamp()}
    return next((str(info[key]) for key in VERSION_KEYS if info.get(key)), None)


def require_unchanged(file: File) -> None:
    if not file.pinned:
        info = request("read", file.path, lambda system, path: system.info(path))
        file.require_same(info["size"], _version(info))


def fetch(file: File, start: int, stop: int) -> bytes:
    def attempt(system: Any, path: str) -> bytes:
        piece = _fetch_from_hub(file.pinned, start, stop) if file.pinned else read_range(system, path, start, stop)
        if len(piece) != stop - start:
            require_unchanged(file)
            raise ConnectionError(f"got {len(piece):,} bytes of {stop - start:,}")
        return piece

    return request("read", file.path, attempt) if start < stop else b""


def _fetch_from_hub(address: str, start: int, stop: int) -> bytes:
    """The Hub's own file system would list the folder again to open a file, and read megabytes ahead."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = get_session().get(address, headers=headers, timeout=SILENT_SECONDS)
    hf_raise_for_status(response)
    return bytes(response.content)


def pieces(file: File, start: int, stop: int) -> Iterator[bytes]:
    """A range of a file. From the second piece on, the request for the next is under way while one is used."""
    is_text = file.format is not None and not FORMATS[file.format].is_binary
    is_small = is_text and (file.size or 0) <= MAX_REQUEST_BYTES // 2
    size = MAX_REQUEST_BYTES if is_small else FIRST_REQUEST_BYTES
    yield fetch(file, start, start := min(start + size, stop))
    coming: list[Future[bytes]] = []
    with closing(Pool(1)) as background:
        while start < stop or coming:
            while start < stop and len(coming) < 2:
                size = min(4 * size, MAX_REQUEST_BYTES)
                coming.append(background.submit(partial(fetch, file, start, min(start + size, stop))))
                start += size
            yield coming.pop(0).result()


def open_ranges(file: File, read_ahead: int) -> Any:
    """fsspec's buffered file, over requests that are retried."""
    from fsspec.spec import AbstractBufferedFile

    class Retried(AbstractBufferedFile):  # type: ignore[misc]
        def _fetch_range(self, start: int, end: int) -> bytes:
            return fetch(file, start, min(end, self.size))

    return Retried(None, file.name, "rb", read_ahead, cache_type="readahead" if read_ahead else "none", size=file.size)


def download(file: File) -> Iterator[bytes]:
    """The pieces of a file on a server that serves no ranges. After a failure it starts over, and skips ahead."""
    done, rest = 0, None

    def from_the_start(system: Any, path: str) -> Iterator[bytes]:
        with closing(system.open(path, block_size=0)) as response:
            for piece in iter(partial(response.read, FIRST_REQUEST_BYTES), b""):
                if response.loc > done:
                    yield piece[done - response.loc :]

    def advance(system: Any, path: str) -> bytes:
        nonlocal rest
        current, rest = rest or from_the_start(system, path), None  # One that fails is not asked again.
        piece, rest = next(current, b""), current
        return piece

    while piece := request("read", file.path, advance):
        done += len(piece)
        yield piece
