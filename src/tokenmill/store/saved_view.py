"""A view's folder: the numbers of its documents, and a record of the stores that they count in. See docs/formats.md."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64

from tokenmill.errors import TokenmillError
from tokenmill.files.folders import Folder, LocalFolder, RemoteFolder, folder_at
from tokenmill.files.local import cache_folder, exclusively, mapped
from tokenmill.store.manifest import LOCK, digest, holds_store
from tokenmill.store.reader import Reader
from tokenmill.store.removals import write_parquet
from tokenmill.store.store import Store, cached, content_of
from tokenmill.store.view import View, number_type
from tokenmill.types import Bytes, Json
from tokenmill.version import __version__

RECORD = "view.json"  # Written last: a folder without it is no view.
REMOVED = "removed.parquet"
DOWNLOAD_BYTES = 1 << 26

_OWN_FILE = re.compile(
    r"documents-[0-9a-f]{16}\.npy|\.(view\.json|removed\.parquet|documents-.*)\.[0-9a-f]{8}\.partial"
)
_REMAKE = "select its documents again"


class Kind(NamedTuple):
    """Of saved thing: a view or a mix. Its record is `{name}.json`, in the format `tokenmill.{name}`."""

    name: str
    version: int
    remedy: str


VIEW = Kind("view", 1, _REMAKE)


def holds_view(folder: Folder) -> bool:
    return folder.size(RECORD) is not None


def require_room(folder: Folder, overwrite: bool) -> None:
    """Refuses a folder that holds anything but what a killed save left, or a view to overwrite."""
    if holds_store(folder):
        raise TokenmillError(f"{folder} is a token store; save the view in another folder")
    others = sorted(name for name in folder.sizes() if not name.startswith(".") and not _OWN_FILE.fullmatch(name))
    if others == [REMOVED] and any(map(_OWN_FILE.fullmatch, folder.sizes())):  # The numbers are written before it.
        return
    if RECORD in others and not overwrite:
        raise TokenmillError(f"{folder} already holds a view; use --overwrite, or choose another folder")
    if others and RECORD not in others:
        raise TokenmillError(f"{folder} already holds {others[0]}, and no view; choose another folder")


def save_view(view: View, folder: Folder, overwrite: bool) -> None:
    """An earlier view stays whole until the record is replaced, since other numbers get another file name."""
    require_lasting(view.stores, VIEW)
    require_room(folder, overwrite)
    with lock_folder(folder):
        require_room(folder, overwrite)  # Another process may have been first.
        checksum = digest(view.numbers.data)
        with folder.create(name := _name_numbers(checksum)) as file:
            header = {"descr": view.numbers.dtype.str, "fortran_order": False, "shape": (view.documents,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(view.numbers.data)
        record: Json = {"stores": pin_stores(folder, view.stores)}
        record |= {"documents": view.documents, "tokens": view.tokens, "splits": view.splits, "numbers_xxh3": checksum}
        had_removals = holds_view(folder) and b"removed_xxh3" in folder.read(RECORD)
        if view.removals:
            with folder.create(REMOVED) as file:
                write_parquet(view.removals(), file)
            record |= {"curation": view.curation, "removed_xxh3": _checksum_removals(folder)}
        write_record(folder, VIEW, record)
        folder.remove(other for other in folder.sizes() if _OWN_FILE.fullmatch(other) and other != name)
        folder.remove([REMOVED] if had_removals and not view.removals else [])


def open_view(folder: Folder) -> View:
    record = read_record(folder, VIEW)
    base = open_stores(folder, record["stores"], VIEW)
    name, dtype = _name_numbers(record["numbers_xxh3"]), number_type(base)
    size = folder.size(name) or 0
    header = size - record["documents"] * dtype.itemsize
    if header <= 0 or digest(numbers := _map_file(folder, name, size)[header:]) != record["numbers_xxh3"]:
        raise TokenmillError(f"{folder}/{name} is missing or damaged; restore it from a copy, or {_REMAKE}")
    view = View(base, numbers.view(dtype), str(folder), record["splits"], record["tokens"])
    view.path, view.recipe = str(folder), partial(open_view, folder)
    if "removed_xxh3" in record:
        view.removals, view.curation = partial(_read_removals, folder, record["removed_xxh3"]), record["curation"]
    return view


def _read_removals(folder: Folder, checksum: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if _checksum_removals(folder) != checksum:
        raise TokenmillError(f"{folder}/{REMOVED} is missing, damaged or replaced; restore it, or run the job again")
    file = pq.ParquetFile(pa.BufferReader(folder.read(REMOVED)))
    yield from file.iter_batches() if file.metadata.num_rows else [pa.RecordBatch.from_pylist([], file.schema_arrow)]


def _checksum_removals(folder: Folder) -> str:
    size, checksum = folder.size(REMOVED) or 0, xxh3_64()
    for at in range(0, size, DOWNLOAD_BYTES):
        checksum.update(folder.read(REMOVED, at, min(at + DOWNLOAD_BYTES, size)))
    return checksum.hexdigest()


def write_record(folder: Folder, kind: Kind, body: Json) -> None:
    record = {"format": f"tokenmill.{kind.name}", "version": kind.version, "written_by": f"tokenmill {__version__}"}
    record |= body
    folder.write(f"{kind.name}.json", json.dumps(record | {"xxh3": _checksum(record)}, indent=2).encode() + b"\n")


def read_record(folder: Folder, kind: Kind) -> Json:
    """Not with orjson, which takes no path that is not UTF-8."""
    name = f"{kind.name}.json"
    with suppress(ValueError, TypeError, KeyError):
        record: Json = json.loads(folder.read(name))
        if record["format"] == f"tokenmill.{kind.name}" and record["version"] > kind.version:
            raise TokenmillError(
                f"{folder}/{name} has format version {record['version']}, newer than the version {kind.version} "
                "that this tokenmill reads; upgrade tokenmill"
            )
        if record.pop("xxh3") == _checksum(record):
            return record
    raise TokenmillError(
        f"{folder}/{name} is damaged, or is not a {kind.name}'s; restore it from a copy, or {kind.remedy}"
    )


def require_lasting(stores: Sequence[Store], kind: Kind) -> None:
    for store in stores:
        if store.manifest.settings.made_by == "import" and Path(str(store.folder)).parent.parent == cache_folder():
            raise TokenmillError(
                f"what Tokens.from_megatron opens is recorded only in the cache, which a saved {kind.name} cannot rely "
                "on; make a store of it with `tokenmill import`, and choose from that; or save the Tokens with --copy"
            )


def pin_stores(folder: Folder, stores: Sequence[Store]) -> list[Json]:
    return [
        {"path": _refer(folder, store.folder), "identity": store.identity, "parts": len(store.manifest.parts)}
        for store in stores
    ]


def open_stores(folder: Folder, pinned: Sequence[Json], kind: Kind) -> Reader:
    """As they were when they were pinned: what was appended since stays out of sight."""
    return Reader(*(_open_store(folder, each, kind) for each in pinned))


def _open_store(saved: Folder, pinned: Json, kind: Kind) -> Store:
    folder, name = _resolve(saved, pinned["path"]), kind.name
    if not holds_store(folder):
        raise TokenmillError(
            f"{saved} is a {name} of the token store {folder}, which is not there; a {name} moves only together with "
            f"its stores, so put that one at {pinned['path']} from the {name}, or {kind.remedy}"
        )
    Store(folder)  # Says so if the store is unfinished, damaged or too new.
    try:
        return Store.as_of(folder, pinned["identity"], pinned["parts"])
    except TokenmillError:
        raise TokenmillError(
            f"{saved} is a {name} of {folder}, which was replaced after the {name} was saved; {kind.remedy}"
        ) from None


def _refer(view: Folder, store: Folder) -> str:
    """The path from a view to a store: relative, unless they are on different drives, hosts or buckets."""
    if isinstance(view, LocalFolder) and isinstance(store, LocalFolder) and view.path.drive == store.path.drive:
        path = os.path.relpath(store.path, view.path)
        if os.path.realpath(view.path / path) != os.path.realpath(store.path):  # A link lies on the way.
            path = os.path.relpath(store.path.resolve(), view.path.resolve())
        return Path(path).as_posix()
    ours, theirs = str(view).split("/", 3), str(store).split("/", 3)  # The scheme, nothing, the host and the rest.
    if isinstance(view, RemoteFolder) and ours[:3] == theirs[:3] and "::" not in f"{view}{store}":
        return posixpath.relpath("/" + "".join(theirs[3:]), "/" + "".join(ours[3:]))
    return str(store)  # Without a password or a query.


def _resolve(view: Folder, path: str) -> Folder:
    if "://" in path or os.path.isabs(path):
        return folder_at(path)
    if isinstance(view, LocalFolder):
        return folder_at(os.path.normpath(view.path.resolve() / path))
    url, mark, query = view.url.partition("?")
    scheme, _, rest = url.partition("://")
    return folder_at(f"{scheme}://{posixpath.normpath(f'{rest}/{path}')}{mark}{query}")


def _map_file(folder: Folder, name: str, size: int) -> Bytes:
    if isinstance(folder, LocalFolder):
        with folder.open(name) as file:
            return mapped(file)

    def download(copy: BinaryIO) -> None:
        copy.writelines(folder.read(name, at, min(at + DOWNLOAD_BYTES, size)) for at in range(0, size, DOWNLOAD_BYTES))

    return content_of(cached(folder, name, download))


def lock_folder(folder: Folder) -> AbstractContextManager[None]:
    return exclusively(folder.path / LOCK, folder) if isinstance(folder, LocalFolder) else nullcontext()


def _name_numbers(checksum: str) -> str:
    return f"documents-{checksum}.npy"


def _checksum(record: Json) -> str:
    return digest(json.dumps(record, sort_keys=True, separators=(",", ":")).encode())
